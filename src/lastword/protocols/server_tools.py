"""Past uses of tools that a vendor's server defines or runs, such as web search.

A conversation that began elsewhere holds these in shapes of their own. Each is shown to the model
as an ordinary call and its result. A result is never put in the assistant's own text, where a
special token in a fetched page would keep its meaning.
"""

from typing import Any

from lastword.protocols.codec import encode


def readable(value: Any) -> str:
    """As JSON text, without the encrypted and binary data that no model here can read."""
    return value if isinstance(value, str) else encode(_without_opaque(value)).decode()


def _without_opaque(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_without_opaque, value))
    if not isinstance(value, dict):
        return value
    binary = "data" if value.get("type") == "base64" else None
    return {
        key: _without_opaque(each)
        for key, each in value.items()
        if each is not None and key != binary and not key.startswith("encrypted_")
    }
