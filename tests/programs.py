"""Tests that need a program skip where it is missing. .ci/run makes sure of them all, so that CI skips none."""

import shutil

import pytest


def need(program):
    if not shutil.which(program):
        pytest.skip(f"{program} is not installed")
