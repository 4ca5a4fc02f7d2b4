"""A request inside the engine."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from lastword.core.errors import RequestError
from lastword.core.events import End, Event, Failure, Usage
from lastword.core.markup import Markup
from lastword.core.request import Control, Request, Sampling
from lastword.core.token_turn import Vocabulary
from lastword.engine.drafts.prompt_lookup import NgramIndex, index_of
from lastword.engine.grammar.guide import Rules
from lastword.engine.healing import PrefixIndex

_UNSTREAMED_BATCH = 64
"""Events that are delivered together to a caller who only wants the whole reply."""
_TYPICAL_REPLY = 256
"""Tokens expected of a choice that has no `max_tokens`."""
_START_UNIT = 1 << 14
"""Prompt tokens or echoed characters that cost as much as starting one more choice."""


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
    running: int = 0
    """How many have a slot."""
    ended: set[int] = field(default_factory=set)
    out: list[Event] = field(default_factory=list)
    """Events that have not been delivered yet."""
    completion_tokens: int = 0
    reasoning_tokens: int = 0
    cached_tokens: int = 0

    def __post_init__(self) -> None:
        self.choices = self.request.choices
        self.caller = self.request.envelope.caller
        self.prompt_tokens = sum(map(len, self.prompts))
        generation = self.request.generation
        reply = generation.max_tokens
        if reply is None:
            reply = max(_TYPICAL_REPLY, generation.min_tokens)
        self.expected_tokens = self.prompt_tokens + self.choices * reply
        """Its length, as far as the request tells."""
        self._indexed: tuple[int, NgramIndex] | None = None

    @property
    def usage(self) -> Usage:
        return Usage(
            self.prompt_tokens, self.completion_tokens, self.reasoning_tokens, self.cached_tokens
        )

    @property
    def is_over(self) -> bool:
        return len(self.ended) == self.choices

    @property
    def start_cost(self) -> int:
        """That of the next choice, which copies its prompt and may send it back."""
        number = self.started // self.request.generation.n
        echoed = len(self.echoes[number]) if self.echoes else 0
        return 1 + (len(self.prompts[number]) + echoed) // _START_UNIT

    def fail(self, choice: int, error: RequestError) -> None:
        self.out.append(End(choice, Failure.of(error)))
        self.ended.add(choice)

    def abort(self, error: RequestError) -> None:
        """The last delivery. The error goes to a choice that has not ended, so none ends twice."""
        if unended := set(range(self.choices)) - self.ended:
            self.fail(min(unended), error)
            self.ended |= unended
        self.flush()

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
        batch = [usage, *self.out, usage] if self.is_over else [usage, *self.out]
        self.out.clear()
        self.deliver(batch)
