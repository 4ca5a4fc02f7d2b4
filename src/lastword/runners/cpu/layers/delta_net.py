"""Gated DeltaNet: each head's matrix decays, and is corrected towards each token's value."""

from dataclasses import dataclass

import numpy as np

from lastword.checkpoints.checkpoint import Array
from lastword.checkpoints.gguf_config import OWN_LAYOUT
from lastword.core.errors import ModelError
from lastword.runners.cpu import layout
from lastword.runners.cpu.cache import RecurrentState
from lastword.runners.cpu.config import Config
from lastword.runners.cpu.layers.convolution import Convolution
from lastword.runners.cpu.layers.indices import padded_parts, repeated
from lastword.runners.cpu.layout import padded
from lastword.runners.cpu.operations import NO_FLOATS, GatedNormalize, Norm, Scan
from lastword.runners.cpu.packing import Source, padded_range, shifted
from lastword.runners.cpu.program import Output, Program, Rows, Tasks


@dataclass(frozen=True)
class DeltaNet:
    layer: int
    module: str
    key_heads: int
    value_heads: int
    key_size: int
    value_size: int
    tiled: bool
    """Value heads take the key heads in turn, as in a GGUF file, and not in runs."""
    convolution: Convolution

    @classmethod
    def read(cls, config: Config) -> "DeltaNet":
        module, taps = (
            config.module(config.family.recurrent),
            config.count("linear_conv_kernel_dim"),
        )
        key_heads = config.count("linear_num_key_heads")
        value_heads = config.count("linear_num_value_heads")
        if value_heads % key_heads:
            raise ModelError("linear_num_key_heads must divide linear_num_value_heads")
        return cls(
            layer=config.layer,
            module=module,
            key_heads=key_heads,
            value_heads=value_heads,
            key_size=config.count("linear_key_head_dim"),
            value_size=config.count("linear_value_head_dim"),
            tiled=bool(config.get(OWN_LAYOUT)),
            convolution=Convolution(config.layer, f"{module}.conv1d", taps, biased=False),
        )

    @property
    def state(self) -> RecurrentState:
        head = layout.scan_bytes(padded(self.key_size), padded(self.value_size))
        return RecurrentState(self.convolution.pieces(self._channels) + (head,) * self.value_heads)

    @property
    def _channels(self) -> Array:
        """The index map of the queries, the keys and the values."""
        values = padded_parts(self.value_heads, self.value_size)
        before = 2 * self.key_heads * self.key_size
        return np.concatenate(
            [padded_parts(2 * self.key_heads, self.key_size), shifted(values, before)]
        )

    def forward(self, p: Program, rows: Rows, output: Output) -> None:
        module, heads, channels = self.module, self.value_heads, self._channels
        inner, by_head = padded_parts(heads, self.value_size), padded_range(heads)
        sources = [
            Source(f"{module}.in_proj_qkv.weight", int(channels.max()) + 1, channels),
            Source(f"{module}.in_proj_z.weight", heads * self.value_size, inner),
            Source(f"{module}.in_proj_a.weight", heads, by_head, sensitive=True),
            Source(f"{module}.in_proj_b.weight", heads, by_head, sensitive=True),
        ]
        (queries, gates, steps, rates), width = p.project_in(rows, sources)
        self.convolution.forward(p, queries, width, channels)
        key_size, value_size = padded(self.key_size), padded(self.value_size)
        scan = Scan(
            queries=queries,
            keys=queries + self.key_heads * key_size,
            values=queries + 2 * self.key_heads * key_size,
            steps=steps,
            rates=rates,
            width=width,
            key_heads=self.key_heads,
            key_divisor=1 if self.tiled else heads // self.key_heads,
            key_size=key_size,
            value_size=value_size,
            query_scale=self.key_size**-0.5,
            log_decays=p.vector(f"{module}.A_log", by_head),
            step_biases=p.vector(f"{module}.dt_bias", by_head),
            skips=NO_FLOATS,
            states=p.states(self.layer, slice(-heads, None)),
        )
        p.run(scan, Tasks(heads, units=p.batch.run_count), layout.scan_bytes(key_size, value_size))
        p.state_is_written(self.layer)

        # All heads have the same gains. Unlike the model's others, they are stored as they are used.
        gains = p.vector(f"{module}.norm.weight", repeated(padded_range(self.value_size), heads, 0))
        norm, mixed = (
            Norm(gains, value_size, self.value_size, p.stream.epsilon),
            p.rows("inner", inner),
        )
        p.run(
            GatedNormalize(scan.values, gates, width, heads, norm, False, mixed.groups),
            Tasks(heads),
        )
        p.project_out(mixed, f"{module}.out_proj", output)
