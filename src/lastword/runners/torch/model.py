"""One of transformers' models, and how to call it."""

import inspect
from typing import Any

import torch

_UNSTATED_CONTEXT = 8192
"""For a model whose positions have no end, such as Mamba."""


class Model:
    def __init__(self, module: Any, vocabulary_size: int) -> None:
        self.module = module
        self.device: torch.device = module.device
        self.config = config = module.config.get_text_config(decoder=True)
        self.vocabulary_size = vocabulary_size
        stated = (
            getattr(config, name, None) for name in ("max_position_embeddings", "max_seq_len")
        )
        self.context = next((int(size) for size in stated if size and size > 0), _UNSTATED_CONTEXT)
        rope = getattr(config, "rope_parameters", None) or {}
        self.long_rope_after: int | None = None
        if rope.get("rope_type") == "longrope":
            self.long_rope_after = rope["original_max_position_embeddings"]
        self._accepted = inspect.signature(module.forward).parameters

    def run(
        self, tokens: torch.Tensor, positions: torch.Tensor, wanted: torch.Tensor, **state: Any
    ) -> tuple[torch.Tensor, Any]:
        """The logits of the `wanted` rows, and the model's whole output."""
        offered = {"position_ids": positions[None], "logits_to_keep": wanted}
        accepted = {name: value for name, value in offered.items() if name in self._accepted}
        output = self.module(input_ids=tokens[None], return_dict=True, **accepted, **state)
        logits = output.logits[0] if "logits_to_keep" in accepted else output.logits[0, wanted]
        # Some models have fewer outputs than tokens. Those that are left over are never drawn.
        if lacking := self.vocabulary_size - logits.shape[1]:
            logits = torch.nn.functional.pad(logits, (0, lacking), value=-torch.inf)
        return logits, output
