"""The playground, in headless Chromium."""

import json
import os
import re
import shutil
import subprocess

import pytest
from aiohttp import web
from playwright.sync_api import expect, sync_playwright

from tests.support.scripted import scripted
from tests.support.serving import eventually, serving
from tests.support.upstreams import DONE, block, call, chat_reply, delta, message_reply, usage

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
pytestmark = pytest.mark.skipif(not CHROMIUM, reason="needs chromium")
HTML = '<img src=x onerror="document.title=1"><script>document.title=1</script><b>bold</b>'
TOOLS = '[{"name": "f", "parameters": {"type": "object"}}]'
expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def tab():
    """One for all tests, since a new one costs more than most tests do."""
    quiet = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=CHROMIUM,
            args=[*quiet, "--disable-gpu"],
            chromium_sandbox=os.geteuid() != 0,
        )
        yield browser.new_page(permissions=["clipboard-read", "clipboard-write"])


@pytest.fixture
def visit(tab, stack):
    """Opens the page. No script may fail, and nothing may be fetched from elsewhere."""
    faults = []

    def listen(event, listener):
        tab.on(event, listener)
        stack.callback(tab.remove_listener, event, listener)

    def visit(server, width=1000, height=700):
        tab.set_viewport_size({"width": width, "height": height})
        tab.goto(f"{server.url}/health")  # An earlier test's server may have had this port.
        tab.evaluate("localStorage.clear(); sessionStorage.clear()")
        listen("pageerror", lambda error: faults.append(error))
        listen("request", lambda r: r.url.startswith(server.url) or faults.append(r.url))
        stack.callback(tab.goto, "about:blank")  # This hangs up on any open stream.
        tab.goto(server.url)
        tab.wait_for_selector("#model :nth-child(2), #problem:not(:empty)", state="attached")
        return tab

    yield visit
    assert not faults


def send(page, text="Hi", *, detector=None, **settings):
    if detector:
        page.get_by_label(detector, exact=True).check()
    for name, value in settings.items():
        field = page.locator(f"#{name}")
        (field.select_option if name in ("model", "thinking", "action") else field.fill)(value)
    page.locator("#message").fill(text)
    page.keyboard.press("Enter")


def reply_to(page, action):
    """The reply that an action brings, once it has ended. Its request's body is `sent`."""
    before = page.locator(".ending").count()
    with page.expect_request("**/chat/completions") as request:
        action()
    expect(page.locator(".ending")).to_have_count(before + 1)
    reply = page.locator(".assistant").nth(before)
    reply.sent = json.loads(request.value.post_data)
    return reply


def say(page, text="Hi", **settings):
    return reply_to(page, lambda: send(page, text, **settings))


def press(page, label):
    page.get_by_role("button", name=label).last.click()


def contents(reply):
    return [message["content"] for message in reply.sent["messages"]]


def test_a_real_reply_shows_its_model_and_its_ending_in_code_and_in_words(visit, small):
    page, question = visit(small), "What is the capital of France?"
    reply = say(page, question, stops="Paris\nnever", temperature="0")
    expect(reply.locator(".text")).to_have_text("The capital of France is")
    expect(reply.locator(".outcome")).to_have_text(
        'stop_sequence The reply was cut where the stop sequence "Paris" begins.'
    )
    reply = say(page, "And of Spain?", limit="2")
    expect(reply.locator(".ending")).to_have_text("max_tokens")
    expect(reply).to_contain_text("2 out")
    wrapped = '{"name": "n", "schema": {"const": {"a": 1}}}'
    expect(say(page, limit="", schema=wrapped).locator(".text")).to_have_text('{"a": 1}')


def test_html_and_script_links_in_any_part_of_a_reply_stay_inert(visit, saying):
    targets = ["javascript:alert(1)", "JaVa&#115;cript:alert(1)", "data:text/html,x", "/health"]
    links = "".join(f"[a]({url}) ![b]({url}) <{url}> " for url in targets)
    text = f'{HTML}\n\n{links}[c][r] ![pixel](http://127.0.0.1:9/p "t")\n\n[r]: javascript:alert(1)'
    arguments = json.dumps({"a": HTML})
    called = ["<tool_call>", f'\n{{"name": "f", "arguments": {arguments}}}\n', "</tool_call>"]
    page = visit(saying("<think>", HTML, "</think>", text, *called))
    reply = say(page, HTML, tools=TOOLS)
    shown = [
        reply.locator(part).first.text_content() for part in (".reasoning", ".text p", ".call")
    ]
    assert shown == [HTML, HTML, f"f {arguments}"]
    assert page.title() == "lastword" and not page.locator("main :is(img, script, b)").count()
    assert page.eval_on_selector_all("main a", "all => all.map(a => [a.href, a.rel])") == [
        ["http://127.0.0.1:9/p", "noopener noreferrer"]
    ]


