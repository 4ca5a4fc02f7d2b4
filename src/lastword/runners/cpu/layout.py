"""How data lies in memory: what the Python side and the kernels must agree on.

Every product multiplies *rows* of activations, one for each token, by a *panel*: 32 of a matrix's
outputs, which are called its columns. It takes 32 inputs (a *group*) at a time.

    row group     32 integers, a float32 scale, and sums of the integers
    panel group   a column's first *word* of 4 bytes, for all 32 columns; its second; ...; scales

A processor multiplies a *quad*, 4 bytes of a row group, by one word of each column at once. Weights
of fewer than 8 bits fill fewer words, and are widened in registers.

A matrix is stored in *planes*: the first words of all its panel groups, then their next words, and
last their scales. So a thread that takes panels in order reads four to six streams at once. One core
gets up to 1.7 times as much from memory that way as from a single stream.

Rows are 8-bit, except for queries: they and the keys need 16 bits for their outliers. Attention
uses the same products. A block of keys is a panel whose columns are positions, and a block of values
is one panel group for each 32 dimensions. Their panel groups are stored whole.
"""

from typing import NamedTuple

from lastword.checkpoints.codings import CODINGS, INT8, SUPERBLOCK, Coding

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
MAX_ROWS = 256
"""Tokens in the largest step."""
SLICE_ROWS = 96
"""Rows in one task of an encoder's product."""
CHANNELS = 256
"""Channels in one task of a convolution."""
MAX_DRAFTS = 8
"""Tokens that a recurrent state can take back."""
RECALLED = MAX_DRAFTS + 2
"""Hidden rows that a prediction head keeps: those of a token, of its drafts, and of the one before."""


class Stack(NamedTuple):
    """Several tiles that take each of a panel's groups in turn."""

    tiles: int
    height: int


SHORT_STACK = Stack(2, 4)
"""Of two such short tiles in turn, the first would wait for memory and the second leave it idle."""
TALL_STACK = Stack(3, 6)
"""For a prompt, with weights of fewer than 8 bits: they are widened once for all its tiles."""


