"""A Completions request."""

from typing import Any

from lastword.core.errors import RequestError
from lastword.core.events import Json
from lastword.core.request import Input, Origin, Prompt, Request
from lastword.protocols import openai
from lastword.protocols.codec import Count, convert


class CompletionRequest(openai.Options, kw_only=True):
    prompt: str | list[Any]
    suffix: str | None = None
    logprobs: Count | bool | None = None
    add_special_tokens: bool | None = None


def read(body: Json) -> Request:
    wire = convert(body, CompletionRequest)
    given = Input(
        prompts=read_prompts(wire.prompt, "prompt"),
        suffix=wire.suffix or "",
        add_special_tokens=wire.add_special_tokens is not False,
    )
    if given.suffix and wire.echo:
        raise RequestError("echo cannot be used with a suffix", "echo")
    logprobs = wire.logprobs
    if isinstance(logprobs, bool):
        logprobs = 0 if logprobs else None
    return wire.request(Origin("completions", body), given, logprobs=logprobs, echo=bool(wire.echo))


def read_prompts(prompt: str | list[Any], param: str) -> tuple[Prompt, ...]:
    """A text, token ids, or a list of either."""
    if isinstance(prompt, str):
        return (prompt,)
    if not prompt:
        raise RequestError(f"{param} is an empty list", param)
    if isinstance(prompt[0], int):
        return (convert(prompt, tuple[Count, ...], param),)
    return convert(prompt, tuple[str | tuple[Count, ...], ...], param)
