"""Takes screenshots of the console on a real server after a run and its rerun: wide and light, then narrow and dark."""

from loadtests.browser import chromium
from loadtests.models import GRANITE
from loadtests.report import LoadTestReport
from loadtests.server import Server


def main() -> None:
    report = LoadTestReport("console", f"measured on {GRANITE}, with the default settings")
    with Server(GRANITE) as server, chromium() as browser:
        page = browser.new_page(viewport={"width": 1200, "height": 700})
        page.set_default_timeout(120_000)
        page.goto(server.url)
        page.click("#run")
        page.click("#rerun")
        verdict = page.locator("#verdict:not(:empty)").inner_text()
        page.screenshot(path=report.path(".png"), full_page=True)
        page.set_viewport_size({"width": 360, "height": 700})
        page.emulate_media(color_scheme="dark")
        page.screenshot(path=report.path("-narrow.png"), full_page=True)
    report.check("the rerun", verdict, verdict.startswith("The same text"))
    report.finish()


if __name__ == "__main__":
    main()
