"""Fewer, larger kernels for a model's layers, with no knowledge of what the layers compute."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

_SIBLINGS = (("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj"))
"""Projections that usually read the same input."""
_COMPILER = {"combo_kernels": True}


class _Joint:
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


class _Part(nn.Module):  # type: ignore[misc]
    def __init__(self, joint: _Joint, index: int) -> None:
        super().__init__()
        self.joint, self.index = joint, index
        self.weight = joint.weight.split(joint.sizes)[index]

    def forward(self, rows: Tensor) -> Tensor:
        return self.joint.part(self.index, rows)


def join_projections(model: nn.Module) -> None:
    for module in [each for each in model.modules() if type(each) is not nn.Linear]:
        for names in _SIBLINGS:
            parts: list[Any] = [getattr(module, name, None) for name in names]
            if all(type(part) is nn.Linear for part in parts) and (
                len({(part.in_features, part.bias is None) for part in parts}) == 1
            ):
                joint = _Joint(parts)
                for index, name in enumerate(names):
                    setattr(module, name, _Part(joint, index))


@contextmanager
def compiled_layers(model: Any) -> Iterator[None]:
    """Layers that are alike share their compiled code, so a deep model compiles no slower."""
    with ExitStack() as stack:
        for module in model.modules():
            if type(module).__name__ in (model._no_split_modules or ()):
                module.forward = torch.compile(module.forward, options=_COMPILER)
                stack.callback(delattr, module, "forward")
        yield
