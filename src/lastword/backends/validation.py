"""Checks each finished answer and call against its schema, just before its ending is sent."""

import asyncio
from collections import defaultdict
from contextlib import aclosing

from msgspec.structs import replace

from lastword.backends.model import Stream
from lastword.core.errors import RequestError
from lastword.core.events import (
    CallArguments,
    CallStart,
    Cause,
    End,
    Event,
    Failure,
    Text,
    Usage,
    Violation,
)
from lastword.core.request import Request
from lastword.core.schemas.schema import schema_of
from lastword.core.schemas.validation import violations


def validated(request: Request, stream: Stream) -> Stream:
    """The same stream, with violations in its endings. Breaking a strict schema is an error."""
    has_schema = _answer_has_schema(request) or any(tool.parameters for tool in request.input.tools)
    return _validated(request, stream) if has_schema else stream


def _answer_has_schema(request: Request) -> bool:
    is_json = (
        request.generation.constraint is not None and request.generation.constraint.kind == "json"
    )
    return is_json and not request.generation.echo


class _Written:
    """What one choice has written so far."""

    def __init__(self) -> None:
        self.answer: list[str] = []
        self.calls: list[tuple[str, list[str]]] = []


async def _validated(request: Request, stream: Stream) -> Stream:
    choices: defaultdict[int, _Written] = defaultdict(_Written)
    keeps_answer, usage = _answer_has_schema(request), Usage()
    async with aclosing(stream):
        async for batch in stream:
            for index, event in enumerate(batch):
                match event:
                    case Text() if keeps_answer:
                        choices[event.choice].answer.append(event.text)
                    case Usage():
                        usage = event
                    case CallStart():
                        choices[event.choice].calls.append((event.name, []))
                    case CallArguments():
                        choices[event.choice].calls[event.index][1].append(event.text)
                    case End() if event.ending.cause.finished:
                        written = choices.pop(event.choice, _Written())
                        if not (written.calls or keeps_answer):
                            continue
                        batch[index] = end = await asyncio.to_thread(
                            _judged, request, written, event
                        )
                        if end.error:
                            yield [*batch[: index + 1], _last_usage(batch, usage)]
                            return
            yield batch


def _last_usage(batch: list[Event], earlier: Usage) -> Usage:
    return next((event for event in reversed(batch) if isinstance(event, Usage)), earlier)


def _judged(request: Request, written: _Written, end: End) -> End:
    found: list[Violation] = []
    breach = None
    tools = {
        tool.name: tool for tool in request.input.tools if tool.parameters and not tool.freeform
    }
    for index, (name, pieces) in enumerate(written.calls):
        if tool := tools.get(name):
            own = violations(schema_of(tool.parameters), "".join(pieces))
            found += (replace(violation, call_index=index) for violation in own)
            if own and tool.strict:
                breach = breach or _breach(f"a call to {name!r}", own[0])
    # A raw prompt's own stops can cut its JSON, and a paused turn has not given its answer yet.
    is_whole = end.ending.cause is Cause.END_OF_TURN and end.ending.upstream_reason != "pause_turn"
    if (
        request.generation.constraint
        and _answer_has_schema(request)
        and is_whole
        and not written.calls
    ):
        start = request.input.continued_text
        found = violations(
            schema_of(request.generation.constraint.source), start + "".join(written.answer)
        )
        if found and request.generation.constraint.strict:
            breach = _breach("the answer", found[0])
    ending = replace(end.ending, violations=tuple(found))
    if breach:
        return End(end.choice, Failure.of(breach, violations=ending.violations))
    return End(end.choice, ending)


def _breach(what: str, violation: Violation) -> RequestError:
    where = f"{violation.keyword} at {violation.path or 'the root'}"
    problem = "it is not JSON" if violation.keyword == "json" else where
    message = f"{what} breaks its strict schema: {problem}"
    return RequestError(message, status=502, code="schema_violation")
