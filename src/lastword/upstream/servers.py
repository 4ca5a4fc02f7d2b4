"""The kinds of upstream server, each as a record of its habits. No other module names one."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from enum import Enum, auto

from lastword.core.events import Json
from lastword.upstream import ollama, tokenizers
from lastword.upstream.overseer import Overseer

OLDER_LIMIT, NEWER_LIMIT = "max_tokens", "max_completion_tokens"


class Finish(Enum):
    """How far a server's finish reasons can be trusted."""

    TRUE = auto()
    TRUE_WITHOUT_CALLS = auto()
    """After a call, it reports a reply that the limit cut as finished."""
    DOUBTFUL = auto()
    """It may hide a cut, and may go on after a finish."""


@dataclass(frozen=True, kw_only=True)
class Thinking:
    """The request fields that control reasoning."""

    on: Json = field(default_factory=dict)
    off: Json = field(default_factory=lambda: {"reasoning_effort": "none"})
    efforts: tuple[str, ...] = ()
    """The levels that it takes, if not all."""
    budget: tuple[str, ...] = ()
    """The path of the field for a budget in tokens, if it has one."""
    budget_excludes_effort: bool = False
    cannot_think: str = ""
    """Its words for refusing an effort because the model does not reason."""
    history: tuple[str, ...] = ()
    """The keys of a past message that it reads reasoning from."""


@dataclass(frozen=True, kw_only=True)
class Server:
    """The defaults are for a server that nothing is known about."""

    name: str

    hosts: tuple[str, ...] = ()
    """It is known by one of these domains, owners in its model list, or response headers."""
    owners: tuple[str, ...] = ()
    headers: Mapping[str, str] = field(default_factory=dict)
    """Each with the start of its value."""

    key_header: str | None = None
    """Where it wants the key, beside the usual place."""
    limit: str = OLDER_LIMIT
    """Every server that does not read the older name refuses it. Many ignore the newer one."""
    thinking: Thinking
    always: Json = field(default_factory=dict)
    """Fields that every request gets, unless the caller has set them."""
    keep_markers: Json = field(default_factory=dict)
    """Fields that make it leave special tokens in its text, for a `format` to read."""
    ignores: tuple[str, ...] = ()
    """Fields that it accepts and does not apply, and whose loss would give a wrong ending."""
    reads_functions: bool = False
    """The `functions` that came before `tools`."""
    reads_any_schema: bool = True
    """On Messages. Anthropic itself takes a subset."""

    finish: Finish = Finish.DOUBTFUL
    keeps_limit: bool = True
    applies_stops: bool = False
    """As the contract has them, so that they can be left to it."""
    ends_loops: bool = False
    """It reads all forms of `repetition_detection`, and can close a thought, so loops are left to it."""
    has_running_usage: bool = False
    tokenizer: tokenizers.Tokenizer | None = None
    overseer: Overseer | None = None

    is_deterministic: bool = False
    """Its replicas give the same reply to the same request and seed."""
    continues: bool = False
    """It goes on with a last message of the assistant's, whatever the model."""


_IN_TEMPLATE = Thinking(
    on={"chat_template_kwargs": {"enable_thinking": True}},
    off={"chat_template_kwargs": {"enable_thinking": False}},
    budget=("thinking_token_budget",),
    history=("reasoning_content", "reasoning"),
)
_KEEP_SPECIAL = {"skip_special_tokens": False}
_THREE_EFFORTS = ("low", "medium", "high")

OTHER = Server(
    name="other",
    thinking=replace(_IN_TEMPLATE, history=(*_IN_TEMPLATE.history, "reasoning_details")),
    reads_functions=True,
    reads_any_schema=False,
    keeps_limit=False,
)
_OPENAI = Server(
    name="openai",
    hosts=("api.openai.com",),
    headers={"openai-version": ""},
    limit=NEWER_LIMIT,
    thinking=Thinking(),
    reads_functions=True,
    finish=Finish.TRUE_WITHOUT_CALLS,
)
_SELF_HOSTED = Server(
    name="",
    thinking=_IN_TEMPLATE,
    finish=Finish.TRUE,
    has_running_usage=True,
    tokenizer=tokenizers.PromptTokenizer(),
    continues=True,
)
_KNOWN = (
    replace(
        _OPENAI,
        name="azure",
        hosts=("openai.azure.com", "cognitiveservices.azure.com", "services.ai.azure.com"),
        headers={"x-ms-region": ""},
        key_header="api-key",
        reads_any_schema=False,
    ),
    _OPENAI,
    Server(
        name="gemini",
        hosts=("generativelanguage.googleapis.com",),
        thinking=Thinking(
            efforts=("minimal", *_THREE_EFFORTS),
            budget=("extra_body", "google", "thinking_config", "thinking_budget"),
            budget_excludes_effort=True,
        ),
    ),
    Server(
        name="openrouter",
        hosts=("openrouter.ai",),
        thinking=Thinking(
            on={"reasoning": {"enabled": True}},
            budget=("reasoning", "max_tokens"),
            budget_excludes_effort=True,
            history=("reasoning", "reasoning_details"),
        ),
        # By default, it drops the middle of a prompt that a small context cannot hold.
        always={"plugins": [{"id": "context-compression", "enabled": False}]},
        reads_any_schema=False,
    ),
    replace(_SELF_HOSTED, name="vllm", owners=("vllm",), keep_markers=_KEEP_SPECIAL),
    replace(
        _SELF_HOSTED,
        name="sglang",
        owners=("sglang",),
        keep_markers=_KEEP_SPECIAL,
        # Its budget does nothing unless the server was started with a flag that we cannot see.
        thinking=replace(_IN_TEMPLATE, budget=(), history=("reasoning_content",)),
    ),
    replace(
        _SELF_HOSTED,
        name="llama-server",
        owners=("llamacpp",),
        headers={"server": "llama.cpp"},
        thinking=replace(
            _IN_TEMPLATE, budget=("reasoning_budget_tokens",), history=("reasoning_content",)
        ),
        ignores=("min_tokens", "stop_token_ids"),
        has_running_usage=False,
        tokenizer=tokenizers.ContentTokenizer(),
    ),
    Server(
        name="ollama",
        owners=("library",),
        thinking=Thinking(
            efforts=(*_THREE_EFFORTS, "max"),
            cannot_think="does not support thinking",
            history=("reasoning",),
        ),
        ignores=("min_tokens", "stop_token_ids", "ignore_eos", "n", "echo", "structured_outputs"),
        finish=Finish.TRUE_WITHOUT_CALLS,
        keeps_limit=False,  # It takes a limit of 0 for none.
        overseer=ollama.Overseer(),
    ),
    Server(
        name="lm-studio",
        owners=("organization_owner",),
        thinking=Thinking(efforts=_THREE_EFFORTS, history=("reasoning_content",)),
    ),
    replace(
        _SELF_HOSTED,
        name="lastword",
        owners=("lastword",),
        applies_stops=True,
        ends_loops=True,
        is_deterministic=True,
    ),
)
SERVERS = {server.name: server for server in (*_KNOWN, OTHER)}


def by_host(host: str) -> Server | None:
    return next(
        (s for s in _KNOWN if any(f".{host}".endswith(f".{domain}") for domain in s.hosts)), None
    )


def by_model_list(owners: set[str], headers: Mapping[str, str]) -> Server | None:
    """A list with several owners is a router's, which has the habits of none of them."""
    for server in _KNOWN:
        has_header = any(
            name in headers and headers[name].startswith(start)
            for name, start in server.headers.items()
        )
        if has_header or (owners and owners.issubset(server.owners)):
            return server
    return None
