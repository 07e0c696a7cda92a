"""Ray's private names are used in one module only, and each of them exists in the installed Ray. No cluster starts.

Ray is imported inside the tests, so that collecting this file doesn't import it.
"""

import inspect
import pkgutil
import re
from pathlib import Path

import pytest

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:ray")  # importing Ray Serve gives dozens

PACKAGE = Path(__file__).parents[2] / "raydec"
INTERNALS = PACKAGE / "cluster" / "ray_internals.py"

# The private or undocumented functions that ray_internals.py calls, each with the parameters that it passes.
FUNCTIONS = {
    "ray._private.node:Node.start_api_server": [],
    "ray._private.node:Node.start_monitor": [],
    "ray._private.services:start_ray_process": ["command", "process_type"],
    "ray._private.services:_site_flags": [],
    "ray.experimental.internal_kv:internal_kv_get_gcs_client": [],
    "ray.serve.context:_get_global_client": [],
    "ray.serve._private.controller:ServeController.get_deployment_details": ["app_name", "deployment_name"],
}
# The private names that are reached through an object or a string, where no import statement shows them.
INDIRECT_NAMES = [
    "internal_kv",
    "_get_global_client",
    "get_deployment_details",
    "__internal_head__",
    "__serve_",
    "routing_context",
]
_PRIVATE_PATH = r"\bray(\.\w+)*\.(_(?!_)|experimental\b)|\b(serve|ray)\._(?!_)|\bray\.serve\.context\b"
_PRIVATE_IMPORT = r"from ray[\w.]* import (\([^)]*?|[^\n(]*?)\b(_|experimental\b)"
PRIVATE_USE = re.compile("|".join([_PRIVATE_PATH, _PRIVATE_IMPORT, *map(re.escape, INDIRECT_NAMES)]))


def test_no_other_module_uses_a_private_ray_name():
    users = [path for path in PACKAGE.rglob("*.py") if PRIVATE_USE.search(path.read_text("utf-8"))]
    assert users == [INTERNALS]


@pytest.mark.parametrize(
    "source",
    [
        "import ray._private.worker",
        "from ray.serve._private.common import ReplicaID",
        "from ray.experimental import state",
        "from ray.serve import (\n    run,\n    _run,\n)",
        "serve._run(application)",
        "resources = {'node:__internal_head__': 1}",
    ],
)
def test_the_search_finds_each_kind_of_private_use(source):
    assert PRIVATE_USE.search(source)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_each_private_function_exists(name):
    assert name.rpartition(":")[2].rpartition(".")[2] in INTERNALS.read_text("utf-8")
    parameters = inspect.signature(pkgutil.resolve_name(name)).parameters
    assert set(FUNCTIONS[name]) <= parameters.keys()


def test_each_private_attribute_and_string_exists():
    from ray._common.constants import HEAD_NODE_RESOURCE_NAME
    from ray._private import services
    from ray._raylet import InnerGcsClient
    from ray.serve._private.client import ServeControllerClient
    from ray.serve._private.replica import SERVE_BUILD_ASGI_APP_METHOD
    from ray.serve.request_router import PendingRequest

    from raydec.cluster import ray_internals

    assert ray_internals.HEAD_NODE_RESOURCE == HEAD_NODE_RESOURCE_NAME
    assert hasattr(ray_internals.LateBoundIngress, SERVE_BUILD_ASGI_APP_METHOD)
    assert "_site_flags" in services.start_raylet.__code__.co_names  # it builds the workers' command
    for operation in ("put", "keys", "multi_get", "del"):
        assert hasattr(InnerGcsClient, f"internal_kv_{operation}")  # GcsClient forwards its calls to this
    assert hasattr(InnerGcsClient, "get_draining_nodes")
    assert "_controller" in ServeControllerClient.__init__.__code__.co_names
    assert PendingRequest(args=[], kwargs={}, metadata=None, future=None).routing_context.should_backoff is False
