"""Background responses through OpenAI's SDK: in one process, and across several with Redis."""

import json
import signal
import threading
import time
from itertools import islice

import openai
import pytest
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter
from redis import Redis

from lastword.core.errors import RequestError
from lastword.server import exchange
from lastword.server.background import event_log, run
from tests.support.commands import LASTWORD, log_until, served
from tests.support.serving import eventually, serving
from tests.support.upstreams import call, chat_reply, delta

RESPONSES = "/v1/responses"
ASK = {"model": "model", "input": "Hi", "background": True}
ENDLESS = [delta("It began."), 30]
REPLY = [delta(reasoning="Hm."), 0.05, delta("One, "), 0.05, delta("two."), 0.05]
REPLY += [call("{}", "f", index=0), *chat_reply(finish="tool_calls")]
EVENT = TypeAdapter(ResponseStreamEvent)


class Gate:
    """A reply whose second half waits until the test lets it come."""

    def __init__(self):
        self.opened = threading.Event()

    def __iter__(self):
        yield delta("It began. ")
        while not self.opened.is_set():
            yield 0.01
        yield from chat_reply("It ended.")


@pytest.fixture(params=["one server", "two with Redis"])
def pair(request, stack, upstream):
    """Starts the server that generates, and the one that is asked afterwards."""

    def start(reply, table=None, **config):
        behind = upstream(reply)
        config["models"] = {"model": {"upstream": behind.url, **(table or {})}}
        is_shared = request.param == "two with Redis"
        config |= request.getfixturevalue("redis").config if is_shared else {}
        one = stack.enter_context(serving(**config))
        two = stack.enter_context(serving(**config)) if is_shared else one
        one.upstream = behind
        return one, two

    return start


def events(server, response_id, **options):
    stream = server.openai.responses.retrieve(response_id, stream=True, **options)
    return [event.to_dict() for event in stream]


def ended(server, response_id):
    retrieve = server.openai.responses.retrieve
    eventually(lambda: retrieve(response_id).status not in ("queued", "in_progress"))
    return retrieve(response_id)


def begun(server, **fields):
    """The id of a response that has sent some text. Its connection is then dropped."""
    with server.openai.responses.create(**ASK | fields, stream=True) as stream:
        response_id = next(stream).response.id
        next(event for event in stream if event.type == "response.output_text.delta")
    return response_id


def test_a_response_is_polled_until_it_ends_and_can_then_be_continued(pair):
    gate = Gate()
    one, two = pair(gate)
    made = one.openai.responses.create(**ASK)
    Response.model_validate(made.to_dict())
    assert (made.status, made.background, made.output) == ("queued", True, [])
    eventually(lambda: two.openai.responses.retrieve(made.id).status == "in_progress")
    follow = {"model": "model", "input": "More", "previous_response_id": made.id}
    with pytest.raises(openai.BadRequestError, match="in_progress"):
        two.openai.responses.create(**follow)
    gate.opened.set()
    whole = ended(two, made.id)
    assert (whole.status, whole.output_text) == ("completed", "It began. It ended.")
    assert two.openai.responses.cancel(made.id) == whole
    assert events(two, made.id)[-1]["response"] == whole.to_dict()
    two.openai.responses.create(**follow)
    assert [m["content"] for m in one.upstream.body["messages"]] == [
        "Hi",
        whole.output_text,
        "More",
    ]


def test_a_stream_that_is_dropped_at_every_event_resumes_to_the_undropped_one(pair):
    servers = pair(REPLY)
    with servers[0].openai.responses.create(**ASK, stream=True) as stream:
        pieced = [next(stream).to_dict()]
    response_id = pieced[0]["response"]["id"]
    while pieced[-1]["type"] != "response.completed":
        retrieve = servers[len(pieced) % 2].openai.responses.retrieve
        with retrieve(response_id, stream=True, starting_after=len(pieced) - 1) as stream:
            pieced += [event.to_dict() for event in islice(stream, 1)]
    assert pieced == events(servers[1], response_id)
    assert [EVENT.validate_python(e).sequence_number for e in pieced] == [*range(len(pieced))]
    for after in range(len(pieced) + 1):
        assert events(servers[1], response_id, starting_after=after) == pieced[after + 1 :]

    plain = servers[0].frames(RESPONSES, ASK | {"background": False})
    gist = [[(e["type"], e.get("delta")) for e in each] for each in (pieced, plain)]
    assert gist[0].pop(1) == ("response.queued", None) and gist[0] == gist[1]
    with servers[1].openai.responses.stream(response_id=response_id, starting_after=5) as helper:
        assert helper.get_final_response().output_text == "One, two."


