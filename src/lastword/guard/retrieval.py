"""Vectors or a ranking, for texts that have passed the input detectors."""

from typing import NamedTuple

from lastword.backends.model import Model
from lastword.backends.request_log import RequestRecord
from lastword.backends.retrieval import check_able, retrieve
from lastword.core.errors import RequestError
from lastword.core.events import Detections, Usage
from lastword.core.request import Request
from lastword.core.retrieval import Ranking, Vectors
from lastword.guard.catalog import Catalog
from lastword.guard.guard import Guard
from lastword.protocols.codec import Reader
from lastword.settings import Policy

_LISTED = 10


class Retrieved(NamedTuple):
    admitted: Request
    result: Vectors | Ranking
    detections: list[Detections]


async def guarded_retrieval(
    record: RequestRecord, reader: Reader, model: Model, catalog: Catalog, policy: Policy
) -> Retrieved:
    """There is no ending to say that a detector blocked the input, so that is an error."""
    request = record.request
    check_able(model, request)
    if request.envelope.detectors.output:
        raise RequestError("there is no output text for detectors to check", "detectors")
    guard = Guard(request, reader, model, catalog, policy)
    admitted = await guard.admit()
    record.add([*guard.input_detections])
    if admitted is None:
        raise _blocked(request, guard.input_detections)
    result = await retrieve(model, admitted)
    record.add([Usage(result.prompt_tokens)])
    return Retrieved(admitted, result, guard.input_detections)


def _blocked(request: Request, detections: list[Detections]) -> RequestError:
    """It names places and detectors, and quotes nothing that they found."""
    texts = request.input.texts_param
    flags = dict.fromkeys(
        f"{found.detector_id} in {found.field or f'{texts}[{event.message_index}]'}"
        for event in detections
        for found in event.results
    )
    message = f"a detector blocks this request. Flagged: {', '.join(list(flags)[:_LISTED])}"
    return RequestError(message, texts, code="content_filter")
