"""Real servers on loopback, and ways to ask them."""

import asyncio
import json
import threading
import time
import urllib.error
import urllib.request
from collections import Counter
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager

import anthropic
import openai
import pytest
from aiohttp import web
from openai.lib.streaming.chat import ChatCompletionStreamState
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from openai.types.responses import Response, ResponseStreamEvent
from prometheus_client.parser import text_string_to_metric_families
from pydantic import TypeAdapter

from lastword.backends.registry import Entry, Registry
from lastword.orchestrator.routes import EXTENSION
from lastword.protocols.codec import checked
from lastword.server.access import Access
from lastword.server.app import make_app
from lastword.server.config import Config
from lastword.server.keys import named_keys, plain_keys
from lastword.server.listener import listening
from lastword.server.models import registry_of
from lastword.settings import Policy

HI = [{"role": "user", "content": "Hi"}]


def user(text):
    return [{"role": "user", "content": text}]


def tool(name, properties=None, **more):
    schema = {"type": "object", "properties": properties or {}, "required": list(properties or ())}
    return {"type": "function", "function": {"name": name, "parameters": schema, **more}}


def parse_metrics(text):
    samples = (each for family in text_string_to_metric_families(text) for each in family.samples)
    return Counter(
        {(s.name.removeprefix("lastword_"), *s.labels.values()): s.value for s in samples}
    )


def eventually(condition, seconds=5):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.005)


@contextmanager
def in_thread(enter):
    """Keep an asynchronous context open on a loop of its own."""
    loop, stack = asyncio.new_event_loop(), AsyncExitStack()
    thread = threading.Thread(target=loop.run_forever, daemon=True)
    thread.start()
    try:
        yield asyncio.run_coroutine_threadsafe(stack.enter_async_context(enter), loop).result()
    finally:
        asyncio.run_coroutine_threadsafe(stack.aclose(), loop).result()
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()


@asynccontextmanager
async def hosted(app, tls=None):
    """Gives the URL of a scripted server."""
    runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=0.1)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0, ssl_context=tls).start()
    yield f"http://127.0.0.1:{runner.addresses[0][1]}"
    await runner.cleanup()


@contextmanager
def serving(backend=None, keys=(), policy=None, no_auth=False, key_tables=None, **config):
    """Serves a backend, some by name, or else the config's own models."""
    config = checked(config | {"port": 0, "keys": key_tables or {}}, Config)
    backends = backend if isinstance(backend, dict) else {"model": backend}
    enforced = checked(policy or {}, Policy)
    entries = {name: Entry(model, enforced) for name, model in backends.items()}
    registry = Registry(entries) if backend else registry_of(config)
    named = named_keys(config.keys, registry.names)
    access = Access([*plain_keys(keys), *named], config.allowed_origins, no_auth=no_auth)
    app = make_app(registry, config, access, [EXTENSION])
    with in_thread(listening(app, config)) as url:
        server = Server(url, backend)
        server.app = app
        with server.openai, server.anthropic:
            yield server


