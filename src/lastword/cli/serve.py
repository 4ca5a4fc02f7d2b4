"""`lastword serve`."""

import os
from pathlib import Path
from typing import Annotated, Literal

import typer

from lastword.cli.options import (
    Adapter,
    ChatTemplate,
    Device,
    DraftFlag,
    Model,
    PrecisionFlag,
    RunnerFlag,
    Threads,
    Trust,
    given,
    option,
    reported,
    sampling,
)
from lastword.settings import DEFAULT_MODEL, LogFormat


def serve(
    model: Model = None,
    adapter: Adapter = None,
    served_model_name: Annotated[
        str | None, option("served-model-name", "What callers call MODEL.", "MODEL")
    ] = None,
    upstream: Annotated[
        list[str] | None,
        option("upstream", "A base URL that ends in /v1. Repeat it for replicas."),
    ] = None,
    upstream_key_env: Annotated[
        str | None, option("upstream-key-env", "The variable that holds the upstream's key.")
    ] = None,
    config: Annotated[Path | None, option("config", "A TOML file. SIGHUP reloads it.")] = None,
    orchestrator_config: Annotated[
        Path | None, option("orchestrator-config", "An FMS Guardrails Orchestrator's config.yaml.")
    ] = None,
    host: Annotated[str | None, option("host", "The address to listen on.", "127.0.0.1")] = None,
    port: Annotated[int | None, option("port", "0 picks a free one.", "8000")] = None,
    api_key: Annotated[
        list[str] | None, option("api-key", "A key that callers must give. Repeat it for several.")
    ] = None,
    no_auth: Annotated[bool, option("no-auth", "Serve beyond loopback without a key.")] = False,
    allow_origin: Annotated[
        list[str] | None,
        option("allow-origin", "A web origin that may call. Repeat it for several."),
    ] = None,
    tls_cert: Annotated[str | None, option("tls-cert", "Serve HTTPS with this PEM file.")] = None,
    tls_key: Annotated[str | None, option("tls-key", "The certificate's key.")] = None,
    workers: Annotated[int | None, option("workers", "Gateway processes on the port.", "1")] = None,
    redis: Annotated[str | None, option("redis", "A Redis URL for stores and limits.")] = None,
    log_format: Annotated[
        LogFormat | None, option("log-format", "How logs are written.", "text")
    ] = None,
    cache: Annotated[bool, option("cache", "Answer a repeated request from a cache.")] = False,
    format_: Annotated[
        str | None, option("format", "The model's output format.", "detected")
    ] = None,
    chat_template: ChatTemplate = None,
    runner: RunnerFlag = None,
    device: Device = None,
    trust_remote_code: Trust = False,
    threads: Threads = None,
    max_batch: Annotated[int | None, option("max-batch", "Sequences at once.", "64")] = None,
    kv_cache_mib: Annotated[
        int | None, option("kv-cache-mib", "The KV budget.", "a share of the memory")
    ] = None,
    max_context: Annotated[
        int | None, option("max-context", "Tokens of a prompt and its reply.", "the model's own")
    ] = None,
    temperature: Annotated[float | None, sampling("temperature")] = None,
    top_k: Annotated[int | None, sampling("top-k")] = None,
    top_p: Annotated[float | None, sampling("top-p")] = None,
    min_p: Annotated[float | None, sampling("min-p")] = None,
    presence_penalty: Annotated[float | None, sampling("presence-penalty")] = None,
    frequency_penalty: Annotated[float | None, sampling("frequency-penalty")] = None,
    repetition_penalty: Annotated[float | None, sampling("repetition-penalty")] = None,
    precision: PrecisionFlag = None,
    draft: DraftFlag = None,
    speculation: Annotated[
        Literal["on", "off"] | None, option("speculation", "Draft from the prompt.", "on")
    ] = None,
    instruction_set: Annotated[
        str | None, option("instruction-set", "Force one, such as avx2.", "the fastest")
    ] = None,
) -> None:
    """Serve models over HTTP: run here, or in front of other servers."""
    from lastword.backends.registry import ANY_NAME
    from lastword.orchestrator.routes import EXTENSION
    from lastword.protocols.codec import overlay
    from lastword.server.config import Config, combined, read_file, renamed
    from lastword.server.process import run
    from lastword.server.setup import SetupSource

    engine = given(
        runner=runner,
        device=device,
        trust_remote_code=trust_remote_code or None,
        chat_template=chat_template,
        threads=threads,
        max_batch=max_batch,
        precision=precision,
        kv_cache_mib=kv_cache_mib,
        max_context=max_context,
        temperature=temperature,
        top_k=top_k,
        top_p=top_p,
        min_p=min_p,
        presence_penalty=presence_penalty,
        frequency_penalty=frequency_penalty,
        repetition_penalty=repetition_penalty,
        draft=draft,
        speculation=speculation and speculation == "on",
        instruction_set=instruction_set,
    )
    flags = given(
        host=host,
        port=port,
        allowed_origins=allow_origin or None,
        tls=given(cert_path=tls_cert, key_path=tls_key) or None,
        workers=workers,
        redis=redis,
        log_format=log_format,
        cache={} if cache else None,
    )
    passing = given(upstream=upstream, format=format_, api_key_env=upstream_key_env)
    model = model or adapter
    if not (model or upstream or config or orchestrator_config):
        model = DEFAULT_MODEL
    named = {model: given(format=format_, adapter=adapter)} if model else {}
    if upstream:
        named[ANY_NAME] = passing

    def read_config() -> Config:
        table = read_file(config) if config else {}
        if orchestrator_config:
            from lastword.orchestrator.config import read_orchestrator_file

            table = overlay(read_orchestrator_file(orchestrator_config), table)
        whole = combined(table, flags, named, engine)
        return whole if served_model_name is None else renamed(whole, model, served_model_name)

    with reported():
        if engine and not any("source" in each for each in read_config().models.values()):
            typer.echo(
                f"lastword: no model runs here, so these do nothing: {', '.join(engine)}", err=True
            )
        # Typer takes an empty variable for an unset one, which would leave the server open.
        has_empty_key = not (api_key or no_auth) and "LASTWORD_API_KEY" in os.environ
        run(
            SetupSource(read_config, [""] if has_empty_key else api_key or [], no_auth), [EXTENSION]
        )
