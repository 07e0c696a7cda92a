"""A real Chromium, for the console's tests and its screenshot."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager

from playwright.sync_api import Browser, sync_playwright


def find_chromium() -> str | None:
    return next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)


@contextmanager
def chromium() -> Iterator[Browser]:
    if (path := find_chromium()) is None:
        raise FileNotFoundError("the console is tested in Chromium: install it, as chromium on the PATH")
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=path) as browser:
        yield browser