def test_cancelling_stops_the_work_and_keeps_what_was_written(pair):
    one, two = pair(ENDLESS)
    response_id = begun(one)
    with one.openai.responses.retrieve(response_id, stream=True) as watching:
        cancelled = two.openai.responses.cancel(response_id)
        *_, last = watching
    assert (cancelled.status, cancelled.output_text) == ("cancelled", "It began.")
    assert cancelled.usage.output_tokens and cancelled.output[0].status == "incomplete"
    assert (last.type, last.response.to_dict()) == ("response.incomplete", cancelled.to_dict())
    assert two.openai.responses.cancel(response_id) == ended(one, response_id) == cancelled
    eventually(lambda: not one.upstream.open)


def test_deleting_a_running_response_cancels_it_and_leaves_nothing(pair, request):
    one, two = pair(ENDLESS)
    response_id = begun(one)
    two.openai.responses.delete(response_id)
    for path in (response_id, f"{response_id}?stream=true"):
        assert one.call(f"{RESPONSES}/{path}")[0] == 404
    eventually(lambda: not one.upstream.open)
    if one is not two:
        assert b"began" not in all_of(request.getfixturevalue("redis"))


def all_of(redis):
    with Redis.from_url(redis.config["redis"]) as client:
        return b"".join(value for key in client.scan_iter() for value in client.hvals(key))


def test_a_response_belongs_to_its_key_and_holds_that_keys_seat_and_tokens(pair, monkeypatch):
    monkeypatch.setenv("TEAM_KEY", "dummy")
    limits = {"key_env": "TEAM_KEY", "concurrent_requests": 1, "tokens_per_minute": 100}
    one, two = pair([delta("x" * 1600), 30], keys=["other"], key_tables={"team": limits})
    response_id = begun(one)
    path, other = f"{RESPONSES}/{response_id}", {"x-api-key": "other"}
    for asked in ((path, None), (f"{path}?stream=true", None), (f"{path}/cancel", {})):
        assert two.call(*asked, other)[0] == 404
    assert two.call(path, None, other, "DELETE")[0] == 404
    with pytest.raises(openai.RateLimitError, match="concurrent_requests"):
        two.openai.responses.create(**ASK)
    assert two.openai.responses.cancel(response_id).status == "cancelled"
    with pytest.raises(openai.RateLimitError, match="tokens_per_minute"):
        two.openai.responses.create(**ASK)


def test_running_responses_leave_room_to_read_and_cancel_them(gateway):
    server = gateway(ENDLESS, {"limits": {"open_requests": 4}, "drain_seconds": 0})
    first, second = (server.call(RESPONSES, ASK)[1]["id"] for _ in range(2))
    assert server.call(RESPONSES, ASK)[0] == 429
    assert server.call(f"{RESPONSES}/{first}")[0] == 200
    assert server.call(f"{RESPONSES}/{second}/cancel", {})[1]["status"] == "cancelled"
    assert server.call(RESPONSES, ASK)[0] == 200


@pytest.mark.parametrize(("action", "delay"), [("redact", 0), ("redact", 0.6), ("block", 0)])
def test_only_what_the_guard_let_through_is_ever_stored(gateway, detector, redis, action, delay):
    remote = {"kind": "remote", "url": detector(delay=delay).url, "action": action}
    config = {"detectors": {"d": remote}, **redis.config}
    policy = {"input": ["d"], "output": ["d"]}
    server = gateway(chat_reply("A man", "go fell."), config, detectors=policy)
    asked = {"input": "A mango?", "instructions": "Say mango.", "metadata": {"a": "mango"}}
    made = server.openai.responses.create(**ASK | asked)
    sent = events(server, made.id)
    assert "mango" not in json.dumps([made.to_dict(), sent]) and b"mango" not in all_of(redis)
    last = Response.model_validate(sent[-1]["response"])
    if action == "redact":
        assert (last.output_text, last.instructions) == ("A [REDACTED] fell.", "Say [REDACTED].")
    else:
        assert last.incomplete_details.reason == "content_filter" and not server.upstream.requests


def test_an_early_refusal_is_an_http_error(saying, monkeypatch):
    monkeypatch.setattr(run, "_ACCEPT_SECONDS", 30)
    with pytest.raises(openai.BadRequestError, match="too long"):
        saying("a", context=16).openai.responses.create(**ASK | {"input": "Hi" * 20})


def test_a_later_failure_is_a_failed_response(pair):
    one, two = pair([delta("It began."), 0.05])
    failed = ended(two, one.openai.responses.create(**ASK).id)
    assert (failed.status, failed.error.code) == ("failed", "server_error")
    assert events(two, failed.id)[-1]["type"] == "response.failed"


