"""Mamba-2: each head's matrix decays, and each token's value is added to it.

In the terms of attention, B is the key, C is the query and x is the value.
"""

from dataclasses import dataclass

import numpy as np

from lastword.checkpoints.checkpoint import Array
from lastword.core.errors import ModelError
from lastword.runners.cpu import layout
from lastword.runners.cpu.cache import RecurrentState
from lastword.runners.cpu.config import Config
from lastword.runners.cpu.layers.convolution import Convolution
from lastword.runners.cpu.layers.indices import padded_parts, projections
from lastword.runners.cpu.layout import padded
from lastword.runners.cpu.operations import NO_FLOATS, GatedNormalize, Norm, Scan
from lastword.runners.cpu.packing import padded_range, shifted
from lastword.runners.cpu.program import Output, Program, Rows, Tasks


@dataclass(frozen=True)
class Mamba:
    layer: int
    module: str
    heads: int
    head_size: int
    groups: int
    """Sets of heads that share their B and C, and are normalised together."""
    state_size: int
    convolution: Convolution

    @classmethod
    def read(cls, config: Config) -> "Mamba":
        module, taps = config.module(config.family.recurrent), config.count("mamba_d_conv")
        heads, groups = config.count("mamba_n_heads"), config.count("mamba_n_groups")
        if heads % groups:
            raise ModelError("the number of Mamba groups must divide that of its heads")
        biased = bool(config.get("mamba_conv_bias"))
        return cls(
            layer=config.layer,
            module=module,
            heads=heads,
            head_size=config.count("mamba_d_head"),
            groups=groups,
            state_size=config.count("mamba_d_state"),
            convolution=Convolution(config.layer, f"{module}.conv1d", taps, biased),
        )

    @property
    def state(self) -> RecurrentState:
        head = layout.scan_bytes(padded(self.state_size), padded(self.head_size))
        return RecurrentState(self.convolution.pieces(self._channels) + (head,) * self.heads)

    @property
    def _channels(self) -> Array:
        """The index map of x, B and C."""
        b_and_c = shifted(
            padded_parts(2 * self.groups, self.state_size), self.heads * self.head_size
        )
        return np.concatenate([padded_parts(self.heads, self.head_size), b_and_c])

    def forward(self, p: Program, rows: Rows, output: Output) -> None:
        module, heads, channels = self.module, self.heads, self._channels
        inner, by_head = padded_parts(heads, self.head_size), padded_range(heads)
        heights = [heads * self.head_size, int(channels.max()) + 1, heads]
        *sources, step = projections(module, ["in_proj"], heights, [inner, channels, by_head])
        (gates, values, steps), width = p.project_in(
            rows, [*sources, step._replace(sensitive=True)]
        )
        self.convolution.forward(p, values, width, channels)
        state_size, head_size = padded(self.state_size), padded(self.head_size)
        scan = Scan(
            queries=values + len(inner) + self.groups * state_size,
            keys=values + len(inner),
            values=values,
            steps=steps,
            rates=NO_FLOATS,
            width=width,
            key_heads=self.groups,
            key_divisor=heads // self.groups,
            key_size=state_size,
            value_size=head_size,
            query_scale=1.0,
            log_decays=p.vector(f"{module}.A_log", by_head),
            step_biases=p.vector(f"{module}.dt_bias", by_head),
            skips=p.vector(f"{module}.D", by_head),
            states=p.states(self.layer, slice(-heads, None)),
        )
        p.run(scan, Tasks(heads, units=p.batch.run_count), layout.scan_bytes(state_size, head_size))
        p.state_is_written(self.layer)

        gains, mixed = p.vector(f"{module}.norm.weight", inner), p.rows("inner", inner)
        groups = self.groups
        norm = Norm(gains, len(inner) // groups, heights[0] // groups, p.stream.epsilon)
        p.run(GatedNormalize(values, gates, width, groups, norm, True, mixed.groups), Tasks(groups))
        p.project_out(mixed, f"{module}.out_proj", output)
