"""Our attention function for transformers' models: keys and values go to the engine's blocks.

A step's segments are laid end to end as one row of a batch. The model passes the `paging` argument
down to each attention layer, and that object does the work.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor

from lastword.core.errors import ModelError

NAME = "lastword"
BLOCK = 32


class Pages(NamedTuple):
    """One layer's cache. Each tensor is (slots, KV heads, size), with `BLOCK` slots to a block."""

    keys: Tensor
    values: Tensor
    window: int
    """How many positions a query sees, itself included; 0 for all."""


class Tile(NamedTuple):
    """Consecutive rows of one sequence."""

    row: int
    """The first one's index in the step."""
    size: int
    position: int
    """The first one's position in its sequence."""
    table: int
    """Where the sequence's blocks start in the step's tables."""


@dataclass
class Paging:
    """Attention in plain torch, for any device."""

    slots: Tensor
    """Where each row's keys and values go in `Pages`."""
    tables: Tensor
    """The sequences' block tables, end to end."""
    tiles: Any

    def __call__(
        self, layer: Any, query: Tensor, key: Tensor, value: Tensor, **options: Any
    ) -> Tensor:
        """Cache a layer's keys and values, and then attend. Tensors are (rows, heads, size)."""
        pages = layer.pages
        pages.keys[self.slots], pages.values[self.slots] = key, value
        scale = options.get("scaling") or query.shape[-1] ** -0.5
        return self.attend(query, pages, scale, options.get("softcap") or 0.0, options.get("s_aux"))

    def attend(
        self, query: Tensor, pages: Pages, scale: float, softcap: float, sinks: Tensor | None
    ) -> Tensor:
        output = query.new_zeros(*query.shape[:2], pages.values.shape[2])
        for row, size, position, table in self.tiles:
            end = position + size
            # Read from the start of the first block that the window reaches.
            low = max(position - pages.window + 1, 0) // BLOCK * BLOCK if pages.window else 0
            blocks = self.tables[table + low // BLOCK : table + -(-end // BLOCK)]
            keys, values = (
                cache.unflatten(0, (-1, BLOCK)).index_select(0, blocks).flatten(0, 1)[: end - low]
                for cache in (pages.keys, pages.values)
            )
            visible = torch.ones(size, end - low, dtype=torch.bool, device=query.device)
            visible.tril_(position - low)
            if pages.window:
                visible.triu_(position - low - pages.window + 1)
            heads = (each.transpose(0, 1)[None] for each in (query[row : row + size], keys, values))
            mixed = _mix(*heads, visible=visible, scale=scale, softcap=softcap, sinks=sinks)
            output[row : row + size] = mixed[0].transpose(0, 1)
        return output


def _mix(
    *heads: Tensor, visible: Tensor, scale: float, softcap: float, sinks: Tensor | None
) -> Tensor:
    """Queries, keys and values are (1, heads, positions, size)."""
    if not softcap and sinks is None:
        attend = torch.nn.functional.scaled_dot_product_attention
        return attend(*heads, attn_mask=visible, scale=scale, enable_gqa=True)
    query, keys, values = heads
    grouped = query.unflatten(1, (keys.shape[1], -1))
    scores = (grouped @ keys[:, :, None].mT).float() * scale
    if softcap:
        scores = (scores / softcap).tanh() * softcap
    scores.masked_fill_(~visible, -torch.inf)
    log_sum_exp = scores.logsumexp(-1, keepdim=True)
    if sinks is not None:
        # A sink is one more score for each head, which takes weight and has no value.
        log_sum_exp = log_sum_exp.logaddexp(sinks.view(*grouped.shape[1:3], 1, 1))
    return ((scores - log_sum_exp).exp().to(values.dtype) @ values[:, :, None]).flatten(1, 2)


def _attention(
    layer: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any = None,
    **options: Any,
) -> tuple[Tensor, None]:
    """transformers calls this with tensors that are (1, heads, rows, size)."""
    rows = (each[0].transpose(0, 1) for each in (query, key, value))
    if "paging" not in options:
        raise ModelError("its layers do not pass their arguments on to attention")
    return options.pop("paging")(layer, *rows, mask=attention_mask, **options)[None], None


transformers.AttentionInterface.register(NAME, _attention)