class Server:
    def __init__(self, url, backend=None):
        self.url, self.backend = url, backend
        self.openai = openai.OpenAI(base_url=f"{url}/v1", api_key="dummy", max_retries=0)
        self.anthropic = anthropic.Anthropic(base_url=url, api_key="dummy", max_retries=0)

    def open(self, path, body=None, headers=None, method=None):
        data = body if isinstance(body, bytes | None) else json.dumps(body).encode()
        headers = {"Content-Type": "application/json", **(headers or {})}
        try:
            request = urllib.request.Request(self.url + path, data, headers, method=method)
            return urllib.request.urlopen(request)
        except urllib.error.HTTPError as error:
            return error

    def call(self, path, body=None, headers=None, method=None):
        with self.open(path, body, headers, method) as response:
            return response.status, json.load(response)

    def metrics(self, headers=None):
        """Each value, by the metric's short name and then its labels' values."""
        with self.open("/metrics", None, headers) as response:
            return parse_metrics(response.read().decode())

    def frames(self, path, body):
        """The data of each server-sent event."""
        with self.open(path, {**body, "stream": True}, {"x-api-key": "dummy"}) as response:
            assert response.status == 200, response.read()
            lines = response.read().decode().split("\n")
        data = [line[6:] for line in lines if line.startswith("data: ")]
        return [item if item == "[DONE]" else json.loads(item) for item in data]

    def chat(self, messages=HI, *, model="model", **options):
        """Ask both ways through the SDK, check that they agree, and return the whole reply."""
        create = self.openai.chat.completions.create
        whole = create(model=model, messages=messages, extra_body=options)
        ChatCompletion.model_validate(whole.to_dict())
        state = ChatCompletionStreamState()
        streaming = {"stream": True, "stream_options": {"include_usage": True}}
        endings = {}
        for chunk in create(model=model, messages=messages, extra_body=options, **streaming):
            ChatCompletionChunk.model_validate(chunk.to_dict())
            state.handle_chunk(chunk)
            for choice in chunk.choices:
                assert choice.index not in endings, "a chunk came after the finish"
                if choice.finish_reason:
                    endings[choice.index] = (
                        choice.finish_reason,
                        choice.stop_reason,
                        choice.ending,
                    )
        streamed = state.current_completion_snapshot
        for one, other in zip(streamed.choices, whole.choices, strict=True):
            assert _gist(one) == _gist(other)
            assert _logprobs(one) == self._close_to(_logprobs(other))
        assert endings == {
            c.index: (c.finish_reason, c.stop_reason, c.ending) for c in whole.choices
        }
        assert _counts(streamed.usage) == _counts(whole.usage)
        return whole

    def choice(self, messages=HI, **options):
        return self.chat(messages, **options).choices[0]

    def complete(self, prompt, **options):
        create = self.openai.completions.create
        whole = create(model="model", prompt=prompt, extra_body=options)
        chunks = create(model="model", prompt=prompt, extra_body=options, stream=True)
        parts = [choice for chunk in chunks for choice in chunk.choices]
        for choice in whole.choices:
            own = [part for part in parts if part.index == choice.index]
            assert "".join(part.text for part in own) == choice.text
            assert [part.finish_reason for part in own if part.finish_reason] == [
                choice.finish_reason
            ]
            for field in ("tokens", "token_logprobs", "text_offset") if choice.logprobs else ():
                streamed = [
                    x for part in own if part.logprobs for x in getattr(part.logprobs, field)
                ]
                assert streamed == self._close_to(getattr(choice.logprobs, field))
        return whole

    def _close_to(self, values):
        """On torch, a warm cache changes the shape of a step, and so a logit's last bits."""
        engine = getattr(self.backend, "engine", None)
        inexact = engine and "torch" in type(engine.runner).__module__
        return pytest.approx(values, abs=1e-3) if inexact else values

    def message(self, messages=HI, *, model="model", max_tokens=999, **options):
        """The same for Messages. A cut call is in the stream, but cannot be in a whole reply."""
        asked = {
            "model": model,
            "messages": messages,
            "max_tokens": max_tokens,
            "extra_body": options,
        }
        whole = self.anthropic.messages.create(**asked)
        anthropic.types.Message.model_validate(whole.to_dict())
        with self.anthropic.messages.stream(**asked) as stream:
            streamed = stream.get_final_message()
        for event in self.frames("/v1/messages", {**asked.pop("extra_body"), **asked}):
            if event["type"] != "ping":
                _MESSAGE_EVENT.validate_python(event)
        blocks = [[_without_ids(b.to_dict()) for b in m.content] for m in (whole, streamed)]
        cut = whole.stop_reason == "max_tokens" and blocks[1][-1:] and "input" in blocks[1][-1]
        assert blocks[0] == blocks[1] or (cut and blocks[0] == blocks[1][:-1])
        assert (whole.stop_reason, whole.stop_sequence) == (
            streamed.stop_reason,
            streamed.stop_sequence,
        )
        assert whole.usage.output_tokens == streamed.usage.output_tokens
        return whole

    def response(self, text="Hi", *, model="model", **options):
        asked = {"model": model, "input": text, "extra_body": options}
        whole = self.openai.responses.create(**asked)
        Response.model_validate(whole.to_dict())
        with self.openai.responses.stream(**asked) as stream:
            *_, last = stream
        events = self.frames("/v1/responses", {"model": model, "input": text, **options})
        assert [_RESPONSE_EVENT.validate_python(e).sequence_number for e in events] == [
            *range(len(events))
        ]
        assert last.type == events[-1]["type"] == f"response.{whole.status}"
        done = [event["item"] for event in events if event["type"] == "response.output_item.done"]
        assert done == events[-1]["response"]["output"]
        assert _without_ids(done) == _without_ids(whole.to_dict()["output"])
        assert last.response.usage.output_tokens == whole.usage.output_tokens
        return whole


_MESSAGE_EVENT = TypeAdapter(anthropic.types.RawMessageStreamEvent)
_RESPONSE_EVENT = TypeAdapter(ResponseStreamEvent)


def _without_ids(value):
    if isinstance(value, list):
        return list(map(_without_ids, value))
    return {k: v for k, v in value.items() if k not in ("id", "call_id") and v is not None}


def reasoning_of(choice):
    return getattr(choice.message, "reasoning_content", None) or ""


def calls_of(choice):
    return [(c.function.name, c.function.arguments) for c in choice.message.tool_calls or ()]


def _gist(choice):
    return choice.message.content or "", reasoning_of(choice), calls_of(choice)


def _logprobs(choice):
    entries = choice.logprobs.content if choice.logprobs else []
    listed = [each for entry in entries for each in (entry, *entry.top_logprobs)]
    return [value for each in listed for value in (each.token, str(each.bytes), each.logprob)]


def _counts(usage):
    return usage.prompt_tokens, usage.completion_tokens, usage.completion_tokens_details
