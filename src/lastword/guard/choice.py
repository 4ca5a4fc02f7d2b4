"""One choice's events, let out in order and only as far as they have been checked."""

import heapq
import json
from collections import deque
from typing import Any

from msgspec.structs import replace

from lastword.core.events import (
    CallArguments,
    CallStart,
    Cause,
    Content,
    Detection,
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
from lastword.guard.arguments import Atom, Shape, Unescaper
from lastword.guard.checked_text import CheckedText, Flag, Redactor
from lastword.guard.checks import Checks

Written = Text | Reasoning | Refusal | CallArguments
_FIELDS = {Text: None, Reasoning: "reasoning", Refusal: "refusal", CallArguments: "arguments"}


class _Field:
    """The answer, a run of reasoning, or one call's arguments. Offsets count within it."""

    def __init__(self, first: Written, checks: Checks, base: int) -> None:
        self.first = first
        self.base = base
        self.watch = CheckedText([check for check in checks.all if check.holds])
        self.afterwards = CheckedText([check for check in checks.all if not check.holds])
        self.redactor = Redactor()
        self.unescaper = Unescaper() if isinstance(first, CallArguments) else None
        self.atoms: deque[tuple[int, Atom]] = deque()
        """Each with its place among all the choice's events."""
        self.run_ends: dict[int, int] = {}
        """By place, where the text before the next event of another kind ends."""
        self.released = 0


class GuardedChoice:
    def __init__(self, choice: int, checks: Checks, out: list[Event], *, stops: bool) -> None:
        """With `stops`, any ending may be a cut: an upstream need not say that a stop matched."""
        self._stops = stops
        self.choice = choice
        self.blocked = self.ended = False
        self._checks = checks
        self._out = out
        self._fields: list[_Field] = []
        self._open: dict[type, _Field] = {}
        self._queue: deque[_Field | Content | Token] = deque()
        self._front = 0
        """The place of the queue's first item."""
        self._end: End | None = None
        self._reports_anything_late = any(not check.holds for check in checks.all)

    def add(self, event: Content | Token | End) -> None:
        if self._end:
            return
        if isinstance(event, End):
            self._end = event
            for kind in list(self._open):
                self._close(kind, cut=self._was_cut(event))
        elif isinstance(event, Text | Reasoning | Refusal | CallArguments):
            self._write(event)
        elif isinstance(event, Logprobs) and not self._checks.hides:
            self._out.append(
                event
            )  # Ahead of their text, which would otherwise leave token by token.
        elif not (
            self._checks.hides and isinstance(event, Extra | Token | Logprobs)
        ):  # Those are unchecked.
            if isinstance(event, CallStart | ReasoningSignature):
                self._close(Reasoning)
                self._close(CallArguments)
            self._queue.append(event)

    def _was_cut(self, end: End) -> bool:
        return self._stops or end.ending.cause is not Cause.END_OF_TURN

    def _write(self, event: Written) -> None:
        kind = type(event)
        if not self._queue or self._queue[-1] is not self._open.get(kind):
            # The answer stays open across calls, since its pieces are shown as one text.
            for other in {Reasoning, CallArguments}.intersection(self._open) - {kind}:
                self._close(other)
            if kind not in self._open:
                earlier = (f.watch.length for f in self._fields if type(f.first) is Reasoning)
                self._open[kind] = _Field(event, self._checks, sum(earlier) * (kind is Reasoning))
                self._fields.append(self._open[kind])
            self._queue.append(self._open[kind])
        field = self._open[kind]
        if field.unescaper:
            self._push(field, list(field.unescaper.push(event.text)))
        else:
            self._push(field, [Atom(Shape.PLAIN, event.text, event.text)])

    def _push(self, field: _Field, atoms: list[Atom]) -> None:
        if not atoms:
            return
        if not self._queue or self._queue[-1] is not field:
            self._queue.append(field)
        place = self._front + len(self._queue) - 1
        for atom in atoms:
            field.atoms.append((place, atom))
            if atom.text:
                field.watch.push(atom.text)
        field.run_ends[place] = field.watch.length

    def _close(self, kind: type, *, cut: bool = False) -> None:
        if field := self._open.pop(kind, None):
            if field.unescaper:
                self._push(field, list(field.unescaper.push("", final=True)))
            field.watch.close(cut=cut)

    def advance(self) -> None:
        """Append to `out` whatever can leave now."""
        queue = self._queue
        while queue and not self.blocked:
            item = queue[0]
            if isinstance(item, _Field):
                self._release(item)
                if self.blocked or (item.atoms and item.atoms[0][0] == self._front):
                    break
                if len(queue) == 1 and not item.watch.closed:
                    return
            elif not (
                isinstance(item, ReasoningSignature) and any(f.redactor.used for f in self._fields)
            ):
                self._out.append(item)  # A signature may hold the reasoning that was redacted.
            queue.popleft()
            self._front += 1
        if self._end and not self.ended and (self.blocked or not queue):
            self._finish(self._end)

    def _release(self, field: _Field) -> None:
        """Out in steps, each ending at a chunk's edge and none inside a flag."""
        watch = field.watch
        settled = watch.settle()
        while not self.blocked and field.atoms and field.atoms[0][0] == self._front:
            while watch.edges and watch.edges[0] <= field.released:
                heapq.heappop(watch.edges)
            limit = min(settled, watch.edges[0]) if watch.edges else settled
            run_end = field.run_ends.get(self._front, settled)
            limit = min(limit, run_end)
            flags = watch.take(limit) if watch.flags else []
            if flags:
                flags, limit = self._weigh(watch, flags, limit, settled, run_end)
            before = field.released
            field.redactor.add([flag for flag in flags if flag.action == "redact"])
            text, moved = self._consume(field, limit)
            if flags or (text and watch.chunked):
                self._report(field, flags, before)
            if text:
                self._out.append(replace(field.first, text=text))
            if not moved and (limit == settled or not (watch.edges and watch.edges[0] <= limit)):
                break
            if not moved:  # The edge lies inside an atom.
                heapq.heappop(watch.edges)
        if self.blocked:
            self._end = End(self.choice, Ending(Cause.GUARDRAIL))

    def _weigh(
        self, watch: CheckedText, flags: list[Flag], limit: int, settled: int, run_end: int
    ) -> tuple[list[Flag], int]:
        """The flags to act on now, and how far the text can go with them."""
        reach = whole = index = 0
        while index < len(flags):
            flag = flags[index]
            if flag.action == "block":
                self.blocked = True
                return [each for each in flags if each.start <= flag.start], flag.start
            if flag.start >= reach:
                whole = index
            reach, index = max(reach, flag.end), index + 1
            if reach > limit:
                limit = min(reach, settled, run_end)
                flags += watch.take(limit)
        if reach <= settled:
            return flags, limit
        for flag in flags[whole:]:  # They reach into text that others have yet to check.
            heapq.heappush(watch.flags, flag)
        return flags[:whole], flags[whole].start

    def _consume(self, field: _Field, limit: int) -> tuple[str, bool]:
        """The next atoms, up to a position, as they are to be shown; and whether there were any."""
        atoms, shown = field.atoms, []
        while atoms and atoms[0][0] == self._front:
            place, (shape, text, written) = atoms[0]
            room = limit - field.released
            if len(text) <= room:
                atoms.popleft()
            elif shape is Shape.PLAIN and room > 0:
                atoms[0] = place, Atom(shape, text[room:], text[room:])
                text = written = text[:room]
            else:
                break
            if (
                shape is not Shape.STRUCTURE
                and (safe := field.redactor.apply(field.released, text)) != text
            ):
                written = json.dumps(safe) if shape is Shape.SCALAR else safe
            shown.append(written)
            field.released += len(text)
            if self._reports_anything_late and text:
                field.afterwards.push(text)
        return "".join(shown), bool(shown)

    def _report(self, field: _Field, flags: list[Flag], base: int | None) -> None:
        place: dict[str, Any] = {"field": _FIELDS[type(field.first)]}
        place["call_index"] = getattr(field.first, "index", None)

        published = (self._checks.published(_moved(flag.detection, field.base)) for flag in flags)
        results = tuple(replace(detection, **place) for detection in published)
        self._out.append(
            Detections(self.choice, results, text_start=None if base is None else base + field.base)
        )

    def _finish(self, end: End) -> None:
        for field in self._fields:
            field.afterwards.close(cut=self._was_cut(end))
        if any(field.afterwards.settle() < field.afterwards.length for field in self._fields):
            return
        for field in self._fields if self._reports_anything_late else ():
            self._report(field, field.afterwards.take_all(), None)
        self.ended = True
        self._out.append(end)


def _moved(detection: Detection, by: int) -> Detection:
    if detection.start is None or detection.end is None:
        return detection
    return replace(detection, start=detection.start + by, end=detection.end + by)
