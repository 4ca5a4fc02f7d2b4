"""The feed-forward that every token takes: `down(activation(gate(x)) * up(x))`."""

from dataclasses import dataclass, replace

import numpy as np

from lastword.checkpoints.checkpoint import Array
from lastword.checkpoints.gguf_config import OWN_LAYOUT
from lastword.runners.cpu.config import Config
from lastword.runners.cpu.family import MlpStyle
from lastword.runners.cpu.layers.indices import projections
from lastword.runners.cpu.layout import COLUMNS, GROUP
from lastword.runners.cpu.operations import Expand
from lastword.runners.cpu.packing import PADDING, padded_range
from lastword.runners.cpu.pointers import ByteGroups
from lastword.runners.cpu.program import Output, Program, Rows, Tasks


@dataclass(frozen=True)
class Mlp:
    module: str
    style: MlpStyle
    size: int

    @classmethod
    def read(cls, config: Config, style: MlpStyle, size_key: str) -> "Mlp":
        if config.get(OWN_LAYOUT) and style.is_gated and len(style.inputs) == 1:
            style = replace(style, inputs=MlpStyle.inputs)
        return cls(config.module(style.module), style, config.count(size_key))

    def forward(self, p: Program, rows: Rows, output: Output) -> None:
        inner = p.rows("inner", padded_range(self.size))
        expand, groups = self.expand(p, rows, inner.groups), len(inner.columns) // GROUP
        p.run(expand, Tasks(groups, groups, matrix=expand.matrix))
        p.project_out(inner, f"{self.module}.{self.style.output}", output, biased=self.style.biases)

    def expand(self, p: Program, rows: Rows, target: ByteGroups, experts: int = 1) -> Expand:
        style, inner = self.style, padded_range(self.size)
        maps = _alternating_panels(inner) if style.is_gated else [inner]
        sources = projections(self.module, style.inputs, [self.size] * len(maps), maps)
        matrix = p.matrix(sources, rows.columns, biased=style.biases, experts=experts)
        return Expand(rows.groups, matrix, target, style.activation, paired=style.is_gated)


def _alternating_panels(rows: Array) -> list[Array]:
    """Index maps that put each gate panel just before its up panel, since one task reads both."""
    panels = rows.reshape(-1, COLUMNS)
    gaps = np.full(panels.shape, PADDING)
    return [np.hstack([panels, gaps]).reshape(-1), np.hstack([gaps, panels]).reshape(-1)]
