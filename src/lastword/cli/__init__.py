"""The `lastword` command. Each command imports its own work only when it runs, to start quickly."""

import io
import sys
from importlib.metadata import version
from typing import Annotated

import typer
from typer import Option

from lastword.cli import models
from lastword.cli.batch import batch
from lastword.cli.chat import chat
from lastword.cli.check import check
from lastword.cli.hints import Command, Group
from lastword.cli.serve import serve

app = typer.Typer(
    cls=Group,
    help="An LLM server whose replies end exactly right.",
    no_args_is_help=True,
    add_completion=False,
    context_settings={"help_option_names": ["-h", "--help"]},
    pretty_exceptions_enable=False,
)


def _show_version(asked: bool) -> None:
    if asked:
        typer.echo(f"lastword {version('lastword')}")
        raise typer.Exit


@app.callback()
def _main(
    _: Annotated[
        bool, Option("--version", callback=_show_version, help="Show the version.")
    ] = False,
) -> None:
    if (
        sys.platform == "win32"
    ):  # Pipes and files would take a code page that lacks most characters.
        for stream in (sys.stdin, sys.stdout, sys.stderr):
            if isinstance(stream, io.TextIOWrapper):
                stream.reconfigure(encoding="utf-8", errors=stream.errors)


for command in (serve, chat, batch, check):
    app.command(cls=Command)(command)
app.add_typer(models.app, name="models")
