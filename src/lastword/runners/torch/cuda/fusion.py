"""Fewer, larger kernels for a model's layers, with no knowledge of what the layers compute."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

_SIBLINGS = (("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj"))
"""Projections that usually read the same input."""
_COMPILER = {"combo_kernels": True}


class _FusedLinear:
    """Several projections as one product, which the first to be called computes for all."""

    def __init__(self, parts: Sequence[nn.Linear]) -> None:
        self.sizes = [part.out_features for part in parts]
        self.weight = torch.cat([part.weight for part in parts])
        self.bias = None if parts[0].bias is None else torch.cat([part.bias for part in parts])
        self.input: Tensor | None = None
        self.outputs: Any = None

    def part(self, index: int, rows: Tensor) -> Tensor:
        if self.input is not rows:
            self.input = rows
            self.outputs = nn.functional.linear(rows, self.weight, self.bias).split(self.sizes, -1)
        output = self.outputs[index]
        if index == len(self.sizes) - 1:
            self.input = self.outputs = None
        return output


class _FusedPart(nn.Module):  # type: ignore[misc]
    """Stands in the model for one of the original projections."""

    def __init__(self, fused: _FusedLinear, index: int) -> None:
        super().__init__()
        self.fused, self.index = fused, index
        self.weight = fused.weight.split(fused.sizes)[index]

    def forward(self, rows: Tensor) -> Tensor:
        return self.fused.part(self.index, rows)


def _can_fuse(parts: Sequence[Any]) -> bool:
    """They are all plain linear layers with one input size, and all or none has a bias."""
    if not all(type(part) is nn.Linear for part in parts):
        return False
    return len({(part.in_features, part.bias is None) for part in parts}) == 1


def fuse_projections(model: nn.Module) -> None:
    for module in [each for each in model.modules() if type(each) is not nn.Linear]:
        for names in _SIBLINGS:
            parts: list[Any] = [getattr(module, name, None) for name in names]
            if _can_fuse(parts):
                fused = _FusedLinear(parts)
                for index, name in enumerate(names):
                    setattr(module, name, _FusedPart(fused, index))


@contextmanager
def compiled_layers(model: Any) -> Iterator[None]:
    """Layers that are alike share their compiled code, so a deep model compiles no slower."""
    with ExitStack() as stack:
        for module in model.modules():
            if type(module).__name__ in (model._no_split_modules or ()):
                module.forward = torch.compile(module.forward, options=_COMPILER)
                stack.callback(delattr, module, "forward")
        yield
