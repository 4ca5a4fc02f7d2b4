"""Adding up the fragments in which an upstream streams a field that we do not know."""

import base64
import binascii
from typing import Any

_LABELS = {"id", "type", "format", "role", "index"}
"""They are repeated in each fragment, and do not grow."""


def merged(fragments: list[Any], key: str = "") -> Any:
    """As clients do it: texts and lists grow, objects merge, and any other value is replaced."""
    last = fragments[-1]
    alike = [each for each in fragments if type(each) is type(last)]
    if len(alike) == 1 or key in _LABELS:
        return last
    if isinstance(last, str):
        return _joined_base64(alike) if key == "data" else "".join(alike)
    if isinstance(last, list):
        return _merged_items([item for items in alike for item in items])
    if not isinstance(last, dict):
        return last
    values: dict[str, list[Any]] = {}
    for fragment in alike:
        for name, value in fragment.items():
            known = values.setdefault(name, [])
            if value is not None:
                known.append(value)
    return {name: merged(known, name) if known else None for name, known in values.items()}


def _merged_items(items: list[Any]) -> list[Any]:
    groups: list[list[Any]] = []
    for item in items:
        if groups and _goes_on(groups[-1][-1], item):
            groups[-1].append(item)
        else:
            groups.append([item])
    return [merged(group) for group in groups]


def _goes_on(before: Any, item: Any) -> bool:
    """Whether a list's item is more of the one before."""
    if not (isinstance(before, dict) and isinstance(item, dict)):
        return False
    is_reasoning = item.get("type") in ("reasoning.text", "reasoning.summary")
    is_closed = before.get("signature") or before.get("type") == "reasoning.encrypted"
    shared = _LABELS & before.keys() & item.keys()
    is_same = all(
        before[name] == item[name] or None in (before[name], item[name]) for name in shared
    )
    return (is_reasoning or "index" in shared) and is_same and not is_closed


def _joined_base64(pieces: list[str]) -> str:
    """Each piece of audio is encoded by itself, and decoders stop at padding."""
    try:
        data = b"".join(base64.b64decode(piece, validate=True) for piece in pieces)
    except (binascii.Error, ValueError):
        return "".join(pieces)
    return base64.b64encode(data).decode()