def test_a_silent_model_delays_no_answer_and_its_stream_is_kept_alive(gateway, monkeypatch):
    monkeypatch.setattr(exchange, "KEEP_ALIVE_SECONDS", 0.1)
    server = gateway([30])
    with server.openai.responses.create(**ASK, stream=True) as stream:
        first, *more = islice(stream, 3)
    assert [event.type for event in more] == ["response.queued"] * 2
    assert server.openai.responses.cancel(first.response.id).status == "cancelled"


def test_what_cannot_be_done_is_refused_by_name(gateway):
    server = gateway(chat_reply("a"))
    plain = server.call(RESPONSES, {"input": "Hi"})[1]["id"]
    for path, body, param in (
        ("", ASK | {"store": False}, "store"),
        ("", ASK | {"background": "yes"}, "background"),
        (f"/{plain}?stream=true", None, "stream"),
        (f"/{plain}?stream=true&starting_after=x", None, "starting_after"),
        (f"/{plain}/cancel", {}, None),
    ):
        status, reply = server.call(RESPONSES + path, body)
        assert (status, reply["error"]["param"]) == (400, param)
    assert server.call(f"{RESPONSES}/no%20such/cancel", {})[0] == 404


def test_the_oldest_events_give_way_and_are_never_skipped_in_silence(gateway):
    texts = [each for n in range(6) for each in (*[delta(f"{n}")] * 1200, 0.06)]
    config = {"responses": {"mib": 1}}
    server = gateway([*texts, *chat_reply()], config, repetition_detection=False)
    whole = ended(server, server.openai.responses.create(**ASK).id)
    assert len(whole.output_text) == 7200
    assert events(server, whole.id, starting_after=7000)[-1]["type"] == "response.completed"
    with pytest.raises(openai.NotFoundError, match="evicted"):
        events(server, whole.id)


def test_a_write_that_fails_after_it_has_happened_disturbs_no_reader(gateway, monkeypatch):
    put_chunk, failed = event_log.EventLog.put_chunk, set()

    async def timing_out_once(log, index, chunk):
        await put_chunk(log, index, chunk)
        if index not in failed:
            failed.add(index)
            raise RequestError("no answer", status=503)

    monkeypatch.setattr(event_log.EventLog, "put_chunk", timing_out_once)
    server = gateway([delta("a"), 0.1, delta("b"), 0.1, *chat_reply("c")])
    sent = server.frames(RESPONSES, ASK)
    assert [event["sequence_number"] for event in sent] == [*range(len(sent))]
    assert [event["delta"] for event in sent if "delta" in event] == ["a", "b", "c"]


def test_a_response_outlives_a_reload_and_fails_at_shutdown(tmp_path, upstream, redis, gateway):
    gate, path = Gate(), tmp_path / "c.toml"
    behind = upstream(gate)
    start = f'drain_seconds = 0\nredis = "{redis.config["redis"]}"\n[models.m]\nupstream = '
    path.write_text(f'{start}"{behind.url}"')
    with served("--config", path) as server:
        before = begun(server)
        path.write_text(f'{start}"{upstream(ENDLESS).url}"')
        server.process.send_signal(signal.SIGHUP)
        log_until(server, "reloaded")
        gate.opened.set()
        assert ended(server, before).output_text == "It began. It ended."
        after = begun(server)
    stopped = gateway([], redis.config).openai.responses.retrieve(after)
    assert (stopped.status, stopped.output_text) == ("failed", "It began.")


@pytest.mark.parametrize("fate", [signal.SIGKILL, signal.SIGSTOP])
def test_a_response_fails_for_good_when_its_process_dies_or_stalls(upstream, redis, gateway, fate):
    lapse = (
        f"import {event_log.__name__} as log, lastword.cli as cli; log.LAPSE_SECONDS = 1; cli.app()"
    )
    gate, other = Gate(), gateway([], redis.config)
    arguments = ("--upstream", upstream(gate).url, "--redis", redis.config["redis"])
    with served(*arguments, command=[LASTWORD[0], "-c", lapse]) as server:
        response_id = begun(server)
        time.sleep(1.2)
        assert other.openai.responses.retrieve(response_id).status == "in_progress"
        server.process.send_signal(fate)
        seen = events(other, response_id)
        if fate is signal.SIGSTOP:
            gate.opened.set()
            server.process.send_signal(signal.SIGCONT)
            log_until(server, "was lost")
    assert [event["type"] for event in seen[-2:]] == [
        "response.output_text.delta",
        "response.failed",
    ]
    assert [EVENT.validate_python(e).sequence_number for e in seen] == [*range(len(seen))]
    assert events(other, response_id, starting_after=2) == seen[3:]
    assert other.openai.responses.cancel(response_id).to_dict() == seen[-1]["response"]
    assert other.openai.responses.retrieve(response_id).status == "failed"
