"""A conversation in the terminal."""

import contextlib
import re
import time

from rich.console import Console

from lastword.core.errors import RequestError
from lastword.core.events import End, Json, Reasoning, Text, Usage
from lastword.library.generator import Generator

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def converse(generator: Generator, name: str) -> None:
    with contextlib.suppress(ImportError):
        import readline  # noqa: F401  # Gives `input` line editing and history.

    console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
    console.print(
        f"{name}. Ctrl-C stops a reply, /clear forgets, /exit or Ctrl-D quits.", style="dim"
    )
    history: list[Json] = []
    while True:
        try:
            line = input("> ").strip()
        except (EOFError, KeyboardInterrupt):
            console.print()
            return
        if line == "/exit":
            return
        if line == "/clear":
            history.clear()
        elif line:
            question = {"role": "user", "content": line}
            try:
                answer = _answer(generator, [*history, question], console)
                history += [question, {"role": "assistant", "content": answer}]
            except RequestError as error:
                if error.code != "context_length_exceeded":
                    raise
                console.print(f"{error.message}. Use /clear to start again.", style="red")


def _answer(generator: Generator, messages: list[Json], console: Console) -> str:
    pieces: list[str] = []
    began, note, thinking = time.perf_counter(), "cancelled", False
    with contextlib.suppress(KeyboardInterrupt):
        for event in generator.stream(messages):
            match event:
                case Reasoning():
                    thinking = True
                    console.print(_CONTROL.sub("", event.text), style="dim italic", end="")
                case Text():
                    separator = "\n\n" if thinking else ""
                    console.print(separator + _CONTROL.sub("", event.text), end="")
                    pieces.append(event.text)
                    thinking = False
                case End():
                    note = event.ending.cause.value
                case Usage(completion_tokens=count):
                    note += (
                        f", {count} tokens, {count / (time.perf_counter() - began):.0f} a second"
                    )
    console.print(f"\n[{note}]", style="dim")
    return "".join(pieces)
