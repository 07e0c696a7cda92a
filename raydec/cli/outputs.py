"""Checks a command's output files before it starts, so that a long run doesn't fail at its last step."""

import os
from importlib.util import find_spec
from pathlib import Path

from raydec.core.errors import SetupError


def _is_writable(path: Path) -> bool:
    if path.is_dir():
        return False
    return os.access(path if path.exists() else path.absolute().parent, os.W_OK)


def check_outputs(*paths: Path | None, chart: Path | None = None) -> None:
    """Raises SetupError if a file can't be written, or the chart can't be drawn. A path of None is skipped."""
    for path in filter(None, (*paths, chart)):
        if not _is_writable(path):
            raise SetupError(f"can't write {path}: it is a folder, or its folder is missing or read-only")
    if chart and chart.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise SetupError(f"a chart is a .png, .svg or .pdf file, not {chart}")
    if chart and not find_spec("matplotlib"):
        raise SetupError("a chart needs matplotlib: install raydec with its `charts` extra")
