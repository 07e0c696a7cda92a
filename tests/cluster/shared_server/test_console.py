"""The console in Chromium, against the real server, and the rounds that the server records."""

import json
import urllib.error
import urllib.request
from contextlib import contextmanager

import pytest
from playwright.sync_api import expect
from typer.testing import CliRunner

from loadtests.server import wait_for
from raydec.cli.main import app
from raydec.planner.simulator.acceptance import read_recording
from tests.pages import figures, open_page

expect.set_options(timeout=60_000)
MARKUP = "<img src=x onerror=alert(1)><b>bold</b> &amp;"


@contextmanager
def unlocked(browser, server, **options):
    with open_page(browser, server.url + "/", **options) as page:
        page.get_by_label("API key").fill(server.api_key)
        page.keyboard.press("Enter")
        expect(page.locator("#prompt")).to_be_focused()
        yield page


def test_only_the_files_are_open(server):
    assert "default-src 'self'" in urllib.request.urlopen(server.url).headers["Content-Security-Policy"]
    for path in ("/console/roofline.json", "/console/../status", "/console/"):
        with pytest.raises(urllib.error.HTTPError, match="401"):
            urllib.request.urlopen(server.url + path)


def test_it_asks_for_the_key(browser, server):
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


def test_an_answer_and_its_rerun_by_keyboard(browser, server, client):
    messages = [{"role": "user", "content": "Count to ten"}]
    whole = client.chat.completions.create(model=server.model, messages=messages, max_tokens=40, temperature=0)
    with unlocked(browser, server) as page:
        page.keyboard.press("Control+A")
        page.keyboard.type("Count to ten")
        for key in ("Tab", "Tab", "Tab", "4", "0", "Enter"):
            page.keyboard.press(key)
        expect(page.locator("#rerun")).to_be_enabled()
        for key in ("Tab", "Tab", "Tab", "Enter"):
            page.keyboard.press(key)
        expect(page.locator("#verdict")).to_contain_text("The same text.")
        drafted, plain = page.locator(".answer").all()
        for answer, accepted in ((drafted, whole.speculation["accepted"]), (plain, 0)):
            assert answer.locator(".text").text_content() == whole.choices[0].message.content
            assert answer.locator(".token").count() == whole.usage.completion_tokens
            assert answer.locator(".token.drafted").count() == accepted
            assert answer.locator(".bars > i").count() == whole.usage.completion_tokens - accepted
        assert drafted.locator(".step").nth(1).get_attribute("title") == "Step 2: depth 4, 4 accepted"
        expect(page.locator("#live-positions > i")).to_have_count(4)
        share = server.metric("spec_decode_num_accepted_tokens_total") / server.metric(
            "spec_decode_num_draft_tokens_total"
        )
        expect(page.locator("#live-acceptance")).to_have_text(f"{int(100 * share + 0.5)}%")


def test_a_sampled_answer_reruns_the_same(browser, server):
    with unlocked(browser, server) as page:
        page.fill("#temperature", "1.5")
        page.fill("#max-tokens", "30")
        page.select_option("#route", "completions")
        page.click("#run")
        page.click("#rerun")
        expect(page.locator("#verdict")).to_contain_text("The same text.")


def test_a_long_answer_shows_in_the_strip_and_stops(browser, server):
    def endless(route):
        route.continue_(post_data=json.dumps(route.request.post_data_json | {"max_tokens": 30000, "ignore_eos": True}))

    with unlocked(browser, server) as page:
        page.route("**/completions", endless)
        page.click("#run")
        expect(page.locator("#live-running")).to_have_text("waiting, 1 running")
        for speed in ("#live-throughput", ".speed"):
            expect(page.locator(speed)).not_to_have_text(["-"])
            expect(page.locator(speed)).not_to_have_text(["0"])
        page.keyboard.press("Enter")  # the focus has moved to Stop
        expect(page.get_by_text("Stopped.")).to_be_visible()
        expect(page.locator("#live-running")).to_have_text("waiting, 0 running")
        expect(page.locator("#rerun")).to_be_disabled()


def test_markup_stays_text_and_errors_are_shown(browser, server):
    """The small model can't be made to write markup, so its stream is replaced."""
    steps = [{"drafted": 1, "tokens": [{"text": MARKUP, "drafted": True}, {"text": "x" * 400, "drafted": False}]}]
    chunks = [{"choices": [{"delta": {"content": MARKUP}, "steps": steps}]}, {"error": {"message": MARKUP}}]
    with unlocked(browser, server, viewport={"width": 340, "height": 700}) as page:
        page.fill("#prompt", MARKUP * 3000)
        page.click("#run")
        expect(page.locator(".answer .problem")).to_contain_text("context of")
        page.route(
            "**/completions", lambda route: route.fulfill(body="".join(f"data: {json.dumps(c)}\n\n" for c in chunks))
        )
        page.click("#run")
        for place in (".answer .token.drafted", ".answer .problem"):
            expect(page.locator(place)).to_have_text(MARKUP)
        assert page.locator("img, .text b").count() == 0
        assert page.evaluate("document.documentElement.scrollWidth") == 340


def test_the_roofline_of_the_served_model_in_light_and_dark(browser, server):
    flags = ["--drafter", server.model, "--depth=4", "--max-running=4", "--price=3", "--json"]
    planned = json.loads(CliRunner().invoke(app, ["plan", server.model, *flags]).stdout)
    with unlocked(browser, server) as page:
        page.get_by_role("link", name="Roofline").press("Enter")
        page.get_by_label("Price").fill("3")
        shown = figures(page)
        assert (len(shown), shown) == (6, pytest.approx({name: planned[name] for name in shown}))
        page.select_option("[name=model]", label="Kimi-K2.5 and K2.6, INT4")
        assert figures(page)["weights_gb_per_rank"] == pytest.approx(150, abs=2)
        for scheme, light in (("light", True), ("dark", False)):
            page.emulate_media(color_scheme=scheme)
            reds = page.evaluate(
                "['backgroundColor', 'color'].map(n => +getComputedStyle(document.body)[n].match(/\\d+/))"
            )
            assert (reds[0] > 200, reds[1] < 60) == (light, light)


def test_recorded_rounds_are_simulated(server, client, rounds_folder):
    client.completions.create(model=server.model, prompt="a secret", max_tokens=123, extra_body={"ignore_eos": True})

    def recorded():
        lines = [line for file in rounds_folder.iterdir() for line in file.read_text().split("\n")[:-1]]
        return next((answer for answer in map(json.loads, lines) if answer["tokens"] == 123), None)

    rounds = wait_for(recorded, "the answer's record")["rounds"]
    assert rounds[0][:4] == [1, "modelled", False, 4]  # the drafter is the target itself
    assert read_recording(rounds_folder).modelled
    flags = ["--drafter", server.model, "--rounds", str(rounds_folder), "--minutes=0.1", "--policy=4", "--json"]
    simulated = json.loads(CliRunner().invoke(app, ["simulate", server.model, *flags]).stdout)
    assert simulated["policies"][0]["acceptance_length"] > 1
