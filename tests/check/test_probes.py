"""Each probe catches its fault, and no probe blames a server that has none."""

import asyncio
import itertools
import json
import re
import subprocess

import pytest
from aiohttp import web

from lastword import LastwordError
from lastword.check.checker import Settings, run
from lastword.check.probes import PROBES
from lastword.settings import DEFAULT_MODEL
from tests.conftest import load_model
from tests.support import commands
from tests.support.faulty import CONTEXT, Faulty, message_lengths
from tests.support.scripted import scripted
from tests.support.serving import hosted, in_thread, serving

FAULTS = {
    "limit-reported": "says stop at the limit",
    "limit-respected": "overruns the limit",
    "limit-newer-name": "ignores max_completion_tokens",
    "limit-of-one": "sends no finish for one token",
    "limit-only-cuts": "changes with the limit",
    "natural-end": "says length at the end",
    "end-on-last-token": "checks the limit before the end token",
    "usage-adds-up": "adds up wrongly",
    "usage-at-limit": "undercounts a cut reply",
    "stop-cuts": "ignores stops",
    "stop-reported": "says length at a stop",
    "stop-named": "names the wrong stop",
    "stop-inside-token": "matches whole words",
    "stop-across-tokens": "matches within one token",
    "stop-in-stream": "leaks the start of a stop",
    "stop-keeps-space": "strips the space before a stop",
    "stop-at-start": "sends no finish without text",
    "stop-earliest": "takes stops in list order",
    "stop-overlap": "takes the stop that ends first",
    "stop-many": "keeps four stops",
    "stop-near-miss": "swallows a near miss",
    "stop-held-at-end": "loses held text at the end",
    "stop-held-at-limit": "loses held text at the limit",
    "stop-on-last-token": "checks the limit before stops",
    "usage-at-stop": "counts past a stop",
    "choices-stop": "stops the first choice only",
    "stream-text": "streams without the last piece",
    "stream-finish": "says stop in a cut stream",
    "stream-one-finish": "finishes twice",
    "stream-closed": "sends no [DONE]",
    "stream-usage": "counts a stream otherwise",
    "choices-finish": "finishes the first choice only",
    "character-streamed": "decodes each token alone",
    "character-cut": "drops half a character in a stream",
    "character-stop": "ignores stops beyond ASCII",
    "reasoning-cut": "says stop in cut reasoning",
    "reasoning-streamed": "streams reasoning as content",
    "reasoning-not-stopped": "stops inside reasoning",
    "reasoning-not-bound": "binds reasoning to the schema",
    "schema-followed": "ignores schemas",
    "schema-cut": "says stop for cut JSON",
    "schema-not-stopped": "stops inside JSON",
    "schema-keeps-values": "escapes only control characters",
    "call-reported": "says stop after a call",
    "call-streamed": "loses the first arguments in a stream",
    "call-cut-reported": "says tool_calls for a cut call",
    "call-cut-unrepaired": "closes cut arguments",
    "call-cut-no-markup": "shows cut markup",
    "call-not-stopped": "stops inside calls",
    "prompt-not-shortened": "cuts a long prompt",
}


@pytest.fixture
def host(stack):
    return lambda app: stack.enter_context(in_thread(hosted(app)))


def check(url, **settings):
    return asyncio.run(run(Settings(url, **settings), lambda *_: None))


def having(status, findings):
    return {result.probe for result in findings.results if result.status == status}


@pytest.mark.parametrize("probe", [probe.name for probe in PROBES])
def test_a_probe_fails_a_server_with_its_fault(host, probe):
    assert probe in having("fail", check(host(Faulty(FAULTS[probe]).app())))


@pytest.mark.parametrize(
    ("probe", "fault"),
    [
        ("limit-newer-name", "ignores max_completion_tokens"),
        ("prompt-not-shortened", "cuts a long prompt"),
        ("prompt-not-shortened", "drops older messages"),
        ("schema-keeps-values", "escapes only control characters"),
        ("schema-keeps-values", "allows no exponent under a bound"),
    ],
)
def test_a_narrow_fault_fails_its_probe_and_no_other(host, probe, fault):
    assert having("fail", check(host(Faulty(fault).app()))) == {probe}


@pytest.mark.parametrize(
    ("probe", "habit"),
    [
        ("prompt-not-shortened", "counts every prompt alike"),
        ("schema-keeps-values", "has a model that copies badly"),
        ("schema-keeps-values", "has a model that a schema distracts"),
        ("schema-keeps-values", "has a model that respells values"),
    ],
)
def test_a_probe_without_evidence_is_skipped(host, probe, habit):
    findings = check(host(Faulty(habit).app()))
    assert having("skipped", findings) == {probe} and not having("fail", findings)


@pytest.mark.parametrize(
    ("code", "status"), [("context_length_exceeded", "pass"), ("out_of_credit", "skipped")]
)
def test_refusing_a_long_prompt_passes_only_if_its_length_is_the_reason(host, code, status):
    @web.middleware
    async def refuse(request, handler):
        if request.body_exists and sum(message_lengths(await request.json())) > CONTEXT:
            return web.json_response({"error": {"code": code}}, status=400)
        return await handler(request)

    (app := Faulty().app()).middlewares.append(refuse)
    assert "prompt-not-shortened" in having(status, check(host(app)))


