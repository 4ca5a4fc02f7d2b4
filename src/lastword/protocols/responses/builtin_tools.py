"""The items of OpenAI's built-in tools in a Responses input, read as calls and results."""

from lastword.core.events import Json
from lastword.core.request import Message, ToolCall
from lastword.protocols.server_tools import readable

_WITH_RESULT = {
    "web_search_call": ("results",),
    "file_search_call": ("results",),
    "code_interpreter_call": ("outputs",),
    "image_generation_call": ("error",),
    "mcp_call": ("output", "error"),
    "mcp_list_tools": ("tools", "error"),
}
"""Calls that hold their own result, under these keys. Any other's result is an item of its own."""
_CALLS = ("program", "mcp_approval_request")
_RESULTS = ("mcp_approval_response",)
_BOOKKEEPING = ("type", "id", "call_id", "approval_request_id", "status", "role")
_CALLERS_OWN = ("function_call", "custom_tool_call")


def is_builtin(kind: str | None) -> bool:
    if not kind or kind.removesuffix("_output") in _CALLERS_OWN:
        return False
    return kind.endswith(("_call", "_output")) or kind in (*_WITH_RESULT, *_CALLS, *_RESULTS)


def messages(item: Json) -> list[Message]:
    kind: str = item["type"]
    name = kind.removesuffix("_output").removesuffix("_call")
    # A tool search that the server ran has no id that its call and its result share.
    own_id = None if name == "tool_search" else item.get("id")
    answered = item.get("approval_request_id") if kind in _RESULTS else None
    call_id = readable(item.get("call_id") or answered or own_id or name)
    fields = {key: value for key, value in item.items() if key not in _BOOKKEEPING}

    def result(shown: Json) -> Message:
        return Message(
            "tool", (readable({"status": item.get("status"), **shown}),), call_id=call_id
        )

    if kind.endswith("_output") or kind in _RESULTS:
        return [result(fields)]
    if kind == "image_generation_call":
        fields.pop("result", None)  # The image, in base64.
    outcome = {key: fields.pop(key, None) for key in _WITH_RESULT.get(kind, ())}
    call = Message("assistant", calls=(ToolCall(call_id, name, readable(fields)),))
    return [call, result(outcome)] if kind in _WITH_RESULT else [call]
