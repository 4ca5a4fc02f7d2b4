"""Causal depthwise convolutions: the one that starts a scan, and LFM's mixer that is little else."""

from dataclasses import dataclass

from lastword.checkpoints.checkpoint import Array
from lastword.runners.cpu import layout
from lastword.runners.cpu.cache import RecurrentState
from lastword.runners.cpu.config import Config
from lastword.runners.cpu.layers.indices import projections
from lastword.runners.cpu.operations import NO_FLOATS, Convolve
from lastword.runners.cpu.packing import gather, padded_range
from lastword.runners.cpu.pointers import FloatPointer
from lastword.runners.cpu.program import Output, Program, Rows, Tasks


@dataclass(frozen=True)
class Convolution:
    """Its pieces come first in its layer's state. `channels` is always an index map."""

    layer: int
    module: str
    taps: int
    biased: bool

    def pieces(self, channels: Array) -> tuple[int, ...]:
        return (layout.convolution_bytes(self.taps),) * -(-len(channels) // layout.CHANNELS)

    def operation(self, p: Program, source: FloatPointer, width: int, channels: Array) -> Convolve:
        def weights() -> Array:
            stored = p.read(f"{self.module}.weight", int(channels.max()) + 1, 1, self.taps)
            return gather(stored[:, 0].T, channels)

        return Convolve(
            source=source,
            width=width,
            channels=len(channels),
            taps=self.taps,
            weights=p.floats(self.module, self.taps * len(channels), weights),
            biases=p.vector(f"{self.module}.bias", channels) if self.biased else NO_FLOATS,
            states=p.states(self.layer, slice(len(self.pieces(channels)))),
        )

    def forward(self, p: Program, source: FloatPointer, width: int, channels: Array) -> None:
        convolve = self.operation(p, source, width, channels)
        p.run(convolve, Tasks(convolve.states.pieces, units=p.batch.run_count))


@dataclass(frozen=True)
class ShortConvolution:
    """`out(after(x) * convolution(before(x) * inner(x)))`."""

    module: str
    size: int
    convolution: Convolution

    @classmethod
    def read(cls, config: Config) -> "ShortConvolution":
        module, taps = config.module(config.family.recurrent), config.count("conv_L_cache")
        biased = bool(config.get("conv_bias"))
        convolution = Convolution(config.layer, f"{module}.conv", taps, biased)
        return cls(module, config.count("hidden_size"), convolution)

    @property
    def state(self) -> RecurrentState:
        return RecurrentState(self.convolution.pieces(padded_range(self.size)))

    def forward(self, p: Program, rows: Rows, output: Output) -> None:
        biased, mixed = self.convolution.biased, p.rows("inner", p.columns)
        sources = projections(self.module, ["in_proj"], [self.size] * 3, [p.columns] * 3)
        (before, after, inner), width = p.project_in(rows, sources, biased=biased)
        convolve = self.convolution.operation(p, inner, width, p.columns)
        convolve = convolve._replace(before=before, after=after, target=mixed.groups)
        p.run(convolve, Tasks(convolve.states.pieces, units=p.batch.run_count))
        p.state_is_written(self.convolution.layer)
        p.project_out(mixed, f"{self.module}.out_proj", output, biased=biased)
