"""A mixture of experts: a router picks a few MLPs for each token, and their results are summed.

Rows are copied to *slots*, sorted by expert, so that each expert in use is one matrix product.
"""

from dataclasses import dataclass

import numpy as np

from lastword.checkpoints.checkpoint import Array
from lastword.core.errors import ModelError
from lastword.runners.cpu.config import Config
from lastword.runners.cpu.family import MlpStyle
from lastword.runners.cpu.layers.mlp import Mlp
from lastword.runners.cpu.layout import COLUMNS, GROUP, padded
from lastword.runners.cpu.operations import (
    NO_FLOATS,
    Choose,
    Combine,
    ExpandExperts,
    Project,
    ProjectExperts,
    Routes,
    Scatter,
    Score,
    Sort,
)
from lastword.runners.cpu.packing import Source, gather, padded_range
from lastword.runners.cpu.pointers import ByteGroups, FloatPointer, Int32Pointer
from lastword.runners.cpu.program import Output, Program, Rows, Tasks


@dataclass(frozen=True)
class Router:
    """It works in float32, since a rounding that changes a choice costs far more than others do."""

    module: str
    count: int
    chosen: int
    gains: str
    """The tensor of the norm before it."""
    input_scale: float
    biased: bool
    sigmoid: bool
    renormalizes: bool
    scale: float
    preferences: str | None
    expert_scales: str | None
    groups: int
    chosen_groups: int
    shared_gate: str | None
    """The shared expert's gate is one more logit, after those of the experts."""

    @property
    def width(self) -> int:
        return padded(self.count + bool(self.shared_gate))

    def forward(self, p: Program) -> tuple[Routes, FloatPointer]:
        """Choose from the residual stream. Returns the routes, and the logits."""
        logits, experts = p.buffer("router", FloatPointer, self.width), padded_range(self.count)
        weights = p.floats(self.module, self.width * p.width, lambda: self._weights(p))
        biases = p.vector(f"{self.module}.bias", experts) if self.biased else NO_FLOATS
        score = Score(p.hidden, p.norm(None, p.columns), weights, biases, logits, self.width)
        p.run(score, Tasks(self.width // COLUMNS))
        routes = Routes(
            self.count,
            self.chosen,
            experts=p.buffer("chosen experts", Int32Pointer, self.chosen),
            weights=p.buffer("expert weights", FloatPointer, self.chosen),
            slots=p.buffer("slots", Int32Pointer, self.chosen),
        )
        choose = Choose(
            logits=logits,
            width=self.width,
            routes=routes,
            sigmoid=self.sigmoid,
            renormalizes=self.renormalizes,
            scale=self.scale,
            preferences=p.vector(self.preferences, experts) if self.preferences else NO_FLOATS,
            expert_scales=p.vector(self.expert_scales, experts)
            if self.expert_scales
            else NO_FLOATS,
            groups=self.groups,
            chosen_groups=self.chosen_groups,
        )
        p.run(choose, scratch=3 * self.width * 4)
        return routes, logits

    def _weights(self, p: Program) -> Array:
        size = p.stream.size
        weights = np.zeros((self.width, size), np.float32)
        weights[: self.count] = p.read(f"{self.module}.weight", self.count, size)
        if self.shared_gate:
            weights[self.count] = p.read(f"{self.shared_gate}.weight", 1, size)
        weights *= (p.read(self.gains, size) + p.stream.gain_offset) * self.input_scale
        return gather(weights, p.columns).reshape(-1, COLUMNS, p.width).swapaxes(1, 2)


@dataclass(frozen=True)
class Experts:
    router: Router
    expert: Mlp
    """Its module has `{expert}` for the number. `checkpoints.experts` finds the real tensors."""
    shared: Mlp | None
    latent: tuple[str, int] | None
    """The module and size of the projections to and from a narrower space that the experts use."""

    @classmethod
    def read(
        cls, config: Config, gains: str, input_scale: float = 1, expert_scales: str | None = None
    ) -> "Experts":
        style = config.family.experts
        assert style
        preferences = style.preferences if config.option("use_expert_bias") is not False else None
        has_groups, is_scaled = config.reads("n_group"), config.reads("routed_scaling_factor")
        router = Router(
            module=config.module(style.router),
            count=config.count("num_experts"),
            chosen=config.count("num_experts_per_tok"),
            gains=gains,
            input_scale=input_scale,
            biased=style.biases,
            sigmoid=style.sigmoid,
            renormalizes=config.option("norm_topk_prob") is not False,
            scale=config.number("routed_scaling_factor") if is_scaled else 1.0,
            preferences=preferences and config.module(preferences),
            expert_scales=expert_scales,
            groups=config.count("n_group") if has_groups else 1,
            chosen_groups=config.count("topk_group") if has_groups else 1,
            shared_gate=style.shared_gate and config.module(style.shared_gate),
        )
        eligible = router.count // router.groups * min(router.chosen_groups, router.groups)
        if router.count % router.groups or router.chosen > eligible:
            raise ModelError("num_experts_per_tok is more than the experts that can be chosen")
        each = MlpStyle("experts.{expert}", ("gate", "up"), "down", style.activation, style.biases)
        if not each.is_gated:
            each = MlpStyle(each.module, ("up",), "down", style.activation, style.biases)
        shared = latent = None
        if style.shared:
            shared = Mlp.read(config, style.shared, "shared_expert_intermediate_size")
        if config.option("moe_latent_size"):
            latent = config.module(config.family.mlp.module), config.count("moe_latent_size")
        return cls(router, Mlp.read(config, each, "moe_intermediate_size"), shared, latent)

    def forward(self, p: Program, rows: Rows, output: Output) -> None:
        routes, logits = self.router.forward(p)
        shared = NO_FLOATS
        if self.shared and self.router.shared_gate:
            shared = p.buffer("shared expert", FloatPointer, p.width)
            self.shared.forward(p, rows, Output(shared, add=False, scale=output.scale))
        elif self.shared:
            self.shared.forward(p, rows, output)
            output = output._replace(add=True)
        if not self.latent:
            self._routed(p, rows, routes, output, shared, logits + routes.expert_count)
            return
        module, size = self.latent
        columns = padded_range(size)
        (narrow,), _ = p.project_in(
            rows, [Source(f"{module}.fc1_latent_proj.weight", size, columns)]
        )
        rows = p.normalize(narrow, None, columns)
        self._routed(p, rows, routes, Output(narrow, add=False), NO_FLOATS, NO_FLOATS)
        p.project_out(p.normalize(narrow, None, columns), f"{module}.fc2_latent_proj", output)

    def _routed(
        self,
        p: Program,
        rows: Rows,
        routes: Routes,
        output: Output,
        shared: FloatPointer,
        shared_gates: FloatPointer,
    ) -> None:
        expert, count, chosen = self.expert, routes.expert_count, routes.chosen
        width, inner = len(rows.columns), padded_range(expert.size)
        batches = p.buffer("batches", Int32Pointer, 3 * count)
        inputs = p.buffer("expert inputs", ByteGroups, chosen * width // GROUP)
        expanded = p.buffer("expert inner", ByteGroups, chosen * len(inner) // GROUP)
        results = p.buffer("expert outputs", FloatPointer, chosen * width)

        def tasks(each: int) -> Tasks:
            """No more experts are in use than there are routes."""
            return Tasks(chosen * each, count * each)

        p.run(Sort(routes, batches), Tasks(limit=1), scratch=count * 4)
        p.run(Scatter(rows.groups, width // GROUP, routes, inputs))
        expand = expert.expand(p, Rows(inputs, rows.columns), expanded, count)
        p.run(ExpandExperts(expand, batches), tasks(len(inner) // GROUP))
        source = Source(f"{expert.module}.down.weight", int(rows.columns.max()) + 1, rows.columns)
        down = p.matrix([source], inner, output.scale, biased=expert.style.biases, experts=count)
        project = Project(expanded, down, results, width, add=False)
        p.run(ProjectExperts(project, batches), tasks(width // COLUMNS))
        gates = shared, shared_gates, self.router.width
        p.run(Combine(results, width, routes, *gates, output.target, output.add))
