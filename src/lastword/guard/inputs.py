"""Checking everything that a request holds, before a model, a store or a cache sees any of it.

The body is the one source of truth. Its protocol lists its passages, redactions are made in a copy
of the body, and the request is read again from that copy. So the parsed request and the body that
an upstream is sent cannot differ in what they hide.
"""

import asyncio
from collections import defaultdict
from typing import NamedTuple

from msgspec.structs import replace

from lastword.backends.model import Tokenizing
from lastword.core.errors import RequestError
from lastword.core.events import Detection, Detections
from lastword.core.request import Request
from lastword.guard.checked_text import SLICE, CheckedText, Flag
from lastword.guard.checks import Checks
from lastword.guard.redaction import Redactor
from lastword.protocols.codec import Reader
from lastword.protocols.passages import Part, Passage, rewritten

_PASSAGE_COST = 100
"""The work of starting on a passage, in characters."""


class Screening(NamedTuple):
    admitted: Request | None
    """The request as it may be used, or None if it is blocked."""
    detections: list[Detections]


async def screen(
    request: Request, codec: Reader, checks: Checks, tokenizing: Tokenizing | None
) -> Screening:
    passages = await _read_passages(request, codec, checks, tokenizing)
    # A verdict detector is sent the whole conversation, and needs only some text to set it off.
    conversation = CheckedText([check for check in checks.all if not check.detector.reads_text])
    await conversation.read("the conversation")
    await checks.settle()

    found: defaultdict[int, list[Detection]] = defaultdict(list)
    flagged = [(passage, flags) for passage, text in passages if (flags := text.take_all())]
    for passage, flags in flagged:
        published = (checks.published(flag.detection) for flag in flags)
        found[passage.message] += (replace(each, field=passage.field) for each in published)
    verdicts = conversation.take_all()
    for flag in verdicts:
        # A verdict does not say where the text is, so it cannot be redacted, only blocked.
        verdict = replace(flag.detection, action=flag.detection.action and "block")
        found[max(len(request.input.messages) - 1, 0)].append(checks.published(verdict))
    events = [
        Detections(0, tuple(results), message_index=i) for i, results in sorted(found.items())
    ]

    verdict_hides = any(flag.action != "report" for flag in verdicts)
    if verdict_hides or any(flag.action == "block" for _, flags in flagged for flag in flags):
        return Screening(None, events)
    changes = [change for each in flagged for change in await _redactions(*each)]
    return Screening(_read_again(request, codec, changes) if changes else request, events)


async def _read_passages(
    request: Request, codec: Reader, checks: Checks, tokenizing: Tokenizing | None
) -> list[tuple[Passage, CheckedText]]:
    def detokenize(tokens: list[int]) -> str:
        if not tokenizing:
            raise RequestError("input detectors cannot read an upstream's token ids", "prompt")
        return tokenizing.detokenize(tokens, "prompt")

    readers = [check for check in checks.all if check.detector.reads_text]
    if not readers:
        return []
    passages, work = [], 0
    for passage in codec.passages(request.envelope.origin.body, detokenize):
        text = CheckedText(readers, is_json=passage.is_json)
        await text.read(passage.text)
        passages.append((passage, text))
        work += text.length + _PASSAGE_COST
        if work > SLICE:  # Many short messages must not stall other streams either.
            work = 0
            await asyncio.sleep(0)
    return passages


async def _redactions(passage: Passage, flags: list[Flag]) -> list[tuple[Part, str]]:
    """Each part that changes, with its new text."""
    stretches = iter([(flag.start, flag.end) for flag in flags if flag.action == "redact"])
    upcoming = next(stretches, None)
    changes, start, reach = [], 0, 0
    for part in passage.parts:
        end = start + len(part.text)
        redactor = Redactor(is_json=passage.is_json, start=start)
        if reach > start:  # A stretch runs on from the part before.
            redactor.add(start, reach)
        while upcoming and upcoming[0] < end:
            redactor.add(*upcoming)
            reach, upcoming = max(reach, upcoming[1]), next(stretches, None)
        if redactor.has_stretches:
            changes.append((part, await _redacted(part.text, redactor)))
        start = end + len(Passage.SEPARATOR)
    return changes


async def _redacted(text: str, redactor: Redactor) -> str:
    pieces = []
    for start in range(0, len(text), SLICE):
        if start:
            await asyncio.sleep(0)
        pieces.append(redactor.push(text[start : start + SLICE], final=False))
    return "".join(pieces) + redactor.push("", final=True)


def _read_again(request: Request, codec: Reader, changes: list[tuple[Part, str]]) -> Request:
    origin = request.envelope.origin
    body = rewritten(origin.body, changes)
    try:
        redacted = codec.read(body)
    except RequestError as error:
        raise RequestError(f"once redacted, the request is invalid: {error}", error.param) from None
    envelope = replace(request.envelope, origin=replace(origin, body=body))
    return replace(redacted, delivery=request.delivery, envelope=envelope)
