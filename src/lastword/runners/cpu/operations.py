"""The operations that a forward pass is made of. A kernel of the same name runs each.

An operation is cut into *tasks*, which threads run in any order. Each docstring says what one task
does. Sizes are padded to whole groups unless they are called unpadded, and a `width` is the number
of floats from one row to the next. A null pointer leaves out the part that would use it.
"""

from enum import IntEnum
from typing import NamedTuple

from lastword.runners.cpu.layout import MAX_ROWS
from lastword.runners.cpu.pointers import (
    ByteGroups,
    BytePointer,
    FloatPointer,
    Int32Pointer,
    Int64Pointer,
    ShortGroups,
)

NO_FLOATS = FloatPointer()


class Matrix(NamedTuple):
    """Packed weights. Each plane has those of all the experts in turn, each of `outputs` columns."""

    panels: BytePointer
    encoding: int
    """An index into `layout.MATRICES`."""
    group_bytes: int
    groups: int
    """In one panel."""
    all_groups: int
    outputs: int
    biases: FloatPointer = NO_FLOATS


class Norm(NamedTuple):
    """RMS normalisation."""

    gains: FloatPointer
    size: int
    unpadded_size: int
    epsilon: float


class Normalize(NamedTuple):
    """Normalise a row and quantise it. With no gains, it is only quantised."""

    source: FloatPointer
    target: ByteGroups
    norm: Norm


class AddNormalized(NamedTuple):
    """Normalise a row, and add it to the target's or write it there."""

    source: FloatPointer
    target: FloatPointer
    norm: Norm
    add: bool


class Scale(NamedTuple):
    """Multiply a row by one stored number."""

    target: FloatPointer
    size: int
    factor: FloatPointer


class SoftCap(NamedTuple):
    """Replace each x of a row with `cap * tanh(x / cap)`."""

    target: FloatPointer
    size: int
    cap: float


class Project(NamedTuple):
    """Multiply all rows by one panel, and add the result to the target or write it there."""

    source: ByteGroups
    matrix: Matrix
    target: FloatPointer
    width: int
    add: bool


class Activation(IntEnum):
    SILU = 0
    GELU_TANH = 1
    SQUARED_RELU = 2
    CLAMPED_SWIGLU = 3
    """gpt-oss's: both inputs are clamped, the sigmoid is steeper, and 1 is added to `up`."""


class Expand(NamedTuple):
    """Make one group of an MLP's inner rows: `activation(gate) * up`, quantised.

    If `paired`, gate and up panels alternate. If not, `up` is the row of `factors`, or else 1.
    """

    source: ByteGroups
    matrix: Matrix
    target: ByteGroups
    activation: Activation
    paired: bool
    factors: FloatPointer = NO_FLOATS
    factors_width: int = 0


class Heads(NamedTuple):
    query_count: int
    kv_count: int
    size: int
    max_rows: int = MAX_ROWS
    """The rows that each KV head's stored queries have room for."""


class KvCache(NamedTuple):
    """Where one layer's keys and values are.

    `tables` has the address of each row's int32 block table, which has `entries` blocks for every
    `BLOCK` positions. This layer is in the one numbered `entry`, as far in as `start` is in block 0.
    """

    start: BytePointer
    block_bytes: int
    head_bytes: int
    tables: Int64Pointer
    entries: int
    entry: int


class Rotate(NamedTuple):
    """For one row and KV head: normalise and rotate the queries and key, and store them and the value.

    Without `keys`, the layer reads another's cache, and only the queries are stored.
    """

    queries: FloatPointer
    keys: FloatPointer
    values: FloatPointer
    width: int
    heads: Heads
    query_norm: Norm
    key_norm: Norm
    normalizes_values: bool
    angles: FloatPointer
    query_scale: float
    row_scales: FloatPointer
    positions: Int64Pointer
    target: ShortGroups
    cache: KvCache


class Attend(NamedTuple):
    """Attention for one KV head and one *bundle*: up to `QUERIES` neighbouring queries of a sequence.

    `bundles` holds a (first query, count) pair for each. `window` is how many positions a query
    sees, itself included, or 0 for all. The output is multiplied by the sigmoid of `gates`.
    """

    queries: ShortGroups
    heads: Heads
    cache: KvCache
    window: int
    positions: Int64Pointer
    bundles: Int64Pointer
    bundle_count: Int64Pointer
    sinks: FloatPointer
    gates: FloatPointer
    gates_width: int
    one_gate_per_head: bool
    target: ByteGroups
    first_positions: Int64Pointer = Int64Pointer()
    """If given, a row sees from here to its entry in `positions`, in place of a window."""


