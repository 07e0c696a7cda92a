"""The console's playground in Chromium, against a scripted model."""

import pytest
from playwright.sync_api import expect

from raydec.core.speculation.gate import FixedGate
from tests.pages import open_page

pytestmark = pytest.mark.slow
expect.set_options(timeout=60_000)
PHONE = {"width": 390, "height": 720}


@pytest.fixture
def server(scripted_server, monkeypatch):
    server = scripted_server("granite")
    server.script(lambda prompt: "Tom." if "her name" in prompt and "is Tom" in prompt else "Noted, and gladly.")
    monkeypatch.setattr(server, "status", lambda: {"model": server.model, "queued": 0, "replicas": []})
    return server


def ask(page, question):
    page.fill("#prompt", question)
    page.click("#run")
    expect(page.locator("#run")).to_be_enabled()


def test_a_chat_is_a_conversation_until_a_new_one_starts(browser, server):
    with open_page(browser, server.url + "/", viewport=PHONE) as page:
        for question in ("My cat is Tom.", "She is grey.", "What is her name?"):
            ask(page, question)
        expect(page.locator(".question")).to_have_text(["My cat is Tom.", "She is grey.", "What is her name?"])
        expect(page.locator(".answer .text")).to_have_text(["Noted, and gladly."] * 2 + ["Tom."])
        expect(page.locator(".answer .text").last).to_be_in_viewport()
        assert server.last_prompt_text.count("Noted, and gladly.") == 2
        page.click("#clear")
        ask(page, "What is her name?")
        expect(page.locator(".answer .text")).to_have_text(["Noted, and gladly."])


def test_it_says_when_an_answer_was_cut_short_or_had_no_drafts(browser, server, monkeypatch):
    monkeypatch.setattr(server.engine, "gate", FixedGate(0))
    with open_page(browser, server.url + "/") as page:
        ask(page, "Hello.")
        assert page.get_by_text("Cut short").count() == 0
        page.fill("#max-tokens", "5")
        ask(page, "Again.")
        expect(page.get_by_text("Cut short")).to_be_visible()
        page.click("#rerun")
        expect(page.locator("#verdict")).to_contain_text("The same text. Nothing was drafted")


def test_typed_text_outlasts_an_example_and_a_lost_network(browser, server):
    with open_page(browser, server.url + "/") as page:
        page.fill("#prompt", "Mine.")
        page.select_option("#example", index=1)
        assert page.input_value("#prompt") != "Mine."
        page.select_option("#example", label="Your own text")
        page.context.set_offline(True)
        page.click("#run")
        expect(page.locator(".answer .problem")).to_have_text("The server can't be reached.")
        expect(page.locator("#prompt")).to_have_value("Mine.")
        expect(page.locator("#live-problem")).to_contain_text("The figures above are out of date.")
        expect(page.locator("#live")).to_contain_class("stale")
        page.context.set_offline(False)
        expect(page.locator("#live")).not_to_contain_class("stale")


def test_a_stream_that_breaks_is_resumed(browser, server, monkeypatch):
    monkeypatch.setattr(server.engine, "gate", FixedGate(2))
    last_event_ids = []

    def cut_in_the_third_event(route):
        last_event_ids.append(route.request.headers.get("last-event-id"))
        if len(last_event_ids) == 2:
            route.abort()
        else:
            events = route.fetch().text().split("\n\n")
            route.fulfill(body="\n\n".join([*events[:2], "".join(events[2:3])[:90]]))

    with open_page(browser, server.url + "/") as page:
        page.route("**/completions", cut_in_the_third_event)
        ask(page, "Hello.")
        expect(page.locator(".answer .text")).to_have_text("Noted, and gladly.")
        expect(page.locator("#rerun")).to_be_enabled()
    assert last_event_ids[0] is None
    assert last_event_ids[1] == last_event_ids[2] != last_event_ids[3]
