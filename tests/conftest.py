"""Fixtures for the whole suite, and the way that its tests are divided between pytest-xdist's workers."""

import functools
import os
from collections import Counter

import pytest
import torch
from hypothesis import settings

os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # must be set before Triton is imported
torch.set_num_threads(1)  # each xdist worker has one core, and a second thread would spin on the other's
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

_RAY_GROUP = "ray"


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """A function that returns the folder of a small random model. Each set of arguments is built only once."""
    from tests.checkpoints import save_model

    @functools.cache
    def make(family="qwen3_moe", **changes):
        return str(save_model(tmp_path_factory.mktemp(family), family, **changes))

    return make


@pytest.fixture(scope="module")
def browser():
    """A running Chromium. Tests that use it are skipped where there is none."""
    from loadtests.browser import chromium, find_chromium

    if not find_chromium():
        pytest.skip("chromium is not installed")
    with chromium() as running:
        yield running


def _starts_ray(item):
    """Under tests/cluster, a test that starts Ray either uses the shared server or is marked slow."""
    if item.nodeid.startswith("tests/cluster/shared_server/"):
        return True
    return item.nodeid.startswith("tests/cluster/") and item.get_closest_marker("slow") is not None


def _group_of(item):
    """Returns a test's xdist group, all of which runs on one worker.

    A file's tests form a group, so that they share their fixtures. The tests that start Ray form a single one, so that
    their clusters never run at the same time.
    """
    return _RAY_GROUP if _starts_ray(item) else item.path.stem


def pytest_configure(config):
    config.option.loadscopereorder = False  # makes xdist keep the order that is set below


@pytest.hookimpl(wrapper=True)
def pytest_collection_modifyitems(config, items):
    """Groups the tests, and orders the groups so that the workers finish together.

    The Ray group takes longest, so it starts first. The rest go from largest to smallest.
    """
    for item in items:
        item.add_marker(pytest.mark.xdist_group(_group_of(item)))
    result = yield  # the other hooks, which deselect tests by their markers
    if hasattr(config, "workerinput"):  # only under xdist
        groups = {item: _group_of(item) for item in items}
        sizes = Counter(groups.values())
        items.sort(key=lambda item: (groups[item] != _RAY_GROUP, -sizes[groups[item]], groups[item]))
    return result
