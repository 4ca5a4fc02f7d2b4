"""Merging an adapter into one of transformers' models."""

from typing import Any

import torch

from lastword.checkpoints.adapter import Adapter
from lastword.checkpoints.safetensors import FloatTensor, text_model_name


def merge_adapter(module: Any, adapter: Adapter) -> None:
    """Each changed parameter is a new one, so whatever was tied to the old one keeps its values."""
    paths = {
        text_model_name(path): path for path, _ in module.named_parameters(remove_duplicate=False)
    }
    table = module.get_input_embeddings().weight
    for name in adapter.names:
        if name not in paths:
            raise adapter.mismatch(f"this one has no {name}")
        old = module.get_parameter(paths[name])
        base = adapter.replacement(name) or FloatTensor(old.detach().float().cpu().numpy())
        shape = base.array.shape
        may_have_more_rows = old.shape == table.shape and shape[1:] == old.shape[1:]
        if shape != old.shape and not may_have_more_rows:
            raise adapter.mismatch(f"this one's {name} has shape {tuple(old.shape)}, not {shape}")
        values = torch.tensor(adapter.merged(name, base, shape).values(slice(None)))
        owner, _, attribute = paths[name].rpartition(".")
        setattr(module.get_submodule(owner), attribute, torch.nn.Parameter(values.to(old)))
