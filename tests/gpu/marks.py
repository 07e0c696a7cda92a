"""Splits a parametrisation between the everyday suite and the slow one."""

import pytest


def slow_except(values, everyday):
    """Returns `values` as pytest parameters, of which all but those in `everyday` are marked slow."""
    assert set(everyday) <= set(values)
    return [value if value in everyday else pytest.param(value, marks=pytest.mark.slow) for value in values]
