"""`lastword chat`."""

import logging
import sys
from typing import Annotated

import typer
from typer import Argument, Option

from lastword import logs
from lastword.cli.options import (
    Adapter,
    ChatTemplate,
    Device,
    DraftFlag,
    PrecisionFlag,
    RunnerFlag,
    Threads,
    Trust,
    given,
    reported,
)
from lastword.core.errors import LastwordError
from lastword.settings import DEFAULT_MODEL

_SAMPLING = "Sampling"
Number = Annotated[float | None, Option(rich_help_panel=_SAMPLING)]
Count = Annotated[int | None, Option(rich_help_panel=_SAMPLING)]


def chat(
    model: Annotated[
        str | None,
        Argument(
            envvar="LASTWORD_MODEL",
            help="A model to run here; with --url, its name there.",
            show_default=DEFAULT_MODEL,
        ),
    ] = None,
    url: Annotated[str | None, Option(help="A server's base URL, with or without /v1.")] = None,
    api_key: Annotated[
        str | None, Option(envvar="LASTWORD_CHAT_KEY", help="That server's key.")
    ] = None,
    prompt: Annotated[
        str | None, Option(help="Answer this and exit. Piped input is added after it.")
    ] = None,
    system: Annotated[str, Option(help="A system prompt.")] = "",
    max_tokens: Count = None,
    stop: Annotated[
        list[str] | None, Option(help="Repeat it for several.", rich_help_panel=_SAMPLING)
    ] = None,
    reasoning_effort: Annotated[
        str | None, Option(help="none, low, medium or high.", rich_help_panel=_SAMPLING)
    ] = None,
    temperature: Number = None,
    top_k: Count = None,
    top_p: Number = None,
    min_p: Number = None,
    presence_penalty: Number = None,
    frequency_penalty: Number = None,
    repetition_penalty: Number = None,
    seed: Count = None,
    adapter: Adapter = None,
    draft: DraftFlag = None,
    runner: RunnerFlag = None,
    device: Device = None,
    trust_remote_code: Trust = False,
    precision: PrecisionFlag = None,
    threads: Threads = None,
    chat_template: ChatTemplate = None,
) -> None:
    """Talk to a model, here or on a server. Piped input is one prompt."""
    from lastword.cli import terminal
    from lastword.cli.dialogue import Dialogue, connect, run_here

    sampling = {
        "max_tokens": max_tokens,
        "stop": stop or None,
        "reasoning_effort": reasoning_effort,
        "temperature": temperature,
        "top_k": top_k,
        "top_p": top_p,
        "min_p": min_p,
        "presence_penalty": presence_penalty,
        "frequency_penalty": frequency_penalty,
        "repetition_penalty": repetition_penalty,
        "seed": seed,
    }
    engine = given(
        adapter=adapter,
        draft=draft,
        runner=runner,
        device=device,
        trust_remote_code=trust_remote_code or None,
        precision=precision,
        threads=threads,
        chat_template=chat_template,
    )
    logs.LOGGER.addHandler(logging.NullHandler())  # Each reply's last line says what a log would.
    with reported():
        if url and (adapter or draft):
            raise LastwordError(
                "--adapter and --draft are for a model that runs here, not for --url"
            )
        # A model may take minutes to load, so all mistakes are found first.
        dialogue, question = Dialogue(system, sampling), _only_question(prompt)
        name = model or adapter or DEFAULT_MODEL
        partner = connect(url, api_key, model) if url else run_here(name, engine)
        with partner.generator:
            if question is None:
                terminal.converse(partner, dialogue)
            else:
                raise typer.Exit(terminal.answer_once(partner, dialogue, question))


def _only_question(prompt: str | None) -> str | None:
    """None for a conversation."""
    if sys.stdin.isatty() and prompt is None:
        return None
    try:
        piped = "" if sys.stdin.isatty() else sys.stdin.buffer.read().decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise LastwordError(f"the input is not UTF-8 text: {error}") from None
    parts = [prompt or "", piped.replace("\r\n", "\n").removesuffix("\n")]
    if not (question := "\n\n".join(part for part in parts if part.strip())):
        raise LastwordError("the prompt is empty: pipe in some text, or give --prompt")
    return question
