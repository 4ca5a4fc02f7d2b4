"""Reading the header of a message, in the formats whose turn is a run of messages.

`<|start|>assistant<|channel|>commentary to=functions.f <|constrain|>json<|message|>` is one header.
Text is answer only under a header that says so, or if the turn has no header at all. So text under a
header that is unknown or broken is reasoning: it is not lost, and cannot pass as the answer.
"""

import re
from typing import NamedTuple

from lastword.core.cursor import SPACE, Cursor, Parser
from lastword.core.markup import Markup
from lastword.core.request import Tool
from lastword.core.spans import SpanKind
from lastword.core.syntax import MARKER, Channels

_CHARACTER = re.compile(r"[\w .:/=-]")
_LONGEST = 256


class Unfinished(NamedTuple):
    """The turn ended within a header."""

    is_of_call: bool


class HeaderReader:
    def __init__(self, cursor: Cursor, markup: Markup, channels: Channels) -> None:
        self._cursor = cursor
        self._channels = channels
        self._tools = {tool.name: tool for tool in markup.tools} if markup.calls else {}
        self._reasoning_headers = [markup.reasoning.opener] if markup.reasoning else []
        literals = "".join([*channels.literals, *self._reasoning_headers])
        self._markers: list[str] = list(dict.fromkeys(MARKER.findall(literals)))

    def skip_end(self) -> Parser[None]:
        """Take any ends that are left between two messages, such as that of a call."""
        yield from self._cursor.skip(SPACE)
        for end in self._channels.ends:
            yield from self._cursor.accept_marker(end)

    def read(self) -> Parser[str]:
        """Take as much as can be a header. It is whole if it ends as headers do."""
        cursor, header = self._cursor, ""
        while len(header) < _LONGEST and not header.endswith(self._channels.header_ends):
            if _CHARACTER.match((yield from cursor.peek())):
                header += cursor.take(1)
            elif marker := (yield from self._marker()):
                header += marker
            else:
                break
        return header

    def meaning(
        self, header: str, *, is_first: bool, was_cut: bool
    ) -> SpanKind | Tool | Unfinished:
        """What the text after a header is. Words that prove to be no header are given back."""
        channels, cursor = self._channels, self._cursor
        recipient = re.search(channels.recipient, header)
        if header.endswith(channels.header_ends):
            if recipient:
                return self._tools.get(recipient[1], SpanKind.REASONING)
            return SpanKind.ANSWER if re.search(channels.public, header) else SpanKind.REASONING
        words = MARKER.split(header)[-1]
        is_addressed = recipient is not None and not header[: recipient.start()].strip()
        is_markup = not is_first or words != header or is_addressed
        is_only_begun = (is_markup or was_cut) and cursor.exhausted and self._is_usual(header)
        if is_only_begun or (is_markup and was_cut and cursor.exhausted):
            cursor.skip_rest()
            return Unfinished(is_of_call=bool(recipient))
        cursor.rewind(cursor.position - len(words))
        return SpanKind.REASONING if is_markup else SpanKind.ANSWER

    def _marker(self) -> Parser[str]:
        cursor = self._cursor
        for marker in self._markers:
            if marker not in self._channels.ends and (yield from cursor.accept_marker(marker)):
                return marker
        # Where markers are spelled out, the text can end within one.
        if cursor.is_closed and any(m.startswith(cursor.unread(len(m))) for m in self._markers):
            cursor.exhausted = True
        return ""

    def _is_usual(self, begun: str) -> bool:
        """Whether some text is the start of a header as the format spells it."""
        channels = self._channels
        headers = [*self._reasoning_headers, *channels.answer_headers]
        headers += [header for name in self._tools for header in channels.headers_for(name)]
        return any((lead + h).startswith(begun) for h in headers for lead in ("", channels.start))
