"""OpenTelemetry: a span for each generation, by the GenAI semantic conventions.

A span holds names, numbers and causes. It never holds a prompt, a reply, a stop sequence or an
error's message, which may quote any of them.
"""

import asyncio
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib.metadata import version
from typing import Any

from opentelemetry import trace
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from lastword.backends.request_log import RequestRecord
from lastword.core.errors import RequestError
from lastword.core.request import Request
from lastword.server.tracing import Tracer
from lastword.server.visit import Visit

_PROPAGATOR = TraceContextTextMapPropagator()
_FLUSH_SECONDS = 1.0
"""At shutdown, so that a receiver that is down does not hold the process."""
_SAMPLING = ("temperature", "top_p", "top_k", "presence_penalty", "frequency_penalty")


class OtelTracer(Tracer):
    """The standard `OTEL_` variables set its endpoint, headers, sampler and resource."""

    def __init__(self) -> None:
        resource = Resource.create()
        if _is_unnamed(resource):
            resource = resource.merge(Resource({"service.name": "lastword"}))
        self._provider = TracerProvider(resource=resource, shutdown_on_exit=False)
        self._provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
        self._tracer = self._provider.get_tracer("lastword", version("lastword"))

    @contextmanager
    def span(self, visit: Visit, request: Request) -> Iterator[Callable[[RequestRecord], None]]:
        """The visit's `traceparent` becomes this span's, so upstreams' spans are its children."""
        operation = "text_completion" if request.input.prompts else "chat"
        if request.task:
            operation = request.envelope.origin.protocol
        model = request.envelope.model[:200] or visit.model
        attributes = _request_attributes(request) | {
            "gen_ai.operation.name": operation,
            "gen_ai.provider.name": "lastword",
            "gen_ai.request.model": model,
            "http.route": visit.route,
            "lastword.key": visit.key.name or None,
            "lastword.id": request.envelope.id,
            "lastword.request_id": visit.caller_request_id,
        }
        parent = _PROPAGATOR.extract(visit.trace_headers)
        span = self._tracer.start_span(
            f"{operation} {model}", parent, trace.SpanKind.SERVER, _given(attributes)
        )
        _PROPAGATOR.inject(visit.trace_headers, trace.set_span_in_context(span))

        def fail(status: int) -> None:
            span.set_attribute("error.type", str(status))
            span.set_status(trace.StatusCode.ERROR)

        def observe(record: RequestRecord) -> None:
            span.set_attributes(_given(_reply_attributes(record)))
            if record.status:
                fail(record.status)

        try:
            yield observe
        except RequestError as refusal:
            fail(refusal.status)
            raise
        finally:
            span.end()

    async def close(self) -> None:
        """The SDK's own wait cannot be shortened, so it is left behind in a daemon thread."""
        closing = threading.Thread(target=self._provider.shutdown, daemon=True)
        closing.start()
        await asyncio.to_thread(closing.join, _FLUSH_SECONDS)


def _is_unnamed(resource: Resource) -> bool:
    return str(resource.attributes["service.name"]).startswith("unknown_service")


def _given(attributes: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in attributes.items() if value is not None}


def _request_attributes(request: Request) -> dict[str, Any]:
    generation, seed = request.generation, request.generation.sampling.seed
    fits_otlp = seed is not None and -(2**63) <= seed < 2**63
    return {
        **{f"gen_ai.request.{name}": getattr(generation.sampling, name) for name in _SAMPLING},
        "gen_ai.request.seed": seed if fits_otlp else None,
        "gen_ai.request.max_tokens": generation.max_tokens,
        "gen_ai.request.choice.count": generation.n if generation.n != 1 else None,
        "gen_ai.request.stream": request.delivery.stream or None,
        "gen_ai.output.type": "json" if request.answers_in_json else None,
    }


def _reply_attributes(record: RequestRecord) -> dict[str, Any]:
    usage, is_streamed = record.usage, record.request.delivery.stream
    return {
        "gen_ai.response.model": record.request.envelope.model[:200],
        "gen_ai.response.finish_reasons": [cause.value for cause in record.causes] or None,
        "gen_ai.response.time_to_first_chunk": record.first_seconds if is_streamed else None,
        "gen_ai.usage.input_tokens": usage.prompt_tokens,
        "gen_ai.usage.output_tokens": usage.completion_tokens,
        "gen_ai.usage.cache_read.input_tokens": usage.cached_tokens or None,
        "gen_ai.usage.reasoning.output_tokens": usage.reasoning_tokens or None,
    }
