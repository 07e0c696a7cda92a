"""Keeps our own CRDs in step with the chart and with the published CRDs, whichever the API server's tests use."""

import pytest
import yaml

from tests.deploy.chart import EVERY_OPTION, KIMI, render
from tests.deploy.crds import OWN_CRDS, published_crd_file, spec_schema

pytestmark = pytest.mark.slow

JSON_TYPES = {dict: "object", list: "array", str: "string", int: "integer", bool: "boolean"}


def declared_fields(schema, path="spec"):
    """Yields the path and the type of every field in a schema."""
    yield path, schema.get("type")
    for name, inner in schema.get("properties", {}).items():
        yield from declared_fields(inner, f"{path}.{name}")
    if "items" in schema:
        yield from declared_fields(schema["items"], f"{path}[]")


def used_fields(value, schema, path="spec"):
    """Yields the path and the type of every field in a value, but not inside a map or a pod template."""
    yield path, JSON_TYPES[type(value)]
    if isinstance(value, list):
        for item in value:
            yield from used_fields(item, schema.get("items", {}), f"{path}[]")
    elif "properties" in schema:
        for name, inner in value.items():
            yield from used_fields(inner, schema["properties"].get(name, {}), f"{path}.{name}")


@pytest.mark.parametrize("kind", OWN_CRDS)
def test_our_crd_declares_exactly_the_fields_that_the_chart_uses(kind):
    schema = spec_schema(OWN_CRDS[kind])
    rendered = render(KIMI, **EVERY_OPTION).one(kind)
    assert set(used_fields(rendered["spec"], schema)) == set(declared_fields(schema))


@pytest.mark.parametrize("kind", ["RayService", "PodMonitor"])
def test_our_crd_is_a_subset_of_the_published_one(kind):
    path = published_crd_file(kind)
    if not path:
        pytest.skip("the published CRDs are not part of the project")
    published = spec_schema(yaml.load(path.read_text(), yaml.CSafeLoader))
    assert set(declared_fields(spec_schema(OWN_CRDS[kind]))) <= set(declared_fields(published))
