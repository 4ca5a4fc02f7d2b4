"""The playground at `/`. Its files are served as they are, with no build step."""

from functools import partial
from importlib.resources import files
from pathlib import PurePath

from aiohttp import web

from lastword.core.sentences import SENTENCES
from lastword.protocols.codec import encode

_NAMES = (
    *("page.css", "page.js", "api.js", "settings.js", "conversation.js", "reply.js", "dom.js"),
    *("message.js", "notes.js", "marks.js", "markdown.js", "vendor/markdown-it.min.js"),
)
_KINDS = {"": "text/html", ".css": "text/css", ".js": "text/javascript"}
FILES = {
    "/": (files(__name__) / "index.html").read_bytes(),
    "/sentences.js": b"export default %s;" % encode(SENTENCES),
    **{f"/{name}": (files(__name__) / name).read_bytes() for name in _NAMES},
}
_HEADERS = {
    # Should a reply ever be taken for markup, it could still run and load nothing.
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self';"
    " connect-src 'self'; img-src data:; base-uri 'none'; form-action 'none';"
    " frame-ancestors 'none'; require-trusted-types-for 'script'",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}


def routes() -> list[web.RouteDef]:
    async def send(path: str, _: web.Request) -> web.Response:
        kind = _KINDS[PurePath(path).suffix]
        return web.Response(body=FILES[path], content_type=kind, charset="utf-8", headers=_HEADERS)

    return [web.get(path, partial(send, path)) for path in FILES]
