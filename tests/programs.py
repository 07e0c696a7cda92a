"""Skips tests that need a program which isn't installed. `.ci/run` checks for each one first, so CI skips none."""

import shutil

import pytest


def need(program):
    """Skips the calling test unless `program` is on the PATH."""
    if not shutil.which(program):
        pytest.skip(f"{program} is not installed")
