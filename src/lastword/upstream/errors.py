"""An upstream's error, in whichever shape it comes, with its status and message kept."""

import re
from typing import Any

import msgspec

from lastword.core.errors import RequestError
from lastword.protocols.messages.reply import ERROR_TYPES

_STATUS_OF_TYPE = {kind: status for status, kind in ERROR_TYPES.items()}
_OVERFLOW = re.compile(
    "context_length_exceeded|exceed_context_size|prompt is too long|maximum context length"
    "|longer than the model's context length"
)


def from_body(status: int, data: bytes, retry_after: str | None) -> RequestError:
    try:
        body = msgspec.json.decode(data)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        body = data[:500].decode(errors="replace").strip()
    error = from_value(body or f"the upstream answered with status {status}")
    error.status, error.retry_after = status if status >= 400 else 502, retry_after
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
