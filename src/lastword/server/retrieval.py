"""The routes for embeddings and reranking."""

from functools import partial

from aiohttp import web

from lastword.backends.request_log import recorded
from lastword.core.events import Json
from lastword.core.retrieval import Embed, Vectors
from lastword.guard.retrieval import Retrieved, guarded_retrieval
from lastword.protocols.codec import Reader
from lastword.protocols.detections import reply_fields
from lastword.protocols.retrieval import EMBEDDINGS, RERANK
from lastword.protocols.retrieval.reply import whole_reply
from lastword.server import metrics, replies
from lastword.server.admission import TICKET
from lastword.server.deployment import DEPLOYMENT, MODELS
from lastword.server.exchange import REQUEST_ID, json_response
from lastword.server.service import Service, addressed_body, reserve
from lastword.server.visit import VISIT

_BASE64_COPIES, _FLOAT_COPIES = 4, 12
"""How many times its own bytes a vector takes, with its text and the reply that holds that."""


def routes(service: Service) -> list[web.RouteDef]:
    readers = {"/v1/embeddings": EMBEDDINGS, "/v1/rerank": RERANK, "/v2/rerank": RERANK}
    return [web.post(path, partial(_answer, service, each)) for path, each in readers.items()]


async def _answer(service: Service, reader: Reader, http: web.Request) -> web.StreamResponse:
    """No fallback is tried: another model's vectors and scores cannot be compared with this one's."""
    visit, catalog = http[VISIT], http[DEPLOYMENT].catalog
    asked = reader.read(await addressed_body(http))
    with service.tracer.span(visit, asked) as traced:
        request = service.with_envelope(http, asked)
        await reserve(http, request)
        observer = metrics.Observer(visit.model, key=visit.key.name, route=visit.route)
        http[REQUEST_ID] = request.envelope.id
        charged = [visit.quota.count] if visit.quota else []
        with recorded(request, observer, traced, *charged, **visit.log_fields()) as record:
            async with http[MODELS].lease(request.envelope.model) as lease:
                done = await guarded_retrieval(record, reader, lease.model, catalog, lease.policy)
            http[TICKET].hold_reply(_reply_bytes(done))
    if http[TICKET].reply_bytes > replies.LARGE_BYTES:
        if visit.quota:
            await visit.quota.settle()
        return await replies.send_large(http, partial(_body, done), {})
    return json_response(_body(done))


def _body(done: Retrieved) -> Json:
    return whole_reply(done.admitted, done.result) | reply_fields(done.detections)


def _reply_bytes(done: Retrieved) -> int:
    """A ranking holds little but its documents, which were charged as they came in."""
    task = done.admitted.task
    if not (isinstance(done.result, Vectors) and isinstance(task, Embed)):
        return 0
    return sum(map(len, done.result.rows)) * (_BASE64_COPIES if task.as_base64 else _FLOAT_COPIES)
