import re

import huggingface_hub
import pytest

from loadtests.models import SMALL_MODEL
from raydec import SetupError
from raydec.models.weights.source import locate


def test_a_replica_with_an_empty_cache_fetches_the_commit_resolved_at_deploy_time(monkeypatch):
    source, asked = locate(SMALL_MODEL), []
    folder = source.weight_files()[0].parent
    assert re.fullmatch("[0-9a-f]{40}", source.commit)
    monkeypatch.setattr(huggingface_hub, "try_to_load_from_cache", lambda *_, **__: None)
    monkeypatch.setattr(
        huggingface_hub, "snapshot_download", lambda _, revision, **__: asked.append(revision) or folder
    )
    source.weight_files()
    assert set(asked) == {source.commit}


def test_a_model_that_the_hub_does_not_supply(monkeypatch):
    def refuse(*_, **__):
        raise OSError("404 Client Error\nand many lines of advice")

    monkeypatch.setattr(huggingface_hub, "snapshot_download", refuse)
    with pytest.raises(SetupError, match=r"org/nothing is not a folder here.*: 404 Client Error$"):
        locate("org/nothing")
