"""Launches the machine's own Chromium through Playwright, for the console's tests and its screenshot."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager

from playwright.sync_api import Browser, sync_playwright

_PROGRAM_NAMES = ("chromium", "chromium-browser", "google-chrome")


def find_chromium() -> str | None:
    """Returns the path of Chromium or Chrome, or None if neither is on the PATH."""
    for name in _PROGRAM_NAMES:
        if path := shutil.which(name):
            return path
    return None


@contextmanager
def chromium() -> Iterator[Browser]:
    path = find_chromium()
    if path is None:
        raise FileNotFoundError("this needs Chromium; install it so that `chromium` is on the PATH")
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=path) as browser:
        yield browser
