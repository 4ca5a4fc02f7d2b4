"""The tool calls of one choice of a Chat upstream, whatever its deltas are like.

Servers leave indexes out, start them at 1 or reuse them. They repeat ids, names and whole calls, and
send `{}` ahead of the real arguments. An announced call cannot be taken back, so a call waits:

- for its arguments, since a name can come in pieces;
- while its arguments are `{}`, since the real ones may follow;
- to its end, if it has an earlier call's id and name, since it may be that call again.
"""

from dataclasses import dataclass, field
from typing import Any

from lastword.core.errors import RequestError
from lastword.core.events import Extra, Json, ReasoningSignature
from lastword.core.request import Request, whole_object
from lastword.protocols.codec import encode
from lastword.protocols.openai import FAMILY
from lastword.upstream import signatures
from lastword.upstream.choice import UpstreamChoice
from lastword.upstream.fields import text_of, unknown

_CALL_KEYS = {"index", "id", "type", "function"}
_EMPTY = "{}"


@dataclass(eq=False)
class _Call:
    id: str | None
    name: str = ""
    early: list[str] = field(default_factory=list)
    """Arguments that came before it was announced."""
    said_empty: bool = False
    extra: Json = field(default_factory=dict)
    number: int | None = None
    """Set once it is announced."""


class Calls:
    def __init__(self, choice: UpstreamChoice, request: Request) -> None:
        self._choice = choice
        self._request = request
        self._slots: dict[Any, _Call] = {}
        self._waiting: list[_Call] = []
        self._numbers: dict[tuple[str, str], list[int]] = {}
        """Of the announced calls, by the upstream's id and the name."""

    def read(self, wire: Json, position: int) -> None:
        function = wire.get("function") or {}
        call_id, name = text_of(wire.get("id")) or None, text_of(function.get("name"))
        given = function.get("arguments")
        arguments = encode(given).decode() if isinstance(given, dict) else text_of(given)
        slot = position if wire.get("index") is None else wire["index"]
        call = self._slots.get(slot)
        if call is None or (
            name and call.name and self._is_another(call, call_id, name, arguments)
        ):
            call = self._slots[slot] = _Call(call_id)
            self._waiting.append(call)
            self._choice.doubt_finish()
        call.id = call.id or call_id
        if not _CALL_KEYS.issuperset(wire):
            call.extra |= unknown(wire, _CALL_KEYS)
        if call.number is None:
            self._hold(call, name, arguments)
            return
        if not (arguments == _EMPTY and self._choice.is_whole(call.number)):
            self._choice.arguments(call.number, arguments)
        self._send_extra(call)

    def finish(self) -> None:
        """Announce those that are waiting."""
        if any(
            not call.name and (call.early or call.said_empty or call.id) for call in self._waiting
        ):
            raise RequestError("the upstream sent a malformed tool call", status=502)
        self._announce(len(self._waiting))

    def look_finished(self) -> bool:
        """Whether there are calls and none can have been cut, for a reply with no finish."""
        announced = [call.number for call in self._slots.values() if call.number is not None]
        return (
            bool(self._slots)
            and all(map(self._choice.is_whole, announced))
            and all(map(self._is_whole, self._waiting))
        )

    def _hold(self, call: _Call, name: str, arguments: str) -> None:
        if name != call.name:
            call.name += name
        if not call.early and arguments.startswith(_EMPTY):
            call.said_empty, arguments = True, arguments.removeprefix(_EMPTY).lstrip()
        if not arguments:
            return
        call.early.append(arguments)
        if call not in self._waiting:  # It was taken for a repeat, and is not one.
            self._waiting.append(call)
        if call.name and (call.id, call.name) not in self._numbers:
            self._announce(self._waiting.index(call) + 1)

    def _is_another(self, call: _Call, call_id: str | None, name: str, arguments: str) -> bool:
        """Whether a named delta in a used slot starts a new call."""
        has_new_id = bool(call_id) and call_id != call.id
        if call.number is not None:
            is_whole = bool(arguments or has_new_id) and self._choice.is_whole(call.number)
            return name != call.name or is_whole
        if name != call.name:
            return has_new_id or call.said_empty or bool(call.early)
        if call.early:
            return bool(arguments or has_new_id) and self._is_whole(call)
        if self._needs_arguments(name):
            return False
        if call.said_empty:
            return has_new_id or (arguments == _EMPTY and not call_id)
        return has_new_id and not arguments  # Some give each delta of one call a new id.

    def _is_whole(self, call: _Call) -> bool:
        """Of a call that is waiting."""
        if call.early:
            return whole_object("".join(call.early)) is not None
        is_offered = any(tool.name == call.name for tool in self._request.input.tools)
        return call.said_empty or (is_offered and not self._needs_arguments(call.name))

    def _needs_arguments(self, name: str) -> bool:
        tools = self._request.input.tools
        return any(t.name == name and (t.parameters or {}).get("required") for t in tools)

    def _announce(self, count: int) -> None:
        """The first of those that are waiting, as far as they have names."""
        due = [call for call in self._waiting[:count] if call.name]
        self._waiting = [call for call in self._waiting if call not in due]
        for call in due:
            arguments = "".join(call.early) or (_EMPTY if call.said_empty else "")
            if self._is_repeat(call, arguments):
                continue
            call.number = self._choice.start_call(call.id, call.name)
            if call.id:
                self._numbers.setdefault((call.id, call.name), []).append(call.number)
            self._choice.arguments(call.number, arguments)
            self._send_extra(call)

    def _is_repeat(self, call: _Call, arguments: str) -> bool:
        value = whole_object(arguments)
        for number in self._numbers.get((call.id or "", call.name), ()):
            earlier = self._choice.arguments_of(number)
            is_equal = value is not None and value == whole_object(earlier or _EMPTY)
            if is_equal or earlier.startswith(arguments):
                return True
        return False

    def _send_extra(self, call: _Call) -> None:
        if not call.extra or call.number is None:
            return
        extra, call.extra = call.extra, {}
        choice, signature = self._choice, signatures.call_signature(extra)
        if self._request.envelope.origin.protocol == "chat":
            is_opaque = signature is not None and extra == signatures.call_fields(signature)
            choice.event(Extra(choice.index, FAMILY, "call", extra, call.number, is_opaque))
        elif signature:
            packed = signatures.pack_call(choice.call_id(call.number), signature)
            choice.event(ReasoningSignature(choice.index, packed, redacted=True))
