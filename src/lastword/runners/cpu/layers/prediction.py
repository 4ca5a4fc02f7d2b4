"""A multi-token prediction head: one more layer, which drafts for the model that it is part of.

Its input at a position is that position's token, with the model's final hidden row of the position
before. So its keys and values depend on no later token, and lie in the model's own blocks. The
latest hidden rows are part of the recurrent state.

Each step of the model goes on into this layer, as far as its keys and values. A *draft pass* runs
this layer alone, on a token that the model has not seen, and its result stands in for the model's
hidden row. The next step of the model writes over all that.
"""

from dataclasses import dataclass

from lastword.runners.cpu import layout
from lastword.runners.cpu.cache import RecurrentState, State
from lastword.runners.cpu.layers.indices import padded_parts
from lastword.runners.cpu.layers.layer import Layer
from lastword.runners.cpu.operations import Recall
from lastword.runners.cpu.packing import Source
from lastword.runners.cpu.pointers import FloatPointer
from lastword.runners.cpu.program import Output, Program, Scheduled, Tasks

FIRST_TENSOR = "mtp.fc.weight"
_HIDDEN_ROWS = -1
"""Stands for a layer's number, for the state that holds them."""


@dataclass(frozen=True)
class PredictionHead:
    number: int
    """That of its layer, which is one after the model's last."""
    size: int
    layer: Layer

    @property
    def states(self) -> dict[int, State]:
        assert self.layer.mixer and self.layer.mixer.body.state
        hidden_rows = RecurrentState((layout.recall_bytes(layout.padded(self.size)),))
        return {_HIDDEN_ROWS: hidden_rows, self.number: self.layer.mixer.body.state}

    def prepare(self, p: Program) -> None:
        """Both kinds of pass start here, while the stream still holds the embeddings."""
        embeddings = p.buffer("embeddings", FloatPointer, p.width)
        p.add_normalized(p.hidden, "mtp.pre_fc_norm_embedding", Output(embeddings, add=False))

    def forward(self, p: Program, final_norm: str, head: list[Scheduled]) -> None:
        """`head` is the model's operations from the rows `normed` to the logits."""
        p.wanted_only = False
        final = Output(p.buffer("final", FloatPointer, p.width), add=False)
        p.add_normalized(p.hidden, final_norm, final)
        start, joined = len(p.operations), p.rows("inner", padded_parts(2, self.size))
        recall = Recall(
            embeddings=p.buffer("embeddings", FloatPointer, p.width),
            hidden=final.target,
            norm=p.norm("mtp.pre_fc_norm_hidden", p.columns),
            states=p.states(_HIDDEN_ROWS, slice(1)),
            target=joined.groups,
        )
        p.run(recall, Tasks(units=p.batch.run_count))
        p.project(joined, [Source(FIRST_TENSOR, self.size, p.columns)], Output(p.hidden, add=False))
        self.layer.forward(p)
        p.add_normalized(p.hidden, "mtp.norm", final)
        p.run(recall, Tasks(units=p.batch.run_count))
        p.normalize(final.target, None, p.columns)
        p.draft_operations = [p.operations[0], *p.operations[start:], *head]
        del p.operations[p.last_state_written :]
