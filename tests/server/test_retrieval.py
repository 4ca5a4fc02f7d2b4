"""`/v1/embeddings` and `/v1/rerank`, for local models and upstreams."""

import asyncio
import logging

import numpy as np
import pytest
from aiohttp import web

from lastword.backends.registry import Entry, Registry
from lastword.settings import Policy
from tests.support.serving import HI, serving

EMBED, RERANK = "/v1/embeddings", "/v1/rerank"
LONG = "word " * 600
DOCUMENTS = [
    "Pears ripen in autumn.",
    {"text": "Oslo is the capital of Norway."},
    "Norway is cold.",
]
QUERY = {"model": "rerank", "query": "What is Norway's capital?", "documents": DOCUMENTS}


def vectors(server, texts, **options):
    reply = server.openai.embeddings.create(model="embed", input=texts, **options)
    assert [each.index for each in reply.data] == list(range(len(reply.data)))
    return np.array([each.embedding for each in reply.data], np.float32)


@pytest.fixture(params=["local", "gateway"])
def server(request, retrieval, stack):
    if request.param == "local":
        return retrieval
    return stack.enter_context(serving(models={"*": {"upstream": f"{retrieval.url}/v1"}}))


def test_every_form_of_a_request_gives_the_same_vector(server, retrieval):
    expected = vectors(server, ["Oslo is a city.", "Hi"])
    assert np.linalg.norm(expected, axis=1) == pytest.approx([1, 1])
    ids = retrieval.call("/tokenize", {"model": "embed", "prompt": "Hi"})[1]["tokens"]
    framing = {"extra_body": {"add_special_tokens": True, "dimensions": None}}
    forms = ("Hi", {"encoding_format": "float"}), (ids, {}), ([ids], {}), (ids[1:-1], framing)
    for given, options in forms:
        assert np.array_equal(vectors(server, given, **options), expected[1:])
    short = expected[1, :64] / np.linalg.norm(expected[1, :64])
    assert vectors(server, "Hi", dimensions=64)[0] == pytest.approx(short, abs=1e-6)


def test_documents_are_ranked_best_first(server):
    status, reply = server.call(RERANK, QUERY | {"top_n": 2})
    best, second = reply["results"]
    assert (status, best["index"], best["document"], second["index"]) == (200, 1, DOCUMENTS[1], 2)
    assert 1 > best["relevance_score"] > 0.9 > second["relevance_score"] > 0
    assert reply["usage"]["total_tokens"] > 30
    _, bare = server.call("/v2/rerank", QUERY | {"return_documents": False, "top_n": None})
    assert [set(each) for each in bare["results"]] == [{"index", "relevance_score"}] * 3