def padded(size: int) -> int:
    """Rounded up to a whole number of groups."""
    return -(-size // GROUP) * GROUP


class Encoding(NamedTuple):
    """How the rows and panels of one kind of product are stored. The properties are in bytes."""

    name: str
    item_bytes: int
    """The size of a row's integers."""
    bits: int
    """The size of a panel's integers."""
    scale_bytes: int
    """What follows the integers in a panel group, for each column."""
    coding: Coding | None = None
    """What a matrix's integers stand for. Those of the KV cache are plain signed numbers."""

    @property
    def row_group(self) -> int:
        return GROUP * self.item_bytes + 4 * ROW_WORDS

    @property
    def panel_items(self) -> int:
        return GROUP * COLUMNS * self.bits // 8

    @property
    def panel_group(self) -> int:
        return self.panel_items + COLUMNS * self.scale_bytes + self.factor_bytes // SUPERBLOCK

    @property
    def factor_bytes(self) -> int:
        """The float32 factors that come before a superblock's scales, in the last plane."""
        if self.coding and self.coding.has_superblocks:
            return COLUMNS * 4 * (1 + self.coding.has_minimums)
        return 0

    @property
    def plane_words(self) -> int:
        """How many of a column's words lie together. A group has as many words as a code has bits."""
        return 2 if self.bits >= 6 else 1

    @property
    def planes(self) -> tuple[int, ...]:
        """A panel group's share of each of a matrix's planes."""
        of_codes = (self.plane_words * COLUMNS * 4,) * (self.bits // self.plane_words)
        return (*of_codes, self.panel_group - self.panel_items)


def encoding_of(coding: Coding) -> Encoding:
    """A group has scales for each of its parts, then minimums: int8 in superblocks, else float16."""
    numbers = coding.scales + coding.has_minimums
    size = 1 if coding.has_superblocks else 2
    return Encoding(coding.name, 1, coding.bits, numbers * size, coding)


MATRICES = tuple(encoding_of(coding) for coding in CODINGS)
"""An operation names its matrix's encoding by its index here."""
WEIGHTS = encoding_of(INT8)
KEYS = Encoding("keys", 2, 16, 4)
VALUES = Encoding("values", 1, 8, 0)
"""Signed, since their rows, the attention weights, are never negative. A position's scale is folded
into its weight, so columns have none. Their groups lie in different blocks, so a tile is given a
list of addresses in place of a panel."""

ROW_WORDS = 6
ROW_SCALE, ROW_OFFSET, ROW_SUM, ROW_HALF_OFFSET, ROW_NARROW_OFFSET, ROW_STEPS = range(ROW_WORDS)
"""The words that follow a row group's integers. A 16-bit row has only the first.

The offset is -`OFFSET_BIAS` times the integers' sum: x86 multiplies unsigned by signed bytes, so it
takes a weight's level plus a bias, and the offset undoes that. The half offset is that of the first
16. The sum is a float32, scaled and negated, and is what a weight's minimum is multiplied by.

AVX2 adds a column's products in two 16-bit *subtotals*: one for the first two integers of each quad,
and one for the last two. There, the last two words are used too, and each integer word is an int16
for each subtotal. Its integers are in units of its *step* times the scale. The offset is that of
the last 16 integers alone, and the narrow offset is that of all 32, for `NARROW_BIAS`.
"""
OFFSET_BIAS = 128
NARROW_BIAS = 8


class BitField(NamedTuple):
    """Some bits of each of the four bytes of one of a column's words."""

    word: int
    shift: int
    width: int
    position: int
    """Where they go in the code."""


def _fields(*quads: str) -> tuple[tuple[BitField, ...], ...]:
    return tuple(tuple(BitField(*map(int, field)) for field in quad.split()) for quad in quads)


CODE_FIELDS = {
    8: _fields("0080", "1080", "2080", "3080", "4080", "5080", "6080", "7080"),
    6: _fields("0060", "1060", "2060", "0620 1622 2624", "3060", "4060", "5060", "3620 4622 5624"),
    5: _fields("0050", "1050", "0530 1523", "2050", "3050", "1710 2531 3514", "4050", "3620 4532"),
    4: _fields("0040", "0440", "1040", "1440", "2040", "2440", "3040", "3440"),
}
"""Where each quad's codes lie, by their size in bits. The digits are a field's word, shift, width
and position. Most quads need only a mask, and the rest fill the bits that those leave."""

BYTE_LIMIT = 127
PAIR_LIMIT = 128
"""With AVX2, the largest magnitude of the sum of a row's integers 2i and 2i + 1."""
SUBTOTAL_LIMIT = 255
"""With AVX2, the largest sum of the magnitudes of a subtotal's eight integers in half a group."""
STEP_LIMIT = 1 << 14
"""With AVX2, the largest step. Four 16-bit sums times this fit in an int32."""
SHORT_LIMIT = 8191
"""The largest magnitude for which 32 products fit in an int32."""

QUERIES = 24
"""Queries that one attention task takes through the keys together."""
SPAN = 8 * BLOCK
"""Positions in one round of the running softmax."""
SPAN_BLOCKS = SPAN // BLOCK
SCORE_ROW = SPAN + 2 * LANES
"""Floats for each query: a span's scores, then each block's scale and its inverse."""
TALLY = 2 * LANES
"""Floats after a query's running output: a vector of its best score, and one of its summed weights."""

# Where attention's parts are in a thread's scratch memory, in bytes. The scores come first.
WEIGHTS_AT = QUERIES * SCORE_ROW * 4
SCALES_AT = WEIGHTS_AT + QUERIES * SPAN_BLOCKS * WEIGHTS.row_group
PEAKS_AT = SCALES_AT + SPAN * 4
VALUES_AT = PEAKS_AT + SPAN_BLOCKS * LANES * 4
PANELS_AT = VALUES_AT + SPAN_BLOCKS * 8
OUTPUTS_AT = PANELS_AT + SPAN_BLOCKS * 8

EXPAND_SCRATCH = MAX_ROWS * 2 * COLUMNS * 4
"""Bytes for a gate panel's and an up panel's products."""


def head_bytes(head_size: int) -> int:
    """One KV head's share of a block: its keys, its values, and a scale for each value."""
    return head_size // GROUP * (KEYS.panel_group + VALUES.panel_group) + BLOCK * 4


def attention_scratch(head_size: int) -> int:
    return OUTPUTS_AT + QUERIES * (head_size + TALLY) * 4


def convolution_bytes(taps: int) -> int:
    """One task's state: a ring of the latest inputs, by position."""
    return (taps + MAX_DRAFTS) * CHANNELS * 4


def recall_bytes(size: int) -> int:
    """A ring of the latest hidden rows, by position."""
    return RECALLED * size * 4


def scan_bytes(key_size: int, value_size: int) -> int:
    """One head's state: a line with its position, its matrix, a pending update, and those of drafts.

    That is also enough scratch memory for its task.
    """
    return LINE + (key_size * value_size + (1 + MAX_DRAFTS) * (key_size + value_size + LANES)) * 4
