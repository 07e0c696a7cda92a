"""The web console in Chromium, against the real server."""

import json
from contextlib import contextmanager

import pytest
from playwright.sync_api import expect
from typer.testing import CliRunner

from raydec.cli.main import app
from tests.pages import figures, open_page

pytestmark = pytest.mark.slow
expect.set_options(timeout=60_000)
HTML = "<img src=x onerror=alert(1)><b>bold</b> &amp;"


@contextmanager
def open_console(browser, server, **options):
    """Opens the console, and enters the API key."""
    with open_page(browser, server.url + "/", **options) as page:
        page.get_by_label("API key").fill(server.api_key)
        page.keyboard.press("Enter")
        expect(page.locator("#prompt")).to_be_focused()
        yield page


def test_the_console_asks_for_the_key_and_keeps_it_out_of_the_page_and_local_storage(browser, server):
    with open_page(browser, server.url + "/") as page:
        expect(page.get_by_label("API key")).to_be_focused()
        assert not page.is_visible("#prompt")
        page.keyboard.type("wrong ключ\n")
        expect(page.get_by_text("That key was refused")).to_be_visible()
        page.keyboard.type(server.api_key + "\n")
        expect(page.locator("#model")).to_have_text(server.model)
        page.reload()
        expect(page.locator("#live-replicas")).to_have_text("1")
        assert server.api_key not in page.url + page.content() + page.evaluate("JSON.stringify(localStorage)")


def test_a_request_and_its_rerun_without_speculation_using_only_the_keyboard(browser, server, client):
    messages = [{"role": "user", "content": "Count to ten"}]
    expected = client.chat.completions.create(model=server.model, messages=messages, max_tokens=40, temperature=0)
    with open_console(browser, server) as page:
        page.keyboard.press("Control+A")
        page.keyboard.type("Count to ten")
        for key in ("Tab", "Tab", "Tab", "4", "0", "Enter"):
            page.keyboard.press(key)
        expect(page.locator("#rerun")).to_be_enabled()
        for key in ("Tab", "Tab", "Tab", "Enter"):
            page.keyboard.press(key)
        expect(page.locator("#verdict")).to_contain_text("The same text.")
        drafted, plain = page.locator(".answer").all()
        for answer, accepted in ((drafted, expected.speculation["accepted"]), (plain, 0)):
            assert answer.locator(".text").text_content() == expected.choices[0].message.content
            assert answer.locator(".token").count() == expected.usage.completion_tokens
            assert answer.locator(".token.drafted").count() == accepted
            assert answer.locator(".bars > i").count() == expected.usage.completion_tokens - accepted
        assert drafted.locator(".step").nth(1).get_attribute("title") == "Step 2: depth 4, 4 accepted"
        expect(page.locator("#live-positions > i")).to_have_count(4)
        num_accepted = server.metric("spec_decode_num_accepted_tokens_total")
        num_drafted = server.metric("spec_decode_num_draft_tokens_total")
        acceptance_rate = num_accepted / num_drafted
        expect(page.locator("#live-acceptance")).to_have_text(f"{int(100 * acceptance_rate + 0.5)}%")


def test_a_sampled_request_gives_the_same_text_when_rerun(browser, server):
    with open_console(browser, server) as page:
        page.fill("#temperature", "1.5")
        page.fill("#max-tokens", "30")
        page.select_option("#route", "completions")
        page.click("#run")
        page.click("#rerun")
        expect(page.locator("#verdict")).to_contain_text("The same text.")


def test_a_long_request_shows_in_the_live_figures_and_can_be_stopped(browser, server):
    def lengthen_request(route):
        route.continue_(post_data=json.dumps(route.request.post_data_json | {"max_tokens": 30000, "ignore_eos": True}))

    with open_console(browser, server) as page:
        page.route("**/completions", lengthen_request)
        page.click("#run")
        expect(page.locator("#live-running")).to_have_text("waiting, 1 running")
        for speed in ("#live-throughput", ".speed"):
            expect(page.locator(speed)).not_to_have_text(["-"])
            expect(page.locator(speed)).not_to_have_text(["0"])
        page.keyboard.press("Enter")  # the focus has moved to Stop
        expect(page.get_by_text("Stopped.")).to_be_visible()
        expect(page.locator("#live-running")).to_have_text("waiting, 0 running")
        expect(page.locator("#rerun")).to_be_disabled()


def test_html_in_output_or_errors_is_shown_as_text(browser, server):
    """The tiny model can't be made to write HTML, so the browser is given a hand-written stream."""
    steps = [{"drafted": 1, "tokens": [{"text": HTML, "drafted": True}, {"text": "x" * 400, "drafted": False}]}]
    chunks = [{"choices": [{"delta": {"content": HTML}, "steps": steps}]}, {"error": {"message": HTML}}]
    with open_console(browser, server, viewport={"width": 340, "height": 700}) as page:
        page.fill("#prompt", HTML * 3000)
        page.click("#run")
        expect(page.locator(".answer .problem")).to_contain_text("prompt is too long")
        events = "".join(f"data: {json.dumps(chunk)}\n\n" for chunk in chunks)
        page.route("**/completions", lambda route: route.fulfill(body=events))
        page.click("#run")
        for selector in (".answer .token.drafted", ".answer .problem"):
            expect(page.locator(selector)).to_have_text(HTML)
        assert page.locator("img, .text b").count() == 0
        assert page.evaluate("document.documentElement.scrollWidth") == 340


def test_the_roofline_page_matches_raydec_plan_and_follows_the_colour_scheme(browser, server):
    flags = ["--drafter", server.model, "--depth=4", "--max-running=4", "--price=3", "--json"]
    planned = json.loads(CliRunner().invoke(app, ["plan", server.model, *flags]).stdout)
    with open_console(browser, server) as page:
        page.get_by_role("link", name="Roofline").press("Enter")
        page.get_by_label("Price").fill("3")
        shown = figures(page)
        assert len(shown) == 6
        assert shown == pytest.approx({name: planned[name] for name in shown})
        page.select_option("[name=model]", label="Kimi-K2.5 and K2.6, INT4")
        assert figures(page)["weights_gb_per_rank"] == pytest.approx(150, abs=2)
        for scheme, light in (("light", True), ("dark", False)):
            page.emulate_media(color_scheme=scheme)
            background_red, text_red = page.evaluate(
                "['backgroundColor', 'color'].map(n => +getComputedStyle(document.body)[n].match(/\\d+/))"
            )
            assert (background_red > 200, text_red < 60) == (light, light)
