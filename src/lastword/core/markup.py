"""Which markers a turn's raw text can hold."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from lastword.core.request import Request, Tool
from lastword.core.syntax import CallSyntax, Format, ReasoningSyntax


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
        reasoning = format_.reasoning if may_reason else None
        calls = format_.calls if tools else None
        markers = Format(format_.name, reasoning, calls).markers if added_tokens else ()
        return cls(
            reasoning=reasoning,
            starts_open=starts_open,
            calls=calls,
            tools=tools,
            parallel_calls=request.generation.parallel_calls,
            constrained=request.generation.constraint is not None,
            token_markers={marker for marker in markers if marker in added_tokens},
        )