def test_markdown_is_rendered_as_it_streams_and_the_exact_text_is_one_click_away(visit, gateway):
    text = "# Title\n\n**a** `b`\n\n3. x\n\n4. y\n\n```\n<i>\n\n```\n\n| h |\n|--:|\n| c |\n\nend  "
    pieces = [item for at in range(0, len(text), 3) for item in (delta(text[at : at + 3]), 0.02)]
    page = visit(gateway([*pieces, 60]))
    send(page)
    shown = page.locator(".assistant .text")
    expect(shown).to_contain_text("end")
    while_streaming = shown.inner_html()
    press(page, "Stop")
    expect(page.locator(".ending")).to_have_text("cancelled")
    assert shown.inner_html() == while_streaming
    expect(shown.locator("h1, strong, ol[start='3'] li, pre, td")).to_have_text(
        ["Title", "a", "x", "y", "<i>", "c"]
    )
    press(page, "Exact text")
    assert shown.text_content() == text


def test_detections_are_marked_and_named_with_their_action(visit, saying):
    page = visit(saying("<think>", "c@example.org", "</think>", "🦜 **Ask** ada@example.org now"))
    expect(page.locator("#detectors label")).to_have_text(["pii", "secrets"])
    expect(page.locator("#action")).to_be_disabled()  # With no detector, it would do nothing.
    reply = say(page, "🦜 I am bo@example.org", detector="pii")
    expect(page.locator("mark")).to_have_text(
        ["bo@example.org", "c@example.org", "ada@example.org"]
    )
    expect(reply.locator(".warning").first).to_contain_text("A detector flagged the input.")
    press(page, "New chat")
    reply = say(page, "I am bo@example.org", action="block")
    expect(reply.locator(".outcome")).to_contain_text("guardrail A detector blocked your message.")
    expect(page.locator(".user .detection")).to_have_text("pii: email blocked")
    reply = say(page, action="redact")
    assert contents(reply) == ["Hi"]
    expect(reply.locator(".text mark")).to_have_text("[REDACTED]")
    expect(reply.locator(".detection").last).to_have_text("pii: email redacted")


def test_an_earlier_message_that_blocks_the_chat_is_named_and_can_be_left_out(visit, saying):
    page = visit(saying("Fine"))
    say(page, "First", system="Be brief")
    say(page, "I am bo@example.org", detector="pii", action="redact")
    expect(page.locator(".user .detection")).to_have_text("pii: email redacted")
    reply = say(page, "Hello", action="block")
    expect(reply.locator(".sentence")).to_contain_text(re.compile("earlier .*I am bo@example.org"))
    expect(page.locator(".user").nth(1).locator(".detection")).to_have_text("pii: email blocked")
    reply = reply_to(page, lambda: press(page, "Leave that message out"))
    assert contents(reply) == ["Be brief", "First", "Fine", "Hello"]
    expect(reply.locator(".ending")).to_have_text("end_of_turn")
    reply = say(page, system="Write to ada@example.org")
    expect(reply.locator(".sentence")).to_contain_text("blocked the system message")


@pytest.mark.parametrize("keys", [["Escape"], ["Tab", "Enter"]])
def test_by_keyboard_alone_a_reply_starts_and_is_stopped(visit, saying, keys):
    server = saying(*"x" * 1500, delay=0.02, speculation=False)
    page = visit(server)
    page.keyboard.type("Hi\n")
    expect(page.locator(".assistant .text")).to_contain_text("xxx")
    for key in keys:
        page.keyboard.press(key)
    expect(page.locator(".ending")).to_have_text("cancelled")
    expect(page.locator("#message")).to_be_focused()
    eventually(lambda: server.backend.engine.scheduler.idle)


def test_a_double_click_sends_once_the_wait_shows_and_the_rate_leaves_it_out(visit, gateway):
    server = gateway([1.0, delta("a"), 0.3, delta("b"), delta(finish="stop"), usage(31), DONE])
    page = visit(server)
    page.locator("#message").fill("Hi")
    page.locator("#send").dblclick(delay=30)
    expect(page.locator(".waiting")).to_be_visible()
    expect(page.locator(".ending")).to_have_text("end_of_turn")
    assert len(server.upstream.requests) == 1
    times = page.evaluate("JSON.parse(Object.values(sessionStorage)[0]).messages[1]")
    rate = re.search(r"([\d.]+) tokens/s", page.locator(".fact").last.text_content())
    writing_seconds = (times["lastTokenMs"] - times["firstTokenMs"]) / 1000
    assert float(rate[1]) == pytest.approx(30 / writing_seconds, rel=0.01)


