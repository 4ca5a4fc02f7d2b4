"""Driving the core by hand."""

from hypothesis import strategies as st
from msgspec.structs import replace

from lastword.core.events import Cause, Ending, Failure
from lastword.core.fold import Fold
from lastword.core.markup import Markup
from lastword.core.request import Generation, Request
from lastword.core.turn import Turn
from lastword.formats.records import FORMATS
from tests.support.corpus import DERIVED

RECORDS = FORMATS | DERIVED


def markup_of(record, tools, **more):
    parts = {"calls": record.calls, "wrapper": record.wrapper, "channels": record.channels}
    return Markup(record.reasoning, tools=tools, **parts, **more)


def cut(text, points):
    edges = [0, *sorted(point % (len(text) + 1) for point in points), len(text)]
    return [text[start:end] for start, end in zip(edges, edges[1:], strict=False)]  # noqa: RUF007


CUTS = st.lists(st.integers(0, 400), max_size=12)


def comparable(ending):
    """Exceptions are equal only to themselves, so a failure's error becomes its message."""
    return replace(ending, error=ending.error.message) if isinstance(ending, Failure) else ending


def read(pieces, layout, cause=Cause.END_OF_TURN, **request):
    """What a turn makes of these pieces of text: (reasoning, text, calls, ending)."""
    events = []
    turn = Turn(0, Request(generation=Generation(**request)), layout, events)
    for piece in pieces:
        turn.write(piece, token=piece in layout.token_markers)
    turn.end(Ending(cause))
    fold = Fold(1)
    fold.add(events)
    fold.error = None
    result = fold.result()
    calls = [(call.name, call.arguments) for call in result.tool_calls]
    return result.reasoning, result.text, calls, comparable(result.ending)


def read_any_way(text, layout, cause=Cause.END_OF_TURN, **request):
    """The same, checked to hold for a cut at every position, and at all of them."""
    whole = read([text], layout, cause, **request)
    for pieces in (*(cut(text, [at]) for at in range(len(text))), list(text)):
        assert read(pieces, layout, cause, **request) == whole, pieces
    return whole
