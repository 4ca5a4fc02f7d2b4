"""The orchestrator's `/info`, and its words for a service's health."""

import asyncio

from aiohttp import web

from lastword.backends.model import Health
from lastword.backends.registry import ANY_NAME
from lastword.core.events import Json
from lastword.server.deployment import DEPLOYMENT, MODELS
from lastword.server.exchange import json_response


async def info(http: web.Request) -> web.Response:
    models, detectors = http[MODELS].loaded, http[DEPLOYMENT].catalog.detectors
    checks = {"openai" if name == ANY_NAME else name: each.health for name, each in models.items()}
    checks |= {name: detector.health for name, detector in detectors.items()}
    results = await asyncio.gather(*(check() for check in checks.values()))
    return json_response({"services": dict(zip(checks, map(_body, results), strict=True))})


def _body(health: Health) -> Json:
    if health.status is None:
        return {"status": "UNKNOWN", "code": 500, "reason": "unreachable"}
    if health.is_good:
        return {"status": "HEALTHY"}
    return {"status": "UNHEALTHY" if health.status >= 500 else "UNKNOWN", "code": health.status}
