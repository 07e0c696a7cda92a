import functools
import os

import pytest
from hypothesis import settings

os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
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
