"""How detectors are configured."""

from typing import Annotated, Literal, TypeAlias

from msgspec import Meta, Struct

from lastword.settings import Positive, Seconds, Tls, Url

Action: TypeAlias = Literal["report", "redact", "block"]
ACTIONS: tuple[Action, ...] = ("report", "redact", "block")
"""Weakest first."""
ChunkerName: TypeAlias = Literal["sentence", "whole"]
DetectorType: TypeAlias = Literal[
    "text_contents", "text_chat", "text_context_doc", "text_generation"
]
Entity: TypeAlias = Literal["email", "phone", "card", "iban", "ip_address"]
Names = Annotated[list[Annotated[str, Meta(pattern=r"\S")]], Meta(min_length=1)]


class _Detector(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True, tag_field="kind"):
    action: Action = "report"
    threshold: Annotated[float, Meta(ge=0, le=1)] = 0.5


class _Slow(_Detector, frozen=True, kw_only=True):
    chunker: ChunkerName = "sentence"
    max_chunk: Annotated[int, Meta(ge=16)] = 1000
    timeout_seconds: Seconds = 30
    fail_open: bool = False


class WordsSettings(_Detector, frozen=True, kw_only=True, tag="words"):
    words: Names


class RegexSettings(_Detector, frozen=True, kw_only=True, tag="regex"):
    pattern: str
    max_match: Positive | None = None
    chunker: ChunkerName | None = None
    max_chunk: Annotated[int, Meta(ge=16)] = 1000


class PiiSettings(_Detector, frozen=True, kw_only=True, tag="pii"):
    entities: Annotated[list[Entity], Meta(min_length=1)] | None = None


class SecretsSettings(_Detector, frozen=True, kw_only=True, tag="secrets"):
    pass


class ModelSettings(_Slow, frozen=True, kw_only=True, tag="model"):
    source: str
    labels: Names | None = None
    """Those that flag text. By default, any entity; or for a classifier, any but its first label."""


class RemoteSettings(_Slow, frozen=True, kw_only=True, tag="remote"):
    url: Url
    type: DetectorType = "text_contents"
    health_url: Url | None = None
    api_key_env: str | None = None
    tls: Tls | None = None
    concurrency: Positive = 5
    """Requests that one of ours has open to it at once."""


DetectorSettings: TypeAlias = (
    WordsSettings | RegexSettings | PiiSettings | SecretsSettings | ModelSettings | RemoteSettings
)
