"""The `lastword` command."""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path
from typing import Annotated, Any, Literal

import typer
from typer import Argument, Option

from lastword.core.errors import LastwordError
from lastword.core.events import Json
from lastword.settings import CHECK_BUDGET, DEFAULT_MODEL, LogFormat, Precision, RunnerName

app = typer.Typer(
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
    pass


def _option(name: str, text: str, default: str | bool = False) -> Any:
    variable = f"LASTWORD_{name.upper().replace('-', '_')}"
    return Option(f"--{name}", envvar=variable, help=text, show_default=default)


Model = Annotated[
    str | None,
    Argument(
        envvar="LASTWORD_MODEL",
        help="A Hugging Face id, a folder, or a .gguf file.",
        show_default=DEFAULT_MODEL,
    ),
]
Threads = Annotated[int | None, _option("threads", "Compute threads.", "physical cores")]
PrecisionFlag = Annotated[Precision | None, _option("precision", "For the CPU runner.", "int8")]
RunnerFlag = Annotated[RunnerName | None, _option("runner", "What runs a local model.", "auto")]
Device = Annotated[str | None, _option("device", "For torch: cpu, mps or cuda:N.", "the best")]
Trust = Annotated[bool, _option("trust-remote-code", "Run the model's own Python files.")]
ChatTemplate = Annotated[
    str | None, _option("chat-template", "A Jinja file to use for the model's own.")
]


@contextmanager
def _reported() -> Iterator[None]:
    try:
        yield
    except LastwordError as error:
        typer.echo(f"lastword: {error}", err=True)
        raise typer.Exit(1) from None


def _given(**settings: Any) -> Json:
    return {name: value for name, value in settings.items() if value is not None}


@app.command()
def serve(
    model: Model = None,
    upstream: Annotated[
        list[str] | None,
        _option("upstream", "A base URL that ends in /v1. Repeat it for replicas."),
    ] = None,
    upstream_key_env: Annotated[
        str | None, _option("upstream-key-env", "The variable that holds the upstream's key.")
    ] = None,
    config: Annotated[Path | None, _option("config", "A TOML file. Flags add to it.")] = None,
    orchestrator_config: Annotated[
        Path | None, _option("orchestrator-config", "An FMS Guardrails Orchestrator's config.yaml.")
    ] = None,
    host: Annotated[str | None, _option("host", "The address to listen on.", "127.0.0.1")] = None,
    port: Annotated[int | None, _option("port", "0 picks a free one.", "8000")] = None,
    api_key: Annotated[
        list[str] | None, _option("api-key", "A key that callers must give. Repeat it for several.")
    ] = None,
    no_auth: Annotated[bool, _option("no-auth", "Serve beyond loopback without a key.")] = False,
    allow_origin: Annotated[
        list[str] | None,
        _option("allow-origin", "A web origin that may call. Repeat it for several."),
    ] = None,
    tls_cert: Annotated[str | None, _option("tls-cert", "Serve HTTPS with this PEM file.")] = None,
    tls_key: Annotated[str | None, _option("tls-key", "The certificate's key.")] = None,
    workers: Annotated[
        int | None, _option("workers", "Gateway processes on the port.", "1")
    ] = None,
    redis: Annotated[str | None, _option("redis", "A Redis URL for the stores.")] = None,
    log_format: Annotated[
        LogFormat | None, _option("log-format", "How logs are written.", "text")
    ] = None,
    cache: Annotated[bool, _option("cache", "Answer a repeated request from a cache.")] = False,
    format_: Annotated[
        str | None, _option("format", "The model's output format.", "detected")
    ] = None,
    chat_template: ChatTemplate = None,
    runner: RunnerFlag = None,
    device: Device = None,
    trust_remote_code: Trust = False,
    threads: Threads = None,
    max_batch: Annotated[int | None, _option("max-batch", "Sequences at once.", "64")] = None,
    kv_cache_mib: Annotated[
        int | None, _option("kv-cache-mib", "The KV budget.", "a share of the memory")
    ] = None,
    precision: PrecisionFlag = None,
    speculation: Annotated[
        Literal["on", "off"] | None, _option("speculation", "Draft from the prompt.", "on")
    ] = None,
    instruction_set: Annotated[
        str | None, _option("instruction-set", "Force one, such as avx2.", "the fastest")
    ] = None,
) -> None:
    """Serve models over HTTP: run here, or in front of other servers."""
    from lastword.protocols.codec import overlay
    from lastword.server.config import ANY_NAME, combined, read_file
    from lastword.server.process import run

    engine = _given(
        runner=runner,
        device=device,
        trust_remote_code=trust_remote_code or None,
        chat_template=chat_template,
        threads=threads,
        max_batch=max_batch,
        precision=precision,
        kv_cache_mib=kv_cache_mib,
        speculation=speculation and speculation == "on",
        instruction_set=instruction_set,
    )
    flags = _given(
        host=host,
        port=port,
        allowed_origins=allow_origin or None,
        tls=_given(cert_path=tls_cert, key_path=tls_key) or None,
        workers=workers,
        redis=redis,
        log_format=log_format,
        cache={} if cache else None,
    )
    passing = _given(upstream=upstream, format=format_, api_key_env=upstream_key_env)
    with _reported():
        table = read_file(config) if config else {}
        if orchestrator_config:
            from lastword.orchestrator.config import read_orchestrator_file

            table = overlay(read_orchestrator_file(orchestrator_config), table)
        named = {ANY_NAME: passing} if upstream else {}
        if model or not (upstream or config or orchestrator_config):
            named = {model or DEFAULT_MODEL: _given(format=format_)} | named
        whole = combined(table, flags, named, engine)
        if engine and not any("source" in each for each in whole.models.values()):
            typer.echo(
                f"lastword: no model runs here, so these do nothing: {', '.join(engine)}", err=True
            )
        run(whole, api_key or [], no_auth=no_auth)


@app.command()
def chat(
    model: Model = None,
    runner: RunnerFlag = None,
    device: Device = None,
    trust_remote_code: Trust = False,
    precision: PrecisionFlag = None,
    threads: Threads = None,
    chat_template: ChatTemplate = None,
) -> None:
    """Talk to a model in the terminal."""
    from lastword.cli.terminal import converse
    from lastword.library.generator import Generator

    name = model or DEFAULT_MODEL
    settings = _given(
        runner=runner,
        device=device,
        trust_remote_code=trust_remote_code,
        precision=precision,
        threads=threads,
        chat_template=chat_template,
    )
    with _reported(), Generator(name, **settings) as generator:
        converse(generator, name)


@app.command()
def check(
    url: Annotated[str, Argument(help="A base URL, with or without /v1.")],
    model: Annotated[
        str | None, Option(help="The model to ask.", show_default="the first one listed")
    ] = None,
    api_key: Annotated[
        str | None, Option(envvar="LASTWORD_CHECK_KEY", help="The endpoint's key.")
    ] = None,
    api: Annotated[
        list[str] | None,
        Option(help="chat, completions, messages or responses. Repeat it.", show_default="all"),
    ] = None,
    budget: Annotated[int, Option(min=1, help="The most output tokens to spend.")] = CHECK_BUDGET,
    contract_only: Annotated[
        bool, Option("--contract-only", help="Leave out lastword's stricter rules.")
    ] = False,
    as_json: Annotated[bool, Option("--json", help="Print the results as JSON.")] = False,
) -> None:
    """Find out how an OpenAI- or Anthropic-style server gets endings wrong."""
    from lastword.check.checker import Settings
    from lastword.check.report import check_and_report

    with _reported():
        settings = Settings(url, model, api_key, tuple(api or ()), budget, contract_only)
        passed = check_and_report(settings, as_json=as_json)
    raise typer.Exit(0 if passed else 1)