def test_a_long_curl_command_is_left_to_the_json_report(host):
    url = host(Faulty("cuts a long prompt").app())
    assert "--json has it" in commands.run("check", url).stdout
    results = json.loads(commands.run("check", url, "--json").stdout)["results"]
    assert len(next(result["curl"] for result in results if result["status"] == "fail")) > CONTEXT


def test_a_server_without_a_fault_passes_every_probe(host):
    findings = check(host(Faulty().app()))
    assert having("pass", findings) == FAULTS.keys()
    assert findings.unchecked.keys() == {"completions", "messages", "responses"}


def test_a_model_that_varies_fails_nothing(host):
    findings = check(host(Faulty("varies").app()))
    assert not having("fail", findings) and "stream-text" in having("skipped", findings)


def test_what_a_server_refuses_is_asked_another_way_or_skipped(host):
    @web.middleware
    async def refuse(request, handler):
        body = await request.json() if request.body_exists else {}
        if names := body.keys() & {"temperature", "n", "tools", "response_format"}:
            return web.json_response({"error": f"no {names}"}, status=400)
        return await handler(request)

    (app := Faulty().app()).middlewares.append(refuse)
    findings = check(host(app))
    assert not having("fail", findings) and "stop-cuts" in having("pass", findings)
    assert {"choices-stop", "call-reported", "schema-cut"} <= having("skipped", findings)


def test_the_budget_bounds_the_tokens(host):
    findings = check(host(Faulty().app()), budget=150)
    assert 0 < findings.tokens_spent <= 150 and not having("fail", findings)


@pytest.mark.parametrize(
    "probe", ["stop-cuts", "stop-in-stream", "call-cut-reported", "schema-cut"]
)
def test_the_gateway_repairs_what_a_probe_finds(host, probe):
    @web.middleware
    async def untracked(request, handler):
        response = await handler(request)
        response.text = response.text.replace('"stop_reason"', '"unread"')
        return response

    (app := Faulty(FAULTS[probe]).app()).middlewares.append(untracked)
    with serving(models={"*": {"upstream": f"{host(app)}/v1"}}) as gateway:
        statuses = [r.status for r in check(gateway.url).results if r.probe == probe]
    assert len(statuses) >= 2 and set(statuses) == {"pass"}


def test_lastword_passes_on_all_four_apis():
    # With this context the long prompt is refused, which takes far less time than reading it.
    with serving(load_model(DEFAULT_MODEL, max_context=4096)) as server:
        findings = check(server.url)
    assert not having("fail", findings) and not findings.unchecked
    assert all(name.startswith("reasoning") for name in FAULTS.keys() - having("pass", findings))


@pytest.mark.large
@pytest.mark.timeout(900)
def test_lastword_passes_with_a_model_that_reasons():
    with serving(load_model("HuggingFaceTB/SmolLM3-3B")) as server:
        findings = check(server.url, apis=("chat",))
    assert not having("fail", findings)
    # On a slow CPU, a model of this size may not read the long prompt before the checker gives up.
    assert FAULTS.keys() - having("pass", findings) <= {"prompt-not-shortened"}


def test_the_command_reports_a_failure_with_a_curl_that_repeats_it_and_no_key(host):
    faulty = Faulty("ignores stops")
    url = host(faulty.app())
    table = commands.run("check", f"{url}/v1/", "--api-key", "s3cret")
    assert table.returncode == 1 and "expected: 'The '" in table.stdout
    done = commands.run("check", url, "--json", "--api-key", "s3cret", "--contract-only")
    results = json.loads(done.stdout)["results"]
    assert {result["rule"] for result in results} == {"contract"}
    assert "s3cret" not in table.stdout + done.stdout
    curl = next(result["curl"] for result in results if result["status"] == "fail")
    repeated = subprocess.check_output(f"API_KEY=other; {curl} -s", shell=True)
    assert "quiet" in json.loads(repeated)["choices"][0]["message"]["content"]
    assert faulty.requests[-1][0]["Authorization"] == "Bearer other"
    sound = host(Faulty().app())
    assert commands.run("check", sound).returncode == 0
    assert commands.run("check", sound, "--budget", "48").returncode == 1  # Cut short.


def test_a_server_that_cannot_be_checked_is_an_error(host):
    with pytest.raises(LastwordError, match="cannot find a model"):
        check(url := host(web.Application()))
    with pytest.raises(LastwordError, match=r"no API answers.*404"):
        check(url, model="m")
    with pytest.raises(LastwordError, match="no API 'soap'"):
        check(url, apis=("soap",))


def test_passing_overload_a_missing_tool_parser_and_loose_counts_fail_nothing(host, monkeypatch):
    monkeypatch.setattr("lastword.check.endpoint._PAUSE_SECONDS", 0)
    turns = itertools.count()

    @web.middleware
    async def loose(request, handler):
        if next(turns) % 9 == 5:
            return web.Response(status=529)
        if b'"tools"' in await request.read():
            return web.Response(status=500)
        response = await handler(request)
        response.text = re.sub(r'(_tokens": \d+)', r"\1.0", response.text)
        return response

    (app := Faulty().app()).middlewares.append(loose)
    findings = check(host(app))
    assert having("pass", findings) == {name for name in FAULTS if not name.startswith("call")}
    assert not having("fail", findings)


def test_lastword_refuses_a_prompt_beyond_its_context_in_words_that_the_probe_knows():
    with serving(scripted("OK", context=4096)) as server:
        results = check(server.url).results
    assert [r.status for r in results if r.probe == "prompt-not-shortened"] == ["pass"] * 4
