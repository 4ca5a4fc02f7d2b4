"""One choice's events, let out in order and only as far as they have been checked.

Events wait in one queue. Text of one kind that comes in a row is a *run*, and belongs to a *field*:
the answer, a block of reasoning, a refusal or one call's arguments. Detectors read a field as one
text, and offsets count within it. The run at the front of the queue leaves as far as every detector
has settled it, and nothing behind that run leaves before it.

What leaves, and where a block cuts, depends only on the text. It does not depend on how the text
arrived or on which detector answered first, so a streamed reply equals an unstreamed one.
"""

import heapq
from collections import deque
from dataclasses import dataclass, field
from typing import TypeAlias

from msgspec.structs import replace

from lastword.core.events import (
    CallArguments,
    CallStart,
    Cause,
    Content,
    Detections,
    End,
    Ending,
    Event,
    Extra,
    Logprobs,
    Reasoning,
    ReasoningSignature,
    Refusal,
    Text,
    Token,
)
from lastword.core.request import Request
from lastword.guard.checked_text import CheckedText, Flag
from lastword.guard.checks import Checks
from lastword.guard.detector import moved
from lastword.guard.redaction import Redactor

Written: TypeAlias = Text | Reasoning | Refusal | CallArguments
_FIELD_NAMES = {Text: None, Reasoning: "reasoning", Refusal: "refusal", CallArguments: "arguments"}


class _Field:
    def __init__(self, first: Written, checks: Checks, offset: int, *, is_json: bool) -> None:
        """`offset` is the length of the earlier fields that a client shows as one text with it."""
        self.first = first
        self.offset = offset
        self.checked = CheckedText(checks.holding, is_json=is_json)
        self.afterwards = CheckedText(checks.trailing, is_json=is_json) if checks.trailing else None
        """Under the checks that text does not wait for. It reads only what has left."""
        self.redactor = Redactor(is_json=is_json) if checks.redacts else None
        self.released = 0


@dataclass
class _Run:
    owner: _Field
    end: int = 0
    """Its end within its field."""
    pieces: deque[str] = field(default_factory=deque)
    """What has not left yet."""

    def take(self, count: int) -> str:
        taken = []
        while count > 0:
            piece = self.pieces.popleft()
            if len(piece) > count:
                self.pieces.appendleft(piece[count:])
            taken.append(piece[:count])
            count -= len(piece)
        return "".join(taken)


