"""What a request says about reasoning, in a Chat upstream's own spelling."""

from typing import Any, get_args

from lastword.core.errors import RequestError
from lastword.core.request import Request
from lastword.protocols.codec import Effort, overlay
from lastword.upstream.body import Body
from lastword.upstream.servers import OTHER, Server, Thinking

_EFFORTS = get_args(Effort)
_BUDGET_FIELDS = ("thinking_token_budget", "reasoning_budget_tokens", "thinking_budget_tokens")
_EFFORT_UP_TO_BUDGET = {"low": 2048, "medium": 16384}


def respell(body: Body, request: Request, server: Server) -> None:
    """For a Chat client, whose own fields are in the body. Its budget is a hard limit."""
    spelling, generation = server.thinking, request.generation
    if server is OTHER:
        return
    if generation.thinking and generation.reasoning_effort:
        body.fields["reasoning_effort"] = _nearest(generation.reasoning_effort, spelling)
    if _is_off(request):
        _add_all(body, spelling.off)
    given = [name for name in _BUDGET_FIELDS if body.fields.pop(name, None) is not None]
    if generation.thinking_budget is None or _is_off(request):
        return
    if spelling.budget:
        name, value = _budget_field(generation.thinking_budget, spelling)
        body.fields = overlay(body.fields, {name: value})
    elif generation.thinking_budget == 0:
        _add_all(body, spelling.off)
    else:
        message = "this model's upstream has no thinking budget, so use reasoning_effort"
        raise RequestError(f"{given[0]}: {message}", given[0])


def translate(body: Body, request: Request, server: Server) -> None:
    """For other clients. A Messages budget is only a target, so an effort can stand for it."""
    spelling, generation = server.thinking, request.generation
    effort, budget = generation.reasoning_effort, generation.thinking_budget
    if _is_off(request) or budget == 0:
        _add_all(body, spelling.off)
        return
    if budget and spelling.budget:
        body.add(*_budget_field(budget, spelling))
        if spelling.budget_excludes_effort:
            return
    stand_in = _effort_for(budget) if budget and not spelling.budget else None
    if not (level := effort or stand_in):
        if generation.thinking:
            _add_all(body, spelling.on)
    elif not spelling.cannot_think or body.may_add(spelling.cannot_think):
        if effort:
            body.fields["reasoning_effort"] = _nearest(level, spelling)
        else:
            body.add("reasoning_effort", _nearest(level, spelling))


def _is_off(request: Request) -> bool:
    in_template = request.input.template_arguments.get("enable_thinking")
    return request.generation.thinking is False or in_template is False


def _add_all(body: Body, fields: dict[str, Any]) -> None:
    for name, value in fields.items():
        body.add(name, value)


def _budget_field(budget: int, spelling: Thinking) -> tuple[str, Any]:
    name, *inner = spelling.budget
    value: Any = budget
    for key in reversed(inner):
        value = {key: value}
    return name, value


def _effort_for(budget: int) -> str:
    return next((level for level, most in _EFFORT_UP_TO_BUDGET.items() if budget <= most), "high")


def _nearest(effort: str, spelling: Thinking) -> str:
    def distance(level: str) -> int:
        return abs(_EFFORTS.index(level) - _EFFORTS.index(effort))

    return min(spelling.efforts, key=distance, default=effort)