def test_a_reply_names_the_fallback_that_wrote_it_and_says_that_it_looped(visit, upstream, stack):
    failing = upstream(lambda: web.Response(status=500))
    models = {
        "big": {"upstream": failing.url, "fallback": ["small"]},
        "small": {"upstream": upstream(chat_reply(*["It rained. " * 50] * 9)).url},
    }
    reply = say(visit(stack.enter_context(serving(models=models))), model="big")
    expect(reply.locator(".author")).to_have_text("small")
    expect(reply.locator(".outcome")).to_contain_text(re.compile("^repetition .*repeating itself"))


def test_each_call_has_a_labelled_result_field_which_can_be_skipped(visit, gateway):
    calls = [call("{}", name, index=i, id=name) for i, name in enumerate("fg")]
    page = visit(gateway([*calls, delta(finish="tool_calls"), DONE]))
    say(page, tools='[{"name": "f", "input_schema": {"type": "object"}}, {"name": "g"}]')
    page.get_by_label("Result of g").fill("sunny")
    reply = reply_to(page, lambda: press(page, "Send results"))
    assert reply.sent["tools"][0]["function"]["parameters"] == {"type": "object"}
    assert [(m["tool_call_id"], m["content"]) for m in reply.sent["messages"][2:]] == [
        ("f", "The user skipped this call."),
        ("g", "sunny"),
    ]
    *_, skipped, typed = say(page, "Never mind").sent["messages"]
    assert skipped["role"] == "tool" and typed == {"role": "user", "content": "Never mind"}
    press(page, "Skip")
    expect(page.locator("#results")).to_be_hidden()


def test_a_model_can_be_picked_or_typed_after_the_upstream_was_down(visit, upstream, stack):
    behind = upstream(chat_reply("Hello"))
    behind.routes["/v1/models"] = web.Response(status=503)
    page = visit(stack.enter_context(serving(models={"*": {"upstream": behind.url}})))
    expect(page.get_by_role("alert")).to_contain_text("The models cannot be listed")
    expect(page.get_by_label("Model name")).to_be_visible()
    behind.routes["/v1/models"] = {"data": [{"id": "first"}, {"id": "second"}]}
    expect(say(page).locator(".author")).to_have_text("first")
    assert say(page, model="second").sent["model"] == "second"
    assert say(page, model="Type a name…", modelName="unlisted").sent["model"] == "unlisted"
    expect(page.locator(".author")).to_have_text(["first", "second", "unlisted"])


def test_a_fast_stream_stays_in_view_until_the_reader_scrolls_up(visit, gateway):
    burst = [delta("line\n\n" * 30), 0.01]
    reply = [*burst * 20, delta("middle"), 1.0, *burst * 3, delta("last"), 60]
    page = visit(gateway(reply, repetition_detection=False))
    send(page)
    page.wait_for_function("() => log.textContent.includes('middle')")
    distance = "scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight"
    assert (
        page.evaluate(f"(() => {{ const d = {distance}; scroller.scrollTop = 9; return d }})()") < 2
    )
    expect(page.locator("#log")).to_contain_text("last")
    assert page.evaluate("scroller.scrollTop") == 9


def test_a_reload_keeps_the_conversation_and_settings_but_never_the_key(visit, gateway):
    server = gateway(chat_reply("**Hello**"))
    page = visit(server)
    say(page, "I am bo@example.org", detector="pii", action="redact", limit="9", key="s3cret")
    finished = page.locator("#log").inner_html()
    server.upstream.reply = [delta("So far, " * 9), 60]
    send(page, "More")
    expect(page.locator("#log")).to_contain_text("So far")
    page.locator("#message").fill("A draft")
    page.reload()
    expect(page.locator(".ending")).to_have_text(["end_of_turn", "cancelled"])
    assert page.locator("#log").inner_html().startswith(finished)
    expect(page.locator("#message")).to_have_value("A draft")
    expect(page.locator("#key")).to_have_value("")
    assert "s3cret" not in page.evaluate("JSON.stringify([localStorage, sessionStorage])")
    server.upstream.reply = chat_reply("Yes")
    sent = say(page).sent
    assert len(sent["messages"]) == 5 and sent["max_tokens"] == 9
    assert sent["detectors"]["input"] == {"pii": {"action": "redact"}}


