"""A reply in the terminal, as it streams."""

import sys
import time
from collections.abc import Iterator
from contextlib import suppress
from typing import TextIO

import typer

from lastword.cli.options import printable
from lastword.core.events import (
    Cause,
    Detection,
    Detections,
    End,
    Ending,
    Event,
    Reasoning,
    Refusal,
    Text,
    Usage,
)
from lastword.core.sentences import in_sentences

_ACTIONS = {"redact": "redacted", "block": "blocked"}
_SHORTEST_TIMED_SECONDS = 0.05
"""Over a shorter time, the tokens came in one burst, and a rate would mean nothing."""


def print_reply(events: Iterator[Event], asides: TextIO) -> tuple[str, Cause]:
    """The answer goes to standard output; the reasoning and how it ended go to `asides`."""
    printer = _Printer(asides)
    try:
        with suppress(KeyboardInterrupt):
            for event in events:
                printer.add(event)
    finally:
        printer.end_line()
    printer.summarize()
    return "".join(printer.answer), printer.ending.cause


class _Printer:
    def __init__(self, asides: TextIO) -> None:
        self.answer: list[str] = []
        self.ending = Ending(Cause.CANCELLED)
        self._asides = asides
        self._usage: Usage | None = None
        self._detections: list[Detection] = []
        self._is_reasoning = False
        self._open_line: TextIO | None = None
        self._first = self._last = 0.0

    def add(self, event: Event) -> None:
        match event:
            case Reasoning():
                self._write(event.text, is_reasoning=True)
            case Text() | Refusal():
                # Kept before it is written, so that Ctrl-C loses nothing that was shown.
                self.answer.append(event.text)
                self._write(event.text, is_reasoning=False)
            case Detections():
                self._detections += event.results
            case End():
                self.ending = event.ending
            case Usage():
                self._usage = event

    def end_line(self) -> None:
        if self._open_line:
            typer.echo(file=self._open_line)
        self._open_line = None

    def summarize(self) -> None:
        facts = [self.ending.cause.value]
        if self._usage:
            count, seconds = self._usage.completion_tokens, self._last - self._first
            facts.append(f"{count} token{'' if count == 1 else 's'}")
            if seconds >= _SHORTEST_TIMED_SECONDS:
                facts.append(f"{(count - 1) / seconds:.0f} a second")
        labels = dict.fromkeys(
            f"{found.detector_id}: {found.detection} {_ACTIONS.get(found.action or '', 'found')}."
            for found in self._detections
        )
        line = " ".join([f"[{', '.join(facts)}]", in_sentences(self.ending), *labels])
        typer.secho(printable(line), file=self._asides, dim=True)

    def _write(self, text: str, *, is_reasoning: bool) -> None:
        self._last = time.perf_counter()
        self._first = self._first or self._last
        if is_reasoning != self._is_reasoning:
            self.end_line()
        self._is_reasoning = is_reasoning
        file = self._asides if is_reasoning else sys.stdout
        if is_reasoning:
            typer.secho(printable(text), file=file, nl=False, dim=True, italic=True)
        else:  # A file or a pipe gets the exact text.
            typer.echo(printable(text) if file.isatty() else text.encode(), nl=False)
        self._open_line = None if text.endswith("\n") else file
