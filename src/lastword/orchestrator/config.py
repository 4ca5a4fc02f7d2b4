"""The FMS Guardrails Orchestrator's config.yaml, as our own settings. Unknown keys are ignored."""

from pathlib import Path
from typing import Literal

import yaml
from msgspec import Struct

from lastword.backends.registry import ANY_NAME
from lastword.core.errors import LastwordError
from lastword.core.events import Json
from lastword.protocols.codec import checked

_FORWARDED_TOKEN = "x-forwarded-access-token"


class _Tls(Struct):
    cert_path: str | None = None
    key_path: str | None = None
    client_ca_cert_path: str | None = None
    insecure: bool | None = None


class _Service(Struct):
    hostname: str
    port: int | None = None
    path_prefix: str | None = None
    request_timeout: float | None = None
    tls: str | _Tls | None = None
    api_token: str | None = None

    @property
    def url(self) -> str:
        prefix = (self.path_prefix or "").strip("/")
        scheme = "http" if self.tls is None else "https"
        return f"{scheme}://{self.hostname}:{self.port or 8080}/{prefix}".rstrip("/")


class _Client(Struct):
    service: _Service
    health_service: _Service | None = None


class _Detector(_Client, kw_only=True):
    type: str
    chunker_id: str
    default_threshold: float


class _Chunker(Struct):
    type: Literal["sentence", "all"]


class _File(Struct):
    openai: _Client | None = None
    chat_generation: _Client | None = None
    chat_completions: _Client | None = None
    detectors: dict[str, Json] | None = None
    chunkers: dict[str, _Chunker] | None = None
    tls: dict[str, _Tls] | None = None
    passthrough_headers: list[str] | None = None
    rewrite_forwarded_access_header: bool | None = None
    detector_concurrent_requests: int | None = None

    def connection(self, service: _Service, key: str) -> Json:
        tls = (self.tls or {}).get(service.tls) if isinstance(service.tls, str) else service.tls
        if service.tls and not tls:
            raise LastwordError(f"in the settings, {key}.service.tls names nothing under tls")
        fields: Json = {"api_key_env": service.api_token}
        if tls:
            fields["tls"] = {
                "cert_path": tls.cert_path,
                "key_path": tls.key_path,
                "ca_path": tls.client_ca_cert_path,
                "insecure": bool(tls.insecure),
            }
        return fields

    def detector(self, name: str, table: Json) -> Json:
        key = f"detectors.{name}"
        detector = checked(table, _Detector, key)
        chunker = {"whole_doc_chunker": _Chunker("all"), **(self.chunkers or {})}.get(
            detector.chunker_id
        )
        if not chunker:
            raise LastwordError(f"in the settings, {key}.chunker_id names nothing under chunkers")
        return self.connection(detector.service, key) | {
            "kind": "remote",
            "type": detector.type,
            "url": detector.service.url,
            "health_url": detector.health_service and detector.health_service.url,
            "chunker": "sentence" if chunker.type == "sentence" else "whole",
            "threshold": detector.default_threshold,
            "timeout_seconds": detector.service.request_timeout or 600,
            "concurrency": self.detector_concurrent_requests or 5,
        }


def read_orchestrator_file(path: Path) -> Json:
    try:
        file = checked(yaml.safe_load(path.read_text(encoding="utf-8-sig")), _File)
    except (OSError, UnicodeDecodeError, yaml.YAMLError) as error:
        raise LastwordError(f"cannot read {path}: {error}") from None
    models = {}
    if client := file.openai or file.chat_generation or file.chat_completions:
        models[ANY_NAME] = file.connection(client.service, "openai") | {
            "upstream": f"{client.service.url}/v1",
            "health_url": client.health_service and client.health_service.url,
            "silence_seconds": client.service.request_timeout or 600,
        }
    return {
        "models": models,
        "detectors": {
            name: file.detector(name, table) for name, table in (file.detectors or {}).items()
        },
        "passthrough_headers": file.passthrough_headers or [],
        "bearer_header": _FORWARDED_TOKEN if file.rewrite_forwarded_access_header else None,
    }
