"""Vectors and rankings from an upstream, put right where it ignores a part of the request."""

import asyncio
import math
from array import array
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, TypeVar

import msgspec
from msgspec import Struct

from lastword.core.errors import RequestError
from lastword.core.estimates import estimate_usage
from lastword.core.events import Json
from lastword.core.request import Request
from lastword.core.retrieval import Embed, Ranked, Ranking, Rerank, Vectors
from lastword.upstream.fields import count_of
from lastword.upstream.link import Link
from lastword.upstream.servers import Server

T = TypeVar("T")

_VECTOR_BYTES = 256 << 10
"""Room in a reply for each text: 8,192 floats, written out."""


class _Embedding(Struct):
    embedding: list[float] | bytes
    index: int | None = None


class _Score(Struct):
    index: int
    relevance_score: float


async def embed(request: Request, task: Embed, link: Link, server: Server, body: Json) -> Vectors:
    count = len(request.input.prompts)
    link = replace(link, reply_bytes=link.reply_bytes + count * _VECTOR_BYTES)
    reply = None
    if server.overseer and not task.truncation:
        reply = await server.overseer.embed_whole(link, body)
    reply = reply or await link.json(link.api("/embeddings"), body)
    if count == 1:
        return _vectors(reply, request, task)
    return await asyncio.to_thread(_vectors, reply, request, task)


async def rerank(request: Request, task: Rerank, link: Link, _: Server, body: Json) -> Ranking:
    count = len(request.input.prompts)
    echoed = 6 * sum(map(len, request.input.prompts))  # A character can take six, once escaped.
    link = replace(link, reply_bytes=link.reply_bytes + echoed)
    reply = await link.json(link.api("/rerank"), body)
    scores = _entries(reply.get("results", reply.get("data")), list[_Score])
    indices = {each.index for each in scores}
    is_whole = len(indices) == len(scores) >= min(count, task.top_n or count)
    if not (is_whole and indices <= set(range(count))):
        raise _wrong_reply()
    scores.sort(key=lambda each: (-each.relevance_score, each.index))
    ranked = [Ranked(each.index, each.relevance_score) for each in scores]
    return Ranking(ranked, _prompt_tokens(reply, request))


def _vectors(reply: Json, request: Request, task: Embed) -> Vectors:
    """A server may answer out of order, in floats when asked for base64, or at its full length."""
    entries = _entries(reply.get("data"), list[_Embedding])
    by_index = {place if e.index is None else e.index: e for place, e in enumerate(entries)}
    if len(by_index) < len(entries) or by_index.keys() != set(range(len(request.input.prompts))):
        raise _wrong_reply()
    try:
        rows = [array("f", by_index[index].embedding) for index in range(len(by_index))]
    except ValueError:
        raise _wrong_reply() from None
    if len(set(map(len, rows))) > 1 or not all(row and math.isfinite(sum(row)) for row in rows):
        raise _wrong_reply()
    task.check_dimensions(len(rows[0]))
    shortened = [_shortened(row, task.dimensions or len(row)).tobytes() for row in rows]
    return Vectors(shortened, _prompt_tokens(reply, request))


def _shortened(row: "array[float]", dimensions: int) -> "array[float]":
    """A vector of length 1 keeps that length."""
    if dimensions == len(row):
        return row
    kept: Sequence[float] = row[:dimensions]
    is_normalized = math.isclose(math.hypot(*row), 1, abs_tol=0.01)
    length = (is_normalized and math.hypot(*kept)) or 1
    return array("f", [value / length for value in kept])


def _entries(value: Any, kind: type[T]) -> T:
    try:
        return msgspec.convert(value, kind)
    except msgspec.ValidationError:
        raise _wrong_reply() from None


def _prompt_tokens(reply: Json, request: Request) -> int:
    usage = reply.get("usage")
    stated = count_of(usage, "prompt_tokens") or count_of(usage, "total_tokens")
    return stated or estimate_usage(request, None, 0, 0).prompt_tokens


def _wrong_reply() -> RequestError:
    return RequestError("the upstream did not send one sound result for each text", status=502)
