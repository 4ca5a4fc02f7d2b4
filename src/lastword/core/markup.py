"""Which markers a turn's raw text can hold."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

from lastword.core.request import Request, Tool
from lastword.core.syntax import CallSyntax, Channels, Format, ReasoningSyntax, Wrapper


@dataclass(frozen=True)
class Markup:
    """With the defaults, all text is answer."""

    reasoning: ReasoningSyntax | None = None
    """None if the turn cannot reason, as when the prompt has closed the block."""
    starts_open: bool = False
    """The prompt has opened the reasoning block."""
    calls: CallSyntax | None = None
    tools: Sequence[Tool] = ()
    parallel_calls: bool = True
    constrained: bool = False
    """The answer follows a grammar, so a marker inside it is text."""
    token_markers: Collection[str] = ()
    """Markers that count only as their own token, and not where they are spelled out."""
    wrapper: Wrapper | None = None
    channels: Channels | None = None
    starts_in_answer: bool = False
    """The prompt has begun the answer, though reasoning may still come later."""

    @property
    def is_plain(self) -> bool:
        return not (self.reasoning or self.calls or self.wrapper)

    @classmethod
    def of(
        cls,
        request: Request,
        format_: Format,
        *,
        may_reason: bool,
        starts_open: bool,
        added_tokens: Collection[str] = (),
    ) -> "Markup":
        """`added_tokens` are the spellings that the tokenizer has a token of its own for."""
        tools = request.callable_tools
        reasoning, wrapper = format_.reasoning, format_.wrapper
        if not may_reason and not (reasoning and reasoning.recurs):
            reasoning = None
        if wrapper and wrapper.is_prompted and not reasoning:
            wrapper = None
        calls = format_.calls if tools else None
        in_use = replace(format_, reasoning=reasoning, calls=calls, wrapper=wrapper)
        markers = in_use.markers if added_tokens else ()
        return cls(
            reasoning=reasoning,
            starts_open=starts_open,
            calls=calls,
            tools=tools,
            parallel_calls=request.generation.parallel_calls,
            constrained=request.generation.constraint is not None,
            token_markers={marker for marker in markers if marker in added_tokens},
            wrapper=wrapper,
            channels=format_.channels,
            starts_in_answer=not may_reason,
        )
