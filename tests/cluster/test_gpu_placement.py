"""Which GPU each of a replica's actors is given, at TP 4 over two hosts. It needs no GPU: see pretend_gpus.py."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def gpus(tiny, tmp_path_factory):
    """The GPU ids of each host, each rank, the first drafter and its replacement."""
    folder = tmp_path_factory.mktemp("placement")
    # With Triton's interpreter on, the GPU kernels would run on the CPU and reserve no GPU.
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, Path(__file__).with_name("pretend_gpus.py"), tiny(), folder]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    return json.loads((folder / "placement.json").read_text())


def test_each_rank_has_a_gpu_of_its_own(gpus):
    assert sorted(gpus["ranks"]) == [[0], [1], [2], [3]]


def test_consecutive_ranks_share_a_host(gpus):
    ranks = gpus["ranks"]
    assert [sorted(host) for host in gpus["hosts"]] == [sorted(ranks[0] + ranks[1]), sorted(ranks[2] + ranks[3])]


def test_a_draft_model_shares_the_gpu_of_rank_0_whether_it_is_placed_first_or_last(gpus):
    assert gpus["first_drafter"] == gpus["restarted_drafter"] == gpus["ranks"][0]
