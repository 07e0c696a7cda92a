"""Helpers for testing the console's pages in a browser."""

from contextlib import contextmanager


@contextmanager
def open_page(browser, url, **options):
    """Opens a page in a new browser context with these options.

    At the end of the block, fails if the page threw an error, violated its content security policy, or requested
    anything from outside `url`.
    """
    problems = []
    requested_urls = []

    def on_console_message(message):
        if "Content Security Policy" in message.text:
            problems.append(message.text)

    with browser.new_context(**options) as context:
        page = context.new_page()
        page.on("pageerror", problems.append)
        page.on("console", on_console_message)
        page.on("request", lambda request: requested_urls.append(request.url))
        page.goto(url)
        yield page
    assert problems == []
    base_url = url.partition("#")[0]
    assert [requested for requested in requested_urls if not requested.startswith(base_url)] == []


def figures(page):
    """Returns the unrounded figures on the roofline page, by the names that `raydec plan --json` gives them."""
    script = "elements => elements.map(element => [element.dataset.figure, element.dataset.value])"
    return {name: float(value) for name, value in page.locator("[data-figure]").evaluate_all(script)}
