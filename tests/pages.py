"""Opening the console's pages in a browser."""

from contextlib import contextmanager


@contextmanager
def open_page(browser, url, **options):
    """Fails if the page throws, breaks its content policy, or asks for anything from elsewhere."""
    problems, asked = [], []
    with browser.new_context(**options) as context:
        page = context.new_page()
        page.on("pageerror", problems.append)
        page.on("console", lambda said: "Content Security Policy" in said.text and problems.append(said.text))
        page.on("request", lambda request: asked.append(request.url))
        page.goto(url)
        yield page
    assert problems == []
    assert [each for each in asked if not each.startswith(url.partition("#")[0])] == []


def figures(page):
    """The roofline's, unrounded, by their names in `raydec plan --json`."""
    found = page.locator("[data-figure]").evaluate_all("all => all.map(one => [one.dataset.figure, one.dataset.value])")
    return {name: float(value) for name, value in found}
