"""The playground, in headless Chromium."""

import json
import os
import shutil
import subprocess

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support.scripted import scripted
from tests.support.serving import eventually, serving

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
pytestmark = pytest.mark.skipif(not CHROMIUM, reason="needs chromium")
HTML = '<img src=x onerror="document.title=1"><script>document.title=1</script><b>bold</b>'


@pytest.fixture(scope="module")
def browser():
    quiet = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(
            executable_path=CHROMIUM, args=quiet, chromium_sandbox=os.geteuid() != 0
        )


@pytest.fixture
def visit(browser, stack):
    """Opens the page. No script may fail, and nothing may be fetched from elsewhere."""
    faults = []

    def visit(server, **options):
        permissions = ["clipboard-read", "clipboard-write"]
        page = stack.enter_context(
            browser.new_context(permissions=permissions, **options)
        ).new_page()
        page.on("pageerror", lambda error: faults.append(error))
        page.on("request", lambda r: r.url.startswith(server.url) or faults.append(r.url))
        page.goto(server.url, wait_until="networkidle")
        return page

    yield visit
    assert not faults


def say(page, text="Hi", **settings):
    for name, value in settings.items():
        field = page.locator(f"#{name}")
        (field.select_option if name in ("thinking", "action") else field.fill)(value)
    before = page.locator(".ending").count()
    page.get_by_label("Message", exact=True).fill(text)
    page.keyboard.press("Enter")
    expect(page.locator(".ending")).to_have_count(before + 1, timeout=30_000)
    return page.locator(".assistant").last


def test_a_real_reply_shows_its_ending_usage_and_speed(visit, small):
    page, question = visit(small), "What is the capital of France?"
    reply = say(page, question, stops="Paris\nnever", temperature="0")
    assert reply.locator(".text").text_content().endswith(" is ")
    expect(reply.locator(".ending")).to_have_text('stop_sequence · matched "Paris"')
    expect(reply).to_contain_text("tokens/s")
    reply = say(page, "And of Spain?", limit="2")
    expect(reply.locator(".ending")).to_have_text("max_tokens")
    expect(reply).to_contain_text("2 out")
    reply = say(page, limit="", schema='{"const": {"a": 1}}')
    expect(reply.locator(".text")).to_have_text('{"a": 1}')


def test_html_in_any_part_of_a_reply_stays_text(visit, saying):
    arguments = json.dumps({"a": HTML})
    call = ["<tool_call>", f'\n{{"name": "f", "arguments": {arguments}}}\n', "</tool_call>"]
    page = visit(saying("<think>", HTML, "</think>", HTML, *call))
    reply = say(page, HTML, tools='[{"name": "f", "parameters": {"type": "object"}}]')
    shown = [reply.locator(part).text_content() for part in (".reasoning", ".text", ".call")]
    assert shown == [HTML, HTML, f"f {arguments}"]
    assert page.title() == "lastword" and not page.locator("#log :is(img, script, b)").count()
    with page.expect_request("**/chat/completions") as sent:
        say(page, "sunny", thinking="off")
    *_, called, result = sent.value.post_data_json["messages"]
    assert result == {
        "role": "tool",
        "tool_call_id": called["tool_calls"][0]["id"],
        "content": "sunny",
    }
    assert sent.value.post_data_json["chat_template_kwargs"] == {"enable_thinking": False}


def test_detections_are_marked_and_a_blocked_message_leaves_the_history(visit, saying):
    page = visit(
        saying("<think>", "c@example.org", "</think>", "🦜 Ask ", "ada@example.org", " now")
    )
    say(page, "I am bo@example.org", detectors="pii")
    expect(page.locator("mark")).to_have_text(
        ["bo@example.org", "c@example.org", "ada@example.org"]
    )
    page.get_by_role("button", name="New chat").click()
    expect(say(page, "I am bo@example.org", action="block").locator(".ending")).to_have_text(
        "guardrail"
    )
    reply = say(page, action="redact")
    expect(reply.locator(".text")).to_have_text("🦜 Ask [REDACTED] now")
    expect(reply.locator(".detection").last).to_have_text("pii: email")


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


def test_with_a_key_the_page_asks_for_it_and_its_curl_command_works_without_holding_it(
    visit, stack
):
    page = visit(stack.enter_context(serving(scripted("Hello"), keys=["s3cret"])))
    expect(page.get_by_role("alert")).to_contain_text("API key")
    expect(page.locator("#key")).to_be_focused()
    page.keyboard.type("s3cret\n")
    expect(page.locator("#model")).to_have_value("model")
    say(page, "It's $(me) `now`").get_by_role("button").click()
    expect(page.get_by_role("button", name="Copied")).to_be_visible()
    command = page.evaluate("navigator.clipboard.readText()")
    assert "s3cret" not in command
    assert b'"Hello"' in subprocess.check_output(f"API_KEY=s3cret; {command} -s", shell=True)


def test_mistakes_are_shown_and_the_message_is_kept(visit, saying):
    page = visit(saying("Hello"))
    expect(say(page, detectors="absent").locator(".ending.error")).to_contain_text("absent")
    page.locator("#schema").fill("{")
    page.get_by_role("button", name="Send").click()
    expect(page.get_by_role("alert")).to_contain_text("The schema is not JSON")
    expect(page.locator("#message")).to_have_value("Hi")


def test_on_a_phone_nothing_overflows_and_dark_differs_from_light(visit, saying):
    server, colours = saying("x" * 300), set()
    for scheme in ("light", "dark"):
        page = visit(server, viewport={"width": 360, "height": 640}, color_scheme=scheme)
        expect(page.locator("#stops")).to_be_hidden()
        page.get_by_role("button", name="Settings").click()
        say(page, limit="9")
        widths = page.evaluate("[document.documentElement.scrollWidth, log.scrollWidth]")
        assert max(widths) <= 360
        expect(page.locator("#send")).to_be_in_viewport(ratio=1)
        colours.add(page.evaluate("getComputedStyle(document.body).backgroundColor"))
    assert len(colours) == 2
