"""Splits a test's cases between the everyday suite and the slow one."""

import pytest


def slow_except(cases, everyday):
    """Returns the cases for `parametrize`, with all but the `everyday` ones marked slow."""
    assert all(case in cases for case in everyday)
    return [pytest.param(case, marks=[] if case in everyday else [pytest.mark.slow]) for case in cases]
