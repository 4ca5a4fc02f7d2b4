"""How data lies in memory: what the Python side and the kernels must agree on.

Every product multiplies *rows* of activations, one for each token, by a *panel*: 32 of a matrix's
outputs, which are called its columns. It takes 32 inputs (a *group*) at a time.

    row group     32 integers, a float32 scale, an int32 offset, their negated float32 sum
    panel group   for each 4 bytes of a row group, those inputs of all 32 columns; then 32 scales

Rows are 8-bit, except for queries: they and the keys need 16 bits for their outliers. Attention
uses the same products. A block of keys is a panel whose columns are positions, and a block of values
is one panel group for each 32 dimensions.
"""

from enum import IntEnum
from typing import NamedTuple

import numpy as np

LANES = 16
"""Floats in a kernel's vector."""
GROUP = 32
"""Inputs that share a scale."""
COLUMNS = 32
"""Outputs in a panel."""
BLOCK = 32
"""Positions in a KV block."""
LINE = 64
"""Bytes in a cache line."""


class Encoding(NamedTuple):
    """How the rows and panels of one kind of product are stored. The properties are in bytes."""

    name: str
    item_bytes: int
    """The size of a row's integers."""
    bits: int
    """The size of a panel's integers."""
    scale_bytes: int
    """What follows the integers in a panel group, for each column."""

    @property
    def row_group(self) -> int:
        return GROUP * self.item_bytes + 12

    @property
    def panel_items(self) -> int:
        return GROUP * COLUMNS * self.bits // 8

    @property
    def panel_group(self) -> int:
        return self.panel_items + COLUMNS * self.scale_bytes


WEIGHTS = Encoding("weights", 1, 8, 2)
"""Stored plus 128, since x86 multiplies unsigned by signed bytes. A row's offset undoes that."""
NIBBLES = Encoding("nibbles", 1, 4, 4)
"""A byte holds the weight of input i in its low half, and that of input i + 4 in its high half.
Float16 minimums follow the float16 scales. Each is multiplied by the row group's negated sum."""
KEYS = Encoding("keys", 2, 16, 4)
VALUES = Encoding("values", 1, 8, 0)
"""Signed, since their rows, the attention weights, are never negative. A position's scale is folded
into its weight, so columns have none. Their groups lie in different blocks, so a tile is given a
list of addresses in place of a panel."""
MATRICES = {8: WEIGHTS, 4: NIBBLES}

BYTE_LIMIT = 127
SHORT_LIMIT = 8191
"""The largest magnitude for which 32 products fit in an int32."""

QUERIES = 24
"""Queries that one attention task takes through the keys together."""
SPAN = 8 * BLOCK
"""Positions in one round of the running softmax."""


def head_bytes(head_size: int) -> int:
    """One KV head's share of a block: its keys, its values, and a scale for each value."""
    return head_size // GROUP * (KEYS.panel_group + VALUES.panel_group) + BLOCK * 4


def scratch_bytes(head_size: int, rows: int) -> int:
    """What one thread needs for attention, or for a gated product of `rows` rows."""
    attention = (QUERIES + 1) * 4 * (2 * SPAN + 2 * head_size + 2 * LANES)
    return max(attention, rows * 2 * COLUMNS * 4)


class Opcode(IntEnum):
    NORM = 0
    """Float rows to RMS-normalised int8 rows."""
    PROJECT = 1
    """Int8 rows times a matrix, to float rows."""
    ADD = 2
    """The same, added to the target."""
    GATE = 3
    """Int8 rows times alternating gate and up panels, to int8 rows of activation(gate) * up."""
    ROTATE = 4
    """Float Q, K and V rows to int16 queries and cache entries, with RoPE."""
    ATTEND = 5
    """Queries and the cache to int8 rows."""
    ADD_NORM = 6
    """Float rows, RMS-normalised and added to the target."""


def _record(integers: str, floats: str = "") -> np.dtype[np.void]:
    fields = [(name, "i8") for name in integers.split()] + [(name, "f4") for name in floats.split()]
    return np.dtype(fields, align=True)


OPERATION = _record(
    "opcode source target weights bits inputs outputs stride gelu angles biases cache window"
    " wanted_only"
)
"""One stage of the forward pass. `weights` is a matrix, or gains; for `ROTATE`, Q's and then K's.

`wanted_only` limits it to the rows whose logits are wanted, which come first in a batch.
"""

PLAN = _record(
    "operations operation_count threads cursors unfinished scratch scratch_bytes"
    " hidden_size heads kv_heads head_size unpadded_head_size head_bytes block_bytes row_capacity"
    " positions tables bundles epoch_at",
    "epsilon query_scale",
)
"""What stays the same from step to step.

A row has an entry in `positions`, and the address of its int32 block table in `tables`.
A *bundle* is up to `QUERIES` neighbouring queries of one sequence, which one attention task takes.
`bundles` holds a (first query, count) pair for each, and every KV head uses the same list.
"""

EPOCH, ROWS, WANTED_ROWS, BUNDLES, WANTED_BUNDLES = range(5)
"""The words at `epoch_at`, which describe the current step."""
