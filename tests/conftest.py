import functools
import os

import pytest
import torch
from hypothesis import settings

os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it when it is imported
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """Gives the folder of a small random model, made once for each set of arguments."""
    from tests.checkpoints import save_model

    @functools.cache
    def make(family="qwen3_moe", **changes):
        return str(save_model(tmp_path_factory.mktemp(family), family, **changes))

    return make


@pytest.fixture(scope="module")
def browser():
    from loadtests.browser import chromium, find_chromium

    if not find_chromium():
        pytest.skip("chromium is not installed")
    with chromium() as running:
        yield running


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """A file's tests share a worker and so their fixtures. All that start Ray share one, so only one cluster runs."""
    for item in items:
        item.add_marker(
            pytest.mark.xdist_group("cluster" if item.nodeid.startswith("tests/cluster") else item.path.stem)
        )
