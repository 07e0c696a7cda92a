"""Checks the files that a command will write before its run, which may be long."""

import os
from importlib.util import find_spec
from pathlib import Path

from raydec.core.errors import SetupError


def check_outputs(*paths: Path | None, chart: Path | None = None) -> None:
    for path in filter(None, (*paths, chart)):
        if path.is_dir() or not os.access(path if path.exists() else path.absolute().parent, os.W_OK):
            raise SetupError(f"can't write {path}: it is a folder, or its folder is missing or read-only")
    if chart and chart.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise SetupError(f"a chart is a .png, .svg or .pdf file, not {chart}")
    if chart and not find_spec("matplotlib"):
        raise SetupError("a chart needs matplotlib: install raydec with its `charts` extra")
