"""Whether spans are exported. OpenTelemetry is imported only if they are."""

import os
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

from lastword import logs
from lastword.backends.request_log import RequestRecord
from lastword.core.request import Request
from lastword.server.visit import Visit


class Tracer:
    """This one exports nothing."""

    def span(
        self, visit: Visit, request: Request
    ) -> AbstractContextManager[Callable[[RequestRecord], None]]:
        """Lasts for one generation, and gives an observer of its reply."""
        return nullcontext(lambda _: None)

    async def close(self) -> None:
        pass


def configured_tracer() -> Tracer:
    """A platform may set these variables for every program, so what is amiss is only a warning."""
    is_turned_off = (
        os.environ.get("OTEL_SDK_DISABLED", "").lower() == "true"
        or os.environ.get("OTEL_TRACES_EXPORTER") == "none"
    )
    if is_turned_off or not _exporter_setting("ENDPOINT"):
        return Tracer()
    if _exporter_setting("PROTOCOL") == "grpc":
        logs.warning("no spans are exported", why="the protocol must be http/protobuf, not grpc")
        return Tracer()
    try:
        from lastword.server.otel import OtelTracer
    except ImportError:
        logs.warning("no spans are exported", why="install the extra: pip install '.[otel]'")
        return Tracer()
    return OtelTracer()


def _exporter_setting(name: str) -> str | None:
    for_traces = os.environ.get(f"OTEL_EXPORTER_OTLP_TRACES_{name}")
    return for_traces or os.environ.get(f"OTEL_EXPORTER_OTLP_{name}")