class LayerNormalize(NamedTuple):
    """Centre and normalise a row, and quantise it. `in_place` also writes the floats back."""

    source: FloatPointer
    norm: Norm
    biases: FloatPointer
    in_place: bool
    target: ByteGroups


class ProjectSlices(NamedTuple):
    """A task of `Project`, for `SLICE_ROWS` of the rows."""

    each: Project


class ExpandSlices(NamedTuple):
    """A task of `Expand`, for `SLICE_ROWS` of the rows."""

    each: Expand


class Score(NamedTuple):
    """A router's logits for one row and `COLUMNS` experts, in float32, from the unnormalised row.

    `weights` has the norm's gains folded in, and is laid out (panel, input, column).
    """

    source: FloatPointer
    norm: Norm
    weights: FloatPointer
    biases: FloatPointer
    target: FloatPointer
    width: int


class Routes(NamedTuple):
    """Each row's chosen experts, best first. A *slot* is a row of the experts' own buffers."""

    expert_count: int
    chosen: int
    experts: Int32Pointer
    weights: FloatPointer
    slots: Int32Pointer


class Choose(NamedTuple):
    """Choose and weigh one row's experts. `preferences` count in the choice, not in the weights."""

    logits: FloatPointer
    width: int
    routes: Routes
    sigmoid: bool
    renormalizes: bool
    scale: float
    preferences: FloatPointer
    expert_scales: FloatPointer
    groups: int
    chosen_groups: int


class Sort(NamedTuple):
    """Give out the slots, so that each expert's rows are neighbours. There is only one task.

    `batches` gets (expert, first slot, rows) for each expert in use, and then entries of no rows.
    """

    routes: Routes
    batches: Int32Pointer


class Scatter(NamedTuple):
    """Copy one row to its slots."""

    source: ByteGroups
    groups: int
    routes: Routes
    target: ByteGroups


class ExpandExperts(NamedTuple):
    """A task of `Expand`, for one batch's expert and slots."""

    each: Expand
    batches: Int32Pointer


class ProjectExperts(NamedTuple):
    """A task of `Project`, for one batch's expert and slots."""

    each: Project
    batches: Int32Pointer


class Combine(NamedTuple):
    """Sum one row's weighted experts, best first, and the shared one times its gate's sigmoid."""

    source: FloatPointer
    size: int
    routes: Routes
    shared: FloatPointer
    shared_gates: FloatPointer
    gates_width: int
    target: FloatPointer
    add: bool


class Run(NamedTuple):
    """One sequence's rows in a step. They are `order[first:first + tokens]`, from position `start`."""

    first: int
    tokens: int
    start: int
    drafts: int
    state_table: Int32Pointer


class States(NamedTuple):
    """Where a recurrent operation's state is. Each of a sequence's tasks has a piece of its own.

    `places` says how far in each piece is, if the blocks of a run's state table lay end to end.
    """

    blocks: BytePointer
    block_bytes: int
    places: Int64Pointer
    pieces: int
    runs: Int64Pointer
    order: Int64Pointer


class Convolve(NamedTuple):
    """A causal depthwise convolution of one run, over `CHANNELS` channels.

    With a `target`, the result is `after * convolution(before * source)`, quantised. Without one,
    `silu(convolution(source))` replaces the source. `weights` is laid out (tap, channel).
    """

    source: FloatPointer
    width: int
    channels: int
    taps: int
    weights: FloatPointer
    biases: FloatPointer
    states: States
    before: FloatPointer = NO_FLOATS
    after: FloatPointer = NO_FLOATS
    target: ByteGroups = ByteGroups()


class Scan(NamedTuple):
    """Take one head's state through one run: Mamba-2, or with `rates` the gated delta rule.

    Value head h reads key head `h // key_divisor % key_heads`. The output replaces the values.
    """

    queries: FloatPointer
    keys: FloatPointer
    values: FloatPointer
    steps: FloatPointer
    rates: FloatPointer
    width: int
    key_heads: int
    key_divisor: int
    key_size: int
    value_size: int
    query_scale: float
    log_decays: FloatPointer
    step_biases: FloatPointer
    skips: FloatPointer
    states: States


class GatedNormalize(NamedTuple):
    """Normalise each of a row's `parts`, multiply by `silu(gates)` before or after, and quantise."""

    source: FloatPointer
    gates: FloatPointer
    width: int
    parts: int
    norm: Norm
    gates_first: bool
    target: ByteGroups


class Recall(NamedTuple):
    """For one run: keep each `hidden` row, and put the one before it after each embedding.

    That row is normalised, and is zero at position 0. The joined rows are quantised.
    """

    embeddings: FloatPointer
    hidden: FloatPointer
    norm: Norm
    states: States
    target: ByteGroups
