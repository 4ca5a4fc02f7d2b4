"""The `lastword` command."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from enum import StrEnum
from typing import Annotated, Any

import msgspec
import typer
from typer import Argument, Option

from lastword import logs
from lastword.core.errors import LastwordError
from lastword.core.limits import Limits
from lastword.settings import DEFAULT_MODEL, EngineSettings

app = typer.Typer(
    help="An LLM server whose replies end exactly right.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)


class Switch(StrEnum):
    ON = "on"
    OFF = "off"


def _option(name: str, text: str, **more: Any) -> Any:
    return Option(
        f"--{name}", envvar=f"LASTWORD_{name.upper().replace('-', '_')}", help=text, **more
    )


Model = Annotated[
    str | None,
    Argument(
        envvar="LASTWORD_MODEL", help="A Hugging Face id or a folder.", show_default=DEFAULT_MODEL
    ),
]
Threads = Annotated[int | None, _option("threads", "Compute threads.", min=1, show_default="cores")]
ChatTemplate = Annotated[
    str | None, _option("chat-template", "A Jinja file to use for the model's own.")
]


@contextmanager
def _reported() -> Iterator[None]:
    try:
        yield
    except (LastwordError, msgspec.ValidationError) as error:
        typer.echo(f"lastword: {error}", err=True)
        raise typer.Exit(1) from None


def _given(**settings: Any) -> dict[str, Any]:
    return {name: value for name, value in settings.items() if value is not None}


@app.command()
def serve(
    model: Model = None,
    host: Annotated[str, _option("host", "The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, _option("port", "0 picks a free one.", min=0, max=65535)] = 8000,
    format_: Annotated[
        str | None, _option("format", "The model's output format.", show_default="detected")
    ] = None,
    chat_template: ChatTemplate = None,
    threads: Threads = None,
    max_batch: Annotated[
        int | None, _option("max-batch", "Sequences at once.", show_default="64")
    ] = None,
    kv_cache_mib: Annotated[
        int | None,
        _option("kv-cache-mib", "The KV budget.", show_default="a quarter of the memory"),
    ] = None,
    speculation: Annotated[
        Switch | None, _option("speculation", "Draft from the prompt.", show_default="on")
    ] = None,
    instruction_set: Annotated[
        str | None,
        _option("instruction-set", "Force one, such as avx2.", show_default="the fastest"),
    ] = None,
) -> None:
    """Serve a model over HTTP."""
    import uvloop

    from lastword.server.app import make_app
    from lastword.server.models import Models
    from lastword.server.running import serve

    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)-7s %(message)s"))
    logs.LOGGER.addHandler(handler)
    logs.LOGGER.setLevel(logging.INFO)
    with _reported():
        given = _given(
            format=format_,
            chat_template=chat_template,
            threads=threads,
            max_batch=max_batch,
            kv_cache_mib=kv_cache_mib,
            speculation=speculation and speculation is Switch.ON,
            instruction_set=instruction_set,
        )
        settings, limits, source = (
            msgspec.convert(given, EngineSettings),
            Limits(),
            model or DEFAULT_MODEL,
        )

        def load() -> Any:
            from lastword.engine.loading import load

            return {source: load(source, settings, limits)}

        models = Models()
        uvloop.run(serve(make_app(models, limits), models, load, host, port))


@app.command()
def chat(model: Model = None, threads: Threads = None, chat_template: ChatTemplate = None) -> None:
    """Talk to a model in the terminal."""
    from lastword.generator import Generator
    from lastword.terminal import converse

    name = model or DEFAULT_MODEL
    with (
        _reported(),
        Generator(name, **_given(threads=threads, chat_template=chat_template)) as generator,
    ):
        converse(generator, name)
