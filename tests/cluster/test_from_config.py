"""Reading a deployment from a Serve config's arguments. No cluster starts."""

import pytest

from raydec.core.errors import SetupError

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:ray")  # importing Ray Serve gives dozens


@pytest.fixture
def read_deployment():
    from raydec.cluster.from_config import read_deployment  # here, so that collecting this file doesn't import Ray

    return read_deployment


def test_the_id_changes_only_with_a_setting_that_failover_depends_on(read_deployment, tiny):
    arguments = {"model": tiny()}
    original_id = read_deployment(arguments).id
    assert read_deployment(arguments | {"max_depth": 2, "max_queue": 5}).id == original_id
    assert read_deployment(arguments | {"tp": 2}).id != original_id


def test_the_api_key_comes_from_the_environment_and_only_its_hash_is_kept(read_deployment, tiny, monkeypatch):
    with pytest.raises(SetupError, match="RAYDEC_API_KEY"):
        read_deployment({"model": tiny(), "api_key": "a key"})
    monkeypatch.setenv("RAYDEC_API_KEY", "a key")
    deployment = read_deployment({"model": tiny()})
    assert deployment.key_digest
    assert deployment.settings.api_key is None
