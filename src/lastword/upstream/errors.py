"""An upstream's error, in whichever shape it comes, with its status and message kept."""

import re
from typing import Any

import msgspec

from lastword.core.errors import RequestError
from lastword.protocols.messages.reply import ERROR_TYPES

_STATUS_OF_TYPE = {kind: status for status, kind in ERROR_TYPES.items()}
_OVERFLOW = re.compile(
    "context_length_exceeded|exceed_context_size|prompt is too long|maximum context length"
    "|(longer|larger|greater) than the (model's |max |maximum )?(context|model length)"
    "|exceeds? the (available |model's )?context (length|size|window)"
    "|context length (of only|only supports)|context size has been exceeded"
    r"|input \(\d+ tokens\) is too large to process"
    "|input token count .{0,20}exceeds the maximum|input tokens exceed the configured limit",
    re.IGNORECASE,
)


class Interrupted(RequestError):
    """The replica stopped answering, through no fault of the request."""


class Unreachable(Interrupted):
    """No connection was made, so the replica has not seen the request."""


def no_finish() -> RequestError:
    return Interrupted("the upstream ended its stream without a finish reason", status=502)


def wrong_shape() -> RequestError:
    return RequestError("the upstream sent an event of the wrong shape", status=502)


def is_death(error: RequestError) -> bool:
    """Whether another replica could be expected to get past the point of failure."""
    return isinstance(error, Interrupted) or (error.downstream and error.status in (500, 503, 529))


def from_body(status: int, data: bytes, retry_after: str | None) -> RequestError:
    try:
        body = msgspec.json.decode(data)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        body = data[:500].decode(errors="replace").strip()
    if isinstance(body, list) and len(body) == 1:
        (body,) = body
    error = from_value(body or f"the upstream answered with status {status}")
    error.retry_after = retry_after
    if error.code != "context_length_exceeded" or status < 500:  # Trying again would not help it.
        error.status = status if status >= 400 else 502
    return error


def from_value(body: Any) -> RequestError:
    """For an error inside a stream, the status is whatever its own fields imply."""
    fields = body.get("error") or body if isinstance(body, dict) else body
    if not isinstance(fields, dict):
        fields = {"message": fields}
    message = fields.get("message") or fields.get("detail") or fields
    text = message if isinstance(message, str) else msgspec.json.encode(message).decode()
    code, param, kind = fields.get("code"), fields.get("param"), str(fields.get("type"))
    status = code if isinstance(code, int) and 400 <= code < 600 else _STATUS_OF_TYPE.get(kind, 502)
    if _OVERFLOW.search(f"{code} {kind} {text}"):
        code, status = "context_length_exceeded", 400
    return RequestError(
        text,
        param if isinstance(param, str) else None,
        status=status,
        downstream=True,
        code=code if isinstance(code, str) else None,
    )