class GuardedChoice:
    def __init__(self, choice: int, request: Request, checks: Checks, out: list[Event]) -> None:
        self.choice = choice
        self.blocked = False
        self.ended = False
        constraint = request.generation.constraint
        is_whole_answer = not (request.input.continued_text or request.generation.echo)
        self._answer_is_json = bool(constraint and constraint.kind == "json" and is_whole_answer)
        self._has_stops = bool(request.text_stops)
        self._checks = checks
        self._out = out
        self._fields: list[_Field] = []
        self._open: dict[type[Written], _Field] = {}
        self._queue: deque[_Run | Content | Token] = deque()
        self._end: End | None = None

    def add(self, event: Content | Token | End) -> None:
        if self._end:
            return
        match event:
            case Text() | Reasoning() | Refusal() | CallArguments():
                self._write(event)
            case End():
                self._end = event
                for kind in list(self._open):
                    self._close(kind, cut=self._may_be_cut(event))
            case Extra(is_opaque=False) | Token() | Logprobs() if self._checks.hides:
                pass  # No detector has read these, and they can spell the hidden text.
            case Logprobs():
                self._out.append(event)  # In the queue, they would split their text token by token.
            case Detections():  # An upstream's own.
                published = tuple(map(self._checks.published, event.results))
                self._out.append(replace(event, results=published))
            case CallStart() | ReasoningSignature():
                self._close(Reasoning)
                self._close(CallArguments)
                self._queue.append(event)
            case _:
                self._queue.append(event)

    def advance(self) -> None:
        """Append to `out` whatever can leave now."""
        queue = self._queue
        while queue and not self.blocked:
            front = queue[0]
            if isinstance(front, _Run):
                may_grow = len(queue) == 1 and not front.owner.checked.closed
                self._release(front, may_grow=may_grow)
                if front.pieces or may_grow:
                    break
            elif not (isinstance(front, ReasoningSignature) and self._has_redacted):
                self._out.append(front)  # A signature may hold the reasoning that was redacted.
            queue.popleft()
        if self.blocked:
            self._end = End(self.choice, Ending(Cause.GUARDRAIL))
        if self._end and not self.ended and (self.blocked or not queue):
            self._finish(self._end)

    @property
    def _has_redacted(self) -> bool:
        return any(each.redactor and each.redactor.has_stretches for each in self._fields)

    def _may_be_cut(self, end: End) -> bool:
        """With stops, any ending may be a cut: an upstream need not say that one matched."""
        return self._has_stops or end.ending.cause is not Cause.END_OF_TURN

    def _write(self, event: Written) -> None:
        kind, run = type(event), self._queue[-1] if self._queue else None
        if not (isinstance(run, _Run) and run.owner is self._open.get(kind)):
            # The answer stays open across calls, since its pieces are shown as one text.
            for other in (Reasoning, CallArguments):
                if other is not kind:
                    self._close(other)
            run = _Run(self._open.get(kind) or self._open_field(event))
            self._queue.append(run)
        if event.text:
            run.pieces.append(event.text)
            run.owner.checked.push(event.text)
        run.end = run.owner.checked.length

    def _open_field(self, first: Written) -> _Field:
        offset = 0
        if isinstance(first, Reasoning):
            offset = sum(f.checked.length for f in self._fields if isinstance(f.first, Reasoning))
        is_json = isinstance(first, CallArguments) or (
            isinstance(first, Text) and self._answer_is_json
        )
        self._open[type(first)] = opened = _Field(first, self._checks, offset, is_json=is_json)
        self._fields.append(opened)
        return opened

    def _close(self, kind: type[Written], *, cut: bool = False) -> None:
        if closing := self._open.pop(kind, None):
            closing.checked.close(cut=cut)

    def _release(self, run: _Run, *, may_grow: bool) -> None:
        """Send the run's settled text, a chunk at a time, so that each comes with its own results."""
        owner, checked = run.owner, run.owner.checked
        settled = checked.settle()
        while run.pieces and not self.blocked:
            while checked.edges and checked.edges[0] <= owner.released:
                heapq.heappop(checked.edges)
            limit = min(settled, run.end, checked.edges[0] if checked.edges else settled)
            flags: list[Flag] = []
            if checked.has_flags:
                flags, limit = self._due_flags(checked, limit, settled, run.end)
            if limit <= owner.released and not flags:
                return
            text = run.take(limit - owner.released)
            self._send(owner, text, flags, is_last=self.blocked or not (run.pieces or may_grow))
        if owner.redactor and not (may_grow or run.pieces):
            self._send(owner, "", [], is_last=True)

    def _due_flags(
        self, checked: CheckedText, limit: int, settled: int, run_end: int
    ) -> tuple[list[Flag], int]:
        """The flags to act on now, and how far the text can go with them.

        Text never stops inside a flag, so the limit moves on to the end of each that it has reached.
        """
        flags = checked.take(limit)
        reach = 0
        cluster = 0
        """Where in `flags` the latest group of overlapping ones begins."""
        for index, flag in enumerate(flags):  # The list grows as the limit moves on.
            if flag.action == "block":
                self.blocked = True
                return [each for each in flags if each.start <= flag.start], flag.start
            if flag.start >= reach:
                cluster = index
            reach = max(reach, flag.end)
            if reach > limit:
                limit = min(reach, settled, run_end)
                flags += checked.take(limit)
        if reach <= settled:
            return flags, limit
        checked.put_back(flags[cluster:])  # They reach into text that others have yet to check.
        return flags[:cluster], flags[cluster].start

    def _send(self, owner: _Field, text: str, flags: list[Flag], *, is_last: bool) -> None:
        start, shown = owner.released, text
        owner.released += len(text)
        if owner.afterwards and text:
            owner.afterwards.push(text)
        if redactor := owner.redactor:
            for flag in flags:
                if flag.action == "redact":
                    redactor.add(flag.start, flag.end)
            start, shown = redactor.position, redactor.push(text, final=is_last)
        if flags or (shown and owner.checked.is_chunked):
            self._report(owner, flags, owner.offset + start)
        if shown:
            self._out.append(replace(owner.first, text=shown))

    def _report(self, owner: _Field, flags: list[Flag], text_start: int | None) -> None:
        name = _FIELD_NAMES[type(owner.first)]
        call_index = owner.first.index if isinstance(owner.first, CallArguments) else None
        published = (self._checks.published(moved(flag.detection, owner.offset)) for flag in flags)
        results = tuple(replace(each, field=name, call_index=call_index) for each in published)
        self._out.append(Detections(self.choice, results, text_start=text_start))

    def _finish(self, end: End) -> None:
        """The ending waits for the checks that read the text only after it has left."""
        trailing = [(each, each.afterwards) for each in self._fields if each.afterwards]
        for _, checked in trailing:
            checked.close(cut=self._may_be_cut(end))
        if any(checked.settle() < checked.length for _, checked in trailing):
            return
        for owner, checked in trailing:
            self._report(owner, checked.take_all(), None)
        self.ended = True
        self._out.append(end)
