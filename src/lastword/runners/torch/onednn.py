"""Matrix products on the CPU through oneDNN. Torch's default, MKL, is half as fast on AMD's cores."""

from functools import partial

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D


def use_onednn(model: nn.Module) -> None:
    if not torch.backends.mkldnn.is_available():
        return
    for module in model.modules():
        if type(module) is Conv1D:  # GPT-2's linear layer, whose weight is transposed.
            module.weight.data = module.weight.T.contiguous().T
            module.forward = partial(_product, module.weight.T, module.bias)
        elif type(module) is nn.Linear and module.weight.dtype == torch.float32:
            module.forward = partial(_product, module.weight, module.bias)


def _product(weight: Tensor, bias: Tensor | None, rows: Tensor) -> Tensor:
    if not rows.numel():
        return nn.functional.linear(rows, weight, bias)
    return torch.ops.mkldnn._linear_pointwise(rows, weight, bias, "none", [], "")