@pytest.mark.parametrize(
    ("path", "body", "param", "words"),
    [
        (EMBED, {"input": ["Hi", LONG]}, "input", "input[1]: it is too long: 602 tokens > 256"),
        (EMBED, {"input": "word " * 500_000}, "input", "input[0]: it is too long"),
        (EMBED, {"input": [[101, 102], [9906, 1917]]}, "input", "check_embedding_ctx_length"),
        (EMBED, {"input": [101, 2**31, 102]}, "input", "ids are 0 to 30521"),
        (EMBED, {"input": []}, "input", "empty"),
        (EMBED, {"input": ["a"] * 2049}, "input", "the limit is 2048"),
        (EMBED, {"input": "", "add_special_tokens": False}, "input", "no tokens"),
        (EMBED, {"input": "a", "dimensions": 385}, "dimensions", "384"),
        (EMBED, {"input": "a", "prompt_name": "poem"}, "prompt_name", "poem"),
        (EMBED, {"input": "a", "late_chunking": True}, "late_chunking", "not supported"),
        (EMBED, {"input": "a", "model": "rerank"}, "model", "cannot embed; it can rerank"),
        (RERANK, QUERY | {"documents": ["a", LONG]}, "documents", "documents[1]: with the query"),
        (RERANK, QUERY | {"query": LONG}, "query", "the query is too long"),
        (RERANK, QUERY | {"model": "embed"}, "model", "cannot rerank; it can embed"),
        ("/v1/chat/completions", {"messages": HI}, "model", "cannot generate; it can embed"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_refusal_names_its_cause(retrieval, path, body, param, words):
    status, reply = retrieval.call(path, {"model": "embed"} | body)
    assert (status, reply["error"]["param"]) == (400, param)
    assert words in reply["error"]["message"]


def test_a_model_that_generates_says_so(saying):
    status, reply = saying("a").call(EMBED, {"input": "a"})
    assert status == 400 and "cannot embed; it can generate" in reply["error"]["message"]


def test_models_that_generate_are_listed_first(retrieval, saying):
    models = {"embed": retrieval.backend["embed"], "chat": saying("a").backend}
    registry = Registry({name: Entry(model, Policy()) for name, model in models.items()})
    assert list(asyncio.run(registry.listed()).items()) == [("chat", 2048), ("embed", 256)]


def test_truncation_keeps_the_start(retrieval):
    expected = vectors(retrieval, "word " * 254)
    for leave in ({"truncate": True}, {"truncate": "END"}, {"truncate_prompt_tokens": -1}):
        assert np.array_equal(vectors(retrieval, LONG * 100, extra_body=leave), expected)
    for leave, tokens in (({"truncation": True}, 512), ({"max_tokens_per_doc": 5}, 1 + 5 + 3)):
        _, reply = retrieval.call(RERANK, QUERY | {"query": "word", "documents": [LONG]} | leave)
        assert reply["usage"]["total_tokens"] == tokens


def answering(*embeddings, **usage):
    data = [{"index": index, "embedding": each} for index, each in embeddings]
    return lambda: web.json_response({"data": data, "usage": usage})


def test_an_upstream_that_ignores_the_format_and_dimensions_is_put_right(gateway):
    server = gateway(answering((1, [0.0, 0.6, 0.8]), (0, [3, 4, 5])), model="theirs")
    options = {"dimensions": 2, "extra_body": {"task": "search"}}
    assert vectors(server, ["a", "b"], **options).tolist() == [[3, 4], [0, 1]]
    assert (server.upstream.body["model"], server.upstream.body["task"]) == ("theirs", "search")


@pytest.mark.parametrize(
    "embeddings",
    [[(0, [1])], [(0, [1]), (0, [1])], [(0, [1]), (1, [1, 2])], [(0, [1]), (1, [None])]],
)
def test_an_upstreams_broken_vectors_are_an_error(gateway, embeddings):
    assert gateway(answering(*embeddings)).call(EMBED, {"input": ["a", "b"]})[0] == 502


def test_another_replica_is_tried_but_never_another_model(upstream, stack):
    down, up = upstream(lambda: web.Response(status=503)), upstream(answering((0, [1.0])))
    models = {
        "embed": {"upstream": [down.url, up.url]},
        "lone": {"upstream": down.url, "fallback": ["embed"]},
    }
    server = stack.enter_context(serving(models=models))
    assert [vectors(server, text).tolist() for text in "abcd"] == [[[1]]] * 4
    assert server.call(EMBED, {"model": "lone", "input": "a"})[0] == 503


def test_llama_servers_500_for_a_long_text_is_the_callers_fault(gateway):
    error = {"message": "input (902 tokens) is too large to process. increase the physical batch"}
    server = gateway(lambda: web.json_response({"error": error}, status=500))
    status, reply = server.call(EMBED, {"input": "a"})
    assert (status, reply["error"]["code"]) == (400, "context_length_exceeded")


def test_ollama_is_told_not_to_shorten_a_text(gateway):
    server = gateway(answering((0, [2.0])), server="ollama")
    server.upstream.routes["/api/ps"] = {"models": []}
    server.upstream.routes["/api/embed"] = lambda body: {"embeddings": [[float(body["truncate"])]]}
    assert vectors(server, "a").tolist() == [[0]]
    assert vectors(server, "a", extra_body={"truncate": True}).tolist() == [[2]]


def test_input_detectors_see_every_text(gateway):
    address, results = "ada@example.org", {"results": [{"index": 0, "relevance_score": 1}]}
    config = {"detectors": {"hide": {"kind": "pii", "action": "redact"}}}
    server = gateway(lambda: web.json_response(results), config, detectors={"input": ["hide"]})
    body = {"query": address, "documents": [{"text": address, "title": address}], "new": address}
    status, reply = server.call(RERANK, body)
    assert status == 200 and address not in str(server.upstream.body)
    assert reply["results"][0]["document"] == {"text": "[REDACTED]"} and reply["detections"]
    blocking = {"detectors": {"input": {"hide": {"action": "block"}}}}
    status, reply = server.call(EMBED, {"input": ["a", address], **blocking})
    assert (status, reply["error"]["code"]) == (400, "content_filter")
    assert reply["error"]["message"].endswith("hide in input[1]")
    assert server.call(EMBED, {"input": [1, 2]})[0] == 400
    assert len(server.upstream.requests) == 1


def test_a_key_is_limited_counted_and_logged(upstream, stack, monkeypatch, caplog):
    monkeypatch.setenv("KEY", "dummy")
    caplog.set_level(logging.INFO, "lastword")
    table = {"upstream": upstream(answering((0, [1.0]), prompt_tokens=700)).url}
    key = {"key_env": "KEY", "models": ["embed"], "tokens_per_minute": 600}
    models = {"embed": table, "other": table}
    server = stack.enter_context(serving(models=models, key_tables={"indexer": key}))
    headers = {"x-api-key": "dummy"}
    names = ("other", "embed", "embed")
    statuses = [server.call(EMBED, {"model": n, "input": "a"}, headers)[0] for n in names]
    assert statuses == [403, 200, 429] and server.call(EMBED, {"input": "a"})[0] == 401
    assert server.metrics(headers)["key_tokens_total", "indexer", "prompt", "embed", EMBED] == 700
    assert "prompt_tokens=700" in caplog.text and "key=indexer" in caplog.text
