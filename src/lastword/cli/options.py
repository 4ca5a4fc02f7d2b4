"""What the commands share: options, and how an error is shown."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated, Any

import typer
from typer import Argument, Option

from lastword.core.errors import LastwordError
from lastword.core.events import Json
from lastword.settings import DEFAULT_MODEL, Precision, RunnerName

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def option(name: str, text: str, default: str | bool = False) -> Any:
    variable = f"LASTWORD_{name.upper().replace('-', '_')}"
    return Option(f"--{name}", envvar=variable, help=text, show_default=default)


def sampling(name: str) -> Any:
    return option(name, "For requests that set none.", "the model's own")


Model = Annotated[
    str | None,
    Argument(
        envvar="LASTWORD_MODEL",
        help="A Hugging Face id, a folder, or a .gguf file.",
        show_default=DEFAULT_MODEL,
    ),
]
DraftFlag = Annotated[str | None, option("draft", "A smaller model that drafts for MODEL.")]
Threads = Annotated[int | None, option("threads", "Compute threads.", "physical cores")]
PrecisionFlag = Annotated[Precision | None, option("precision", "For the CPU runner.", "int8")]
RunnerFlag = Annotated[RunnerName | None, option("runner", "What runs a local model.", "auto")]
Device = Annotated[str | None, option("device", "For torch: cpu, mps or cuda:N.", "the best")]
Trust = Annotated[bool, option("trust-remote-code", "Run the model's own Python files.")]
Adapter = Annotated[
    str | None, option("adapter", "A PEFT LoRA's folder or id. Alone, it finds its base model.")
]
ChatTemplate = Annotated[
    str | None, option("chat-template", "A Jinja file to use for the model's own.")
]


def printable(text: str) -> str:
    """Without control characters, by which a model or a server could command the terminal."""
    return _CONTROL.sub("", text)


@contextmanager
def reported() -> Iterator[None]:
    try:
        yield
    except LastwordError as error:
        typer.echo(printable(f"lastword: {error}"), err=True)
        raise typer.Exit(1) from None


def given(**settings: Any) -> Json:
    return {name: value for name, value in settings.items() if value is not None}
