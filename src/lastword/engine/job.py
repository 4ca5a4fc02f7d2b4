"""A request inside the engine."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from lastword.core.events import Event, Usage
from lastword.core.markup import Markup
from lastword.core.request import Control, Request, Sampling
from lastword.core.token_turn import Vocabulary
from lastword.engine.drafts.prompt_lookup import NgramIndex, index_of
from lastword.engine.grammar.guide import Rules
from lastword.engine.healing import PrefixIndex

_UNSTREAMED_BATCH = 64
"""Events that are delivered together to a caller who only wants the whole reply."""


@dataclass(eq=False, kw_only=True)
class Job:
    """Only `cancelled` and `control` are touched from outside the engine's thread."""

    request: Request
    prompts: list[list[int]]
    sampling: Sampling
    """The request's, with the model's defaults and a seed."""
    vocabulary: Vocabulary
    deliver: Callable[[list[Event]], None]
    control: Control = field(default_factory=Control)
    markup: Markup = field(default_factory=Markup)
    rules: Rules | None = None
    echoes: Sequence[str] = ()
    """Each prompt's text, if it is to be echoed."""
    prefixes: PrefixIndex | None = None
    """Given if the prompt ends within a message, and so needs token healing."""

    cancelled: bool = False
    started: int = 0
    """How many choices have a sequence."""
    ended: int = 0
    out: list[Event] = field(default_factory=list)
    """Events that have not been delivered yet."""
    completion_tokens: int = 0
    reasoning_tokens: int = 0
    cached_tokens: int = 0

    def __post_init__(self) -> None:
        self.choices = self.request.choices
        self._prompt_tokens = sum(map(len, self.prompts))
        self._indexed: tuple[int, NgramIndex] | None = None

    @property
    def usage(self) -> Usage:
        return Usage(
            self._prompt_tokens, self.completion_tokens, self.reasoning_tokens, self.cached_tokens
        )

    def ngram_index(self, prompt_number: int, tokens: Sequence[int]) -> NgramIndex:
        """A prompt's choices start one after another, so only the latest index is kept."""
        if not self._indexed or self._indexed[0] != prompt_number:
            self._indexed = prompt_number, index_of(tokens)
        return self._indexed[1]

    def flush(self) -> None:
        """Deliver a step's events: the running usage first, and the final usage last."""
        is_due = self.request.delivery.stream or self.ended or len(self.out) >= _UNSTREAMED_BATCH
        if not is_due:
            return
        usage = self.usage
        batch = [usage, *self.out, usage] if self.ended == self.choices else [usage, *self.out]
        self.out.clear()
        self.deliver(batch)
