"""How a model is run or reached. The same names serve the library, the flags and the config file."""

import os
import re
from typing import Annotated, Literal

from msgspec import Meta, Struct

from lastword.core.errors import LastwordError
from lastword.core.repetition.settings import RepetitionSetting
from lastword.core.spellings import advised, key_advice

DEFAULT_MODEL = "ibm-granite/granite-4.0-350m"
CHECK_BUDGET = 12_000
"""The output tokens that `lastword check` may spend."""

Positive = Annotated[int, Meta(ge=1)]
RunnerName = Literal["auto", "cpu", "torch"]
Precision = Literal["int8", "int4"]
LogFormat = Literal["text", "json"]
_WORDS: dict[str, str] = {}


def shaped(pattern: str, words: str) -> Meta:
    """A setting's pattern, and the words that stand for it in an error."""
    _WORDS[f"`str` matching regex {pattern!r}"] = words
    return Meta(pattern=pattern)


def in_words(problem: str) -> str:
    for pattern, words in _WORDS.items():
        problem = problem.replace(pattern, words)
    unknown = re.search(r"unknown field `(.*)`", problem)
    return advised(problem, key_advice(unknown[1])) if unknown else problem


class EngineSettings(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    runner: RunnerName = "auto"
    device: (
        Annotated[str, shaped(r"^(cpu|mps|cuda(:\d+)?)$", "cpu, mps, cuda or cuda:N")] | None
    ) = None
    """For the torch runner. By default, the best one present."""
    trust_remote_code: bool = False
    """Run the Python files that come with a model."""
    threads: Annotated[int, Meta(ge=1, le=1024)] | None = None
    """By default, the physical cores that this process may use."""
    max_batch: Annotated[int, Meta(ge=1, le=256)] = 64
    """Sequences that run at once."""
    kv_cache_mib: Positive | None = None
    """By default, models share a quarter of the memory; on a GPU, most of what it has free."""
    max_context: Annotated[int, Meta(ge=2)] | None = None
    """A cap on the tokens of a prompt and its reply together. By default, the model's own."""
    prefix_cache_tokens: Annotated[int, Meta(ge=0)] = 8192
    """The cache of past prompts grows to this. It also keeps what running sequences have freed."""
    speculation: bool = True
    draft: str | None = None
    """A smaller model with the same vocabulary, which drafts tokens for this one."""
    precision: Precision | None = None
    """On the CPU runner, for weights that the files hold as floats. By default, int8."""
    adapter: str | None = None
    """A PEFT LoRA's folder or Hugging Face id, to be merged into the weights."""
    format: str | None = None
    chat_template: str | None = None
    """A file to use in place of the model's own template."""
    describe_schemas: bool = True
    """Show the model the descriptions in an answer's schema."""
    instruction_set: str | None = None
    repetition_detection: RepetitionSetting = None

    # For requests that do not set their own. These go before the model's generation config.
    temperature: Annotated[float, Meta(ge=0, le=100)] | None = None
    top_k: Annotated[int, Meta(ge=0, le=1 << 30)] | None = None
    top_p: Annotated[float, Meta(ge=0, le=1)] | None = None
    min_p: Annotated[float, Meta(ge=0, le=1)] | None = None
    presence_penalty: Annotated[float, Meta(ge=-2, le=2)] | None = None
    frequency_penalty: Annotated[float, Meta(ge=-2, le=2)] | None = None
    repetition_penalty: Annotated[float, Meta(ge=0.01, le=100)] | None = None


Seconds = Annotated[float, Meta(gt=0)]
Url = Annotated[str, shaped(r"^https?://[^/\s]+\S*$", "a URL that starts with http:// or https://")]

HeaderName = Annotated[str, shaped(r"^[A-Za-z0-9_.-]+\Z", "a header's name")]
HeaderValue = Annotated[str, shaped(r"^[^\x00-\x1f\x7f]*\Z", "text on one line")]


class Tls(Struct, frozen=True, forbid_unknown_fields=True):
    """For connections that we make. Without it, the system's roots are trusted."""

    ca_path: str | None = None
    cert_path: str | None = None
    key_path: str | None = None
    insecure: bool = False


class Policy(Struct, frozen=True, forbid_unknown_fields=True):
    """Detectors that run on every request to a model."""

    input: tuple[str, ...] = ()
    output: tuple[str, ...] = ()

    def joined(self, other: "Policy") -> "Policy":
        inputs, outputs = self.input + other.input, self.output + other.output
        return Policy(tuple(dict.fromkeys(inputs)), tuple(dict.fromkeys(outputs)))


class UpstreamSettings(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    upstream: Url | Annotated[list[Url], Meta(min_length=1)]
    """A base URL that ends in /v1, or one for each replica."""
    protocol: Literal["chat", "messages"] = "chat"
    server: str | None = None
    """Its kind. By default, that is found out."""
    model: str | None = None
    """The upstream's name for the model, if it is not ours."""
    api_key_env: str | None = None
    headers: dict[HeaderName, HeaderValue] = {}
    headers_env: dict[HeaderName, str] = {}
    """Headers whose values are in these variables."""
    tls: Tls | None = None
    health_url: Url | None = None
    """Where `/health` is, if not at the base URL's root."""
    detectors: Policy = Policy()
    fallback: tuple[str, ...] = ()
    resume: bool = True
    """Let another replica go on with a reply whose own has died."""
    format: str | None = None
    """Only for an upstream that leaves markers in its text."""
    reasoning_starts_open: bool = False
    forward_stops: bool = False
    trust_finish_reason: bool = False
    repetition_detection: RepetitionSetting = None
    default_max_tokens: Positive = 8192
    """Messages needs a limit, even if the caller gave none."""
    connect_seconds: Seconds = 5
    silence_seconds: Seconds = 300
    rest_seconds: Seconds = 5
    """How long a replica that failed is tried last."""

    @property
    def urls(self) -> list[str]:
        return [self.upstream] if isinstance(self.upstream, str) else self.upstream

    def extra_headers(self) -> dict[str, str]:
        hidden = {
            name: secret(variable, f"headers_env.{name}") or ""
            for name, variable in self.headers_env.items()
        }
        return {name.lower(): value for name, value in (self.headers | hidden).items()}


def secret(variable: str | None, key: str) -> str | None:
    if variable and not os.environ.get(variable, "").strip():
        # The key itself is often given here by mistake.
        named = variable if re.fullmatch(r"[A-Z][A-Z0-9_]*", variable) else "a variable"
        raise LastwordError(f"in the settings, {key} names {named}, which is not set")
    return os.environ[variable].strip() if variable else None
