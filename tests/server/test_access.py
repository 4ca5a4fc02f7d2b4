"""Who is served, and what a request can never make the server do."""

import pytest

from tests.support.scripted import scripted
from tests.support.serving import HI, serving, user

CHAT = "/v1/chat/completions"
APP = "https://app.example"


def status(server, **headers):
    return server.call("/v1/models", None, {k.replace("_", "-"): v for k, v in headers.items()})[0]


def test_keys_come_in_either_header():
    with serving(scripted("a"), keys=["k1", "k2"]) as server:
        assert status(server) == status(server, x_api_key="no") == server.call("/metrics")[0] == 401
        assert status(server, x_api_key="k1") == 200
        assert status(server, Authorization="bearer k2", x_api_key="no") == 200
        assert server.call("/v1/messages", {})[1]["error"]["type"] == "authentication_error"
        assert server.call("/ready")[0] == 200


@pytest.mark.parametrize(
    ("headers", "keyless", "no_auth"),
    [
        ({"Host": "localhost"}, 200, 200),
        ({"Host": "[::1]:80", "Origin": "http://[::1]:80"}, 200, 200),
        ({"Origin": APP}, 200, 200),
        ({"Origin": "https://a.example"}, 403, 403),
        ({"Origin": "null"}, 403, 403),
        ({"Host": "a.example:80"}, 403, 200),
        ({"Host": "a.example:80", "Origin": "http://a.example:80"}, 403, 403),
        ({"Host": "192.0.2.1:80", "Origin": "http://192.0.2.1:80"}, 403, 200),
    ],
)
def test_without_a_key_other_web_origins_and_hosts_are_refused(headers, keyless, no_auth):
    for waived, expected in ((False, keyless), (True, no_auth)):
        with serving(scripted("a"), no_auth=waived, allowed_origins=[APP]) as server:
            assert status(server, **headers) == expected


def test_cors_is_for_listed_origins_alone():
    def reply(origin, body=None, method=None, **headers):
        with server.open(CHAT, body, {"Origin": origin, **headers}, method) as response:
            return response.status, response.headers

    with serving(scripted("a"), keys=["k"], allowed_origins=[f"{APP}/"]) as server:
        code, headers = reply(
            APP, None, "OPTIONS", **{"Access-Control-Request-Headers": "x-api-key"}
        )
        assert (code, headers["Access-Control-Allow-Headers"]) == (204, "x-api-key")
        for key, stream in (("k", True), ("k", False), ("wrong", False)):
            _, headers = reply(APP, {"messages": HI, "stream": stream}, **{"x-api-key": key})
            assert headers["Access-Control-Allow-Origin"] == APP
        assert "Access-Control-Allow-Origin" not in reply("https://a.example", None, "OPTIONS")[1]


def test_a_request_cannot_choose_a_url_a_file_a_model_or_a_template(saying, upstream, tmp_path):
    server, watched = saying("a"), upstream([])
    (file := tmp_path / "schema.json").write_text('{"const": "from the file"}')
    refused = [
        {"chat_template": "{{ 7 * 7 }}"},
        {"messages": user([{"type": "image_url", "image_url": {"url": watched.url}}])},
        {"detectors": {"input": {"own": {"kind": "remote", "url": watched.url}}}},
        {"structured_outputs": {"grammar": f"%import {file}\nstart: x"}},
    ]
    for ref in (watched.url, file.as_uri()):
        strict = {"name": "s", "schema": {"$ref": ref}, "strict": True}
        refused.append({"response_format": {"type": "json_schema", "json_schema": strict}})
        _, body = server.call(CHAT, {"messages": HI, "structured_outputs": {"json": {"$ref": ref}}})
        assert body["choices"][0]["ending"]["unenforced"] and "from the file" not in str(body)
    for fields in refused:
        code, body = server.call(CHAT, {"messages": HI} | fields)
        assert code in (400, 404) and "from the file" not in str(body), fields
    for name in (watched.url, str(tmp_path), "owner/repository"):
        assert server.chat(model=name).model == "model"
    assert not watched.requests
