"""`lastword batch`."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from lastword.cli.options import (
    Adapter,
    ChatTemplate,
    Device,
    PrecisionFlag,
    RunnerFlag,
    Threads,
    Trust,
    given,
    printable,
    reported,
)
from lastword.core.errors import LastwordError
from lastword.settings import DEFAULT_MODEL


def batch(
    source: Annotated[Path, Argument(metavar="IN.jsonl", help="A request on each line.")],
    target: Annotated[
        Path, Argument(metavar="OUT.jsonl", help="A result for each. If it exists, go on with it.")
    ],
    model: Annotated[
        str | None,
        Option(help="A model to run here; with --url, its name there.", show_default=DEFAULT_MODEL),
    ] = None,
    url: Annotated[str | None, Option(help="A server's base URL, with or without /v1.")] = None,
    api_key: Annotated[
        str | None, Option(envvar="LASTWORD_BATCH_KEY", help="That server's key.")
    ] = None,
    concurrency: Annotated[
        int | None,
        Option(min=1, max=512, help="Lines at once.", show_default="64 here, 16 with --url"),
    ] = None,
    adapter: Adapter = None,
    runner: RunnerFlag = None,
    device: Device = None,
    trust_remote_code: Trust = False,
    precision: PrecisionFlag = None,
    threads: Threads = None,
    chat_template: ChatTemplate = None,
) -> None:
    """Answer a file of requests in OpenAI's batch format. After a kill, run it again."""
    from lastword.batch.job import Local, Remote, run

    settings = given(
        adapter=adapter,
        runner=runner,
        device=device,
        trust_remote_code=trust_remote_code or None,
        precision=precision,
        threads=threads,
        chat_template=chat_template,
    )
    with reported():
        if url and adapter:
            raise LastwordError("--adapter is for a model that runs here, not for --url")
        chosen = (
            Remote(url, api_key, model)
            if url
            else Local(model or adapter or DEFAULT_MODEL, settings)
        )
        at_once = concurrency or (16 if url else 64)
        succeeded = run(source, target, chosen, at_once, _tell)
    raise typer.Exit(0 if succeeded else 1)


def _tell(summary: str) -> None:
    """It may quote a server."""
    typer.echo(printable(summary), err=True)
