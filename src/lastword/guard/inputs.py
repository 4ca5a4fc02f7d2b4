"""Checking everything that the model will read, before it reads any of it."""

import asyncio
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import msgspec
from msgspec.structs import replace

from lastword.core.events import Detection, Detections
from lastword.core.request import Request, ToolCall
from lastword.guard.arguments import Unescaper
from lastword.guard.checked_text import PLACEHOLDER, SLICE, CheckedText, Redactor
from lastword.guard.checks import Checks

Decode = Callable[[tuple[int, ...]], str]

_READ_KEYS = {
    "messages",
    "system",
    "prompt",
    "tools",
    "chat_template_kwargs",
    "suffix",
    "functions",
}
_READ_KEYS |= {"documents", "prediction", "response_format", "structured_outputs"}
_READ_KEYS |= {"output_config", "output_format"}
"""The fields of a body that a model may read."""
_NOT_TEXT = {"type", "role", "signature", "image_url", "input_audio", "file_data", "cache_control"}
_KEYWORDS = ("system", "user", "assistant", "tool", "text", "function", "json", "object")


class _Document(NamedTuple):
    message: int
    field: str | None
    parts: list[str]
    """Checked as one text, a line each."""


class Outcome(NamedTuple):
    request: Request
    detections: list[Detections]
    blocked: bool


def _leaves(value: Any) -> Iterator[str]:
    if isinstance(value, dict):
        value = [item for pair in value.items() for item in pair]
    if isinstance(value, list | tuple):
        for item in value:
            yield from _leaves(item)
    elif isinstance(value, str | int | float) and not isinstance(value, bool):
        yield str(value)


def _argument_parts(call: ToolCall) -> list[str]:
    if (parsed := call.parsed()) is not None:
        return list(_leaves(parsed))
    return ["".join(atom.text for atom in Unescaper().push(call.arguments, final=True))]


def _documents(request: Request, decode: Decode) -> Iterator[_Document]:
    for index, prompt in enumerate(request.input.prompts):
        yield _Document(index, None, [prompt if isinstance(prompt, str) else decode(prompt)])
    for index, message in enumerate(request.input.messages):
        yield _Document(index, None, [part for part in message.parts if isinstance(part, str)])
        yield _Document(index, "reasoning", [thought.text for thought in message.thoughts])
        names = [message.name, message.call_id, *(x for c in message.calls for x in (c.id, c.name))]
        yield _Document(index, "name", list(filter(None, names)))
        for call in message.calls:
            yield _Document(index, "arguments", _argument_parts(call))
    yield _Document(0, "tools", list(_leaves([tool.declaration() for tool in request.input.tools])))
    yield _Document(0, "chat_template_kwargs", list(_leaves(request.input.template_arguments)))
    yield _Document(
        0,
        "schema",
        list(_leaves(request.generation.constraint and request.generation.constraint.source)),
    )


def _texts(value: Any) -> Iterator[str]:
    """A body's strings, without its keys and binary data."""
    if isinstance(value, dict) and value.get("type") not in ("base64", "url", "redacted_thinking"):
        value = [item for key, item in value.items() if key not in _NOT_TEXT]
    if isinstance(value, list):
        for item in value:
            yield from _texts(item)
    elif isinstance(value, str):
        yield value


def _all_documents(request: Request, decode: Decode) -> list[_Document]:
    """Also whatever else the body holds, since an upstream of the same protocol is sent that."""
    documents = list(_documents(request, decode))
    covered = {part for document in documents for part in document.parts}
    covered |= {call.arguments for message in request.input.messages for call in message.calls}
    passed = _texts(
        [value for key, value in request.envelope.origin.body.items() if key in _READ_KEYS]
    )
    documents.append(_Document(0, "other", [text for text in passed if text not in covered]))
    return [document for document in documents if any(document.parts)]


async def check_input(request: Request, checks: Checks, decode: Decode) -> Outcome:
    spans = [check for check in checks.all if check.detector.type == "text_contents"]
    documents = _all_documents(request, decode)
    watches = [CheckedText(spans) for _ in documents]
    unrested = 0
    for document, watch in zip(documents, watches, strict=True):
        await watch.read("\n".join(document.parts))
        unrested += watch.length + 100
        if unrested > SLICE:  # Many short messages must not stall other streams either.
            unrested = 0
            await asyncio.sleep(0)
    conversation = CheckedText([check for check in checks.all if check not in spans])
    await conversation.read("the conversation")
    await checks.settle()

    found: dict[int, list[Detection]] = {}
    changes: dict[str, str] = {}
    verdicts = conversation.take_all()
    blocked = any(flag.action != "report" for flag in verdicts)  # A verdict says nothing of where.
    for document, watch in zip(documents, watches, strict=True):
        if not (flags := watch.take_all()):
            continue
        published = (replace(checks.published(f.detection), field=document.field) for f in flags)
        found.setdefault(document.message, []).extend(published)
        blocked |= any(flag.action == "block" for flag in flags)
        redactor, start = Redactor(), 0
        redactor.add(flags)
        for part in document.parts:
            if (safe := redactor.apply(start, part)) != part:
                # The same words can be flagged differently in two places. Then none of them is kept.
                changes[part] = safe if changes.get(part, safe) == safe else PLACEHOLDER
            start += len(part) + 1
    for flag in verdicts:
        last = max(len(request.input.messages) - 1, 0)
        found.setdefault(last, []).append(checks.published(flag.detection))
    events = [
        Detections(0, tuple(results), message_index=i) for i, results in sorted(found.items())
    ]
    return Outcome(_redacted(request, changes, decode) if changes else request, events, blocked)


def _redacted(request: Request, changes: dict[str, str], decode: Decode) -> Request:
    """Also in the body as it came, which an upstream of the same protocol is sent."""

    def swap(value: Any, key: str = "") -> Any:
        if isinstance(value, msgspec.Struct):
            fields = msgspec.structs.asdict(value)
            return replace(value, **{name: swap(item, name) for name, item in fields.items()})
        if isinstance(value, dict):
            return {swap(name): swap(item, name) for name, item in value.items()}
        if isinstance(value, list | tuple):
            return type(value)(map(swap, value))
        if key in ("role", "type", "kind") and value in _KEYWORDS:
            return value
        return changes.get(str(value), value) if isinstance(value, str | int | float) else value

    for call in (call for message in request.input.messages for call in message.calls):
        if not changes.keys().isdisjoint(_argument_parts(call)):
            safe = call.parsed() or {"unfinished_arguments": _argument_parts(call)[0]}
            changes[call.arguments] = msgspec.json.encode(swap(safe)).decode()
    prompts = (
        p if isinstance(p, str) else changes.get(decode(p), p) for p in request.input.prompts
    )
    body = {
        key: swap(value) if key in _READ_KEYS else value
        for key, value in request.envelope.origin.body.items()
    }
    given = replace(
        request.input,
        prompts=tuple(swap(prompt) if isinstance(prompt, str) else prompt for prompt in prompts),
        messages=swap(request.input.messages),
        tools=swap(request.input.tools),
        template_arguments=swap(request.input.template_arguments),
    )
    request = request.with_generation(constraint=swap(request.generation.constraint))
    origin = replace(request.envelope.origin, body=body)
    return replace(request.with_envelope(origin=origin), input=given)