def test_signed_reasoning_goes_back_to_a_messages_upstream(visit, gateway):
    signed = [
        {"type": "thinking_delta", "thinking": "Hmm"},
        {"type": "signature_delta", "signature": "c2ln"},
    ]
    hidden = {"type": "redacted_thinking", "data": "b3BhcXVl"}
    used = {"type": "tool_use", "id": "toolu_1", "name": "f", "input": {}}
    events = [*block(0, {"type": "thinking", "thinking": ""}, *signed), *block(1, hidden)]
    server = gateway(
        message_reply(*events, *block(2, used), reason="tool_use"), protocol="messages"
    )
    page = visit(server)
    say(page, tools=TOOLS, thinking="on")
    page.reload()
    page.get_by_label("Result of f").fill("sunny")
    reply_to(page, lambda: page.keyboard.press("Enter"))
    thought = {"type": "thinking", "thinking": "Hmm", "signature": "c2ln"}
    assert server.upstream.body["messages"][1]["content"] == [thought, hidden, used]


def test_the_page_says_whether_a_key_is_right_and_its_curl_command_does_not_hold_it(visit, stack):
    page = visit(stack.enter_context(serving(scripted("Hello"), keys=["s3cret"])))
    expect(page.get_by_role("alert")).to_have_text("This server needs an API key.")
    expect(page.locator("#key")).to_be_focused()
    for key, status in (("wrong", "refused"), ("s3cret", "accepted"), ("“s3cret”", "refused")):
        page.locator("#key").fill(key)
        page.keyboard.press("Enter")
        expect(page.locator("#keyStatus")).to_contain_text(status)
    say(page, "It's $(me) `now`", key="s3cret")
    press(page, "Copy as curl")
    expect(page.get_by_role("button", name="Copied")).to_be_visible()
    command = page.evaluate("navigator.clipboard.readText()")
    assert "s3cret" not in command
    assert b'"Hello"' in subprocess.check_output(f"API_KEY=s3cret; {command} -s", shell=True)


def test_a_schema_is_sent_digit_for_digit_and_what_breaks_it_is_named(visit, gateway):
    page, schema = visit(gateway(chat_reply("1"))), {"const": 2**63 + 1}
    whole = {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}
    for given in (schema, whole):
        reply = say(page, schema=json.dumps(given))
        assert reply.sent["response_format"] == whole
    expect(reply.locator(".sentence")).to_contain_text("breaks its schema: const at the top.")


def test_a_mistake_is_explained_in_the_page_s_own_words_and_the_message_is_kept(visit, saying):
    page = visit(saying("Hello"))
    for name, value, words in (
        ("limit", "1o0", "Token limit must be a whole number"),
        ("temperature", "0,7", "Temperature must be a number"),
        ("schema", "{", "JSON schema: this is not valid JSON"),
        ("tools", "[{}]", 'Tools: each needs a "name".'),
    ):
        send(page, **{name: value})
        expect(page.get_by_role("alert")).to_contain_text(words)
        expect(page.locator(f"#{name}")).to_be_focused()
        page.keyboard.press("Control+A")
        page.keyboard.press("Delete")
    expect(say(page, temperature="500").locator(".outcome")).to_have_text(
        "error The Temperature setting was refused. Expected a number of at most 100.0."
    )
    expect(page.locator("#message")).to_have_value("Hi")
    assert contents(say(page, "Again", temperature="")) == ["Again"]


def test_on_a_phone_either_way_up_the_chat_has_room_and_dark_differs_from_light(visit, saying):
    page = visit(saying("x" * 300, "\n\n```\n", "y" * 300), width=360, height=640)
    expect(page.locator("#stops")).to_be_hidden()
    press(page, "Settings")
    say(page, limit="9")
    colours = set()
    for width, height, scheme in ((360, 640, "light"), (640, 320, "dark")):
        page.set_viewport_size({"width": width, "height": height})
        page.emulate_media(color_scheme=scheme)
        overflows = "[document.documentElement, scroller].some(e => e.scrollWidth > e.clientWidth)"
        assert not page.evaluate(overflows) and page.evaluate("scroller.clientHeight") > 200
        expect(page.locator("#send")).to_be_in_viewport(ratio=1)
        colours.add(page.evaluate("getComputedStyle(document.body).backgroundColor"))
    assert len(colours) == 2
