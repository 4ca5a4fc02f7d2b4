"""A request inside the engine."""

from collections.abc import Callable
from dataclasses import dataclass, field

from lastword.core.events import Event, Usage
from lastword.core.request import Request, Sampling
from lastword.core.splitter import Markup
from lastword.core.token_turn import Vocabulary
from lastword.engine.drafts.prompt_lookup import NgramIndex
from lastword.engine.grammar.guide import Rules
from lastword.engine.healing import PrefixIndex

_LUMP = 64
"""Events that are delivered together to a caller who only wants the whole reply."""


@dataclass(eq=False)
class Job:
    """Only `cancelled` is touched from outside the engine's thread."""

    request: Request
    prompts: list[list[int]]
    echoes: list[str]
    """Each prompt's text, if it is to be echoed."""
    sampling: Sampling
    layout: Markup
    vocabulary: Vocabulary
    rules: Rules | None
    prefixes: PrefixIndex | None
    """Given if the prompt ends within a message, and so needs token healing."""
    deliver: Callable[[list[Event]], None]
    cancelled: bool = False
    started: int = 0
    ended: int = 0
    out: list[Event] = field(default_factory=list)
    index: tuple[int, NgramIndex] | None = None
    """The drafting index of the prompt whose choices are being started."""
    completion_tokens: int = 0
    reasoning_tokens: int = 0
    cached_tokens: int = 0

    def __post_init__(self) -> None:
        self._prompt_tokens = sum(map(len, self.prompts))
        self.choices = self.request.choices

    @property
    def usage(self) -> Usage:
        return Usage(
            self._prompt_tokens, self.completion_tokens, self.reasoning_tokens, self.cached_tokens
        )

    def flush(self) -> None:
        """Deliver a step's events: the running usage first, and the final usage last."""
        if not (self.request.stream or self.ended or len(self.out) >= _LUMP):
            return
        usage = self.usage
        batch = [usage, *self.out, usage] if self.ended == self.choices else [usage, *self.out]
        self.out.clear()
        self.deliver(batch)
