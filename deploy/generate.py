"""Writes the files that are derived from raydec's settings and from the Helm chart's profiles.

These are the chart's schema and its list of settings, the profiles as plain config files, and the tables in
docs/configuration.md. Run it with `./run python deploy/generate.py`. A test fails if any of them is out of date.
"""

import json
import re
from pathlib import Path
from typing import Any

import yaml

from raydec.cli.config_file import CONFIG_VERSION
from raydec.cluster.from_config import BINDING_SETTINGS
from raydec.core.setting_spec import UNBOUNDED, SettingSpec, setting_specs
from raydec.core.settings import EngineSettings, ServeSettings

DEPLOY = Path(__file__).resolve().parent
CHART = DEPLOY.parent / "helm" / "raydec"
CONFIGURATION_PAGE = DEPLOY.parent / "docs" / "configuration.md"
Schema = dict[str, Any]

_SETTINGS = setting_specs(ServeSettings)
_JSON_TYPES = {bool: "boolean", str: "string", int: "integer", list: "array"}
_COUNT = {"type": ["integer", "null"], "minimum": 1}
_CPU_QUANTITY = {"type": ["number", "string"], "exclusiveMinimum": 0, "pattern": r"^[0-9]+(\.[0-9]+)?m?$"}
_BYTE_QUANTITY = {"type": ["string", "null"], "pattern": r"^[0-9]+(\.[0-9]+)?[MGT]i?$"}
_OBJECT_NAME = {"type": ["string", "null"], "pattern": r"^[a-z0-9][-.a-z0-9]*$"}
_POD_GROUPS = ("head", "router", "worker", "trainer")
_STRING_MAP = {"type": "object", "additionalProperties": {"type": "string"}}
# What each group of pods takes besides the keys that it has a default for.
_POD_OPTIONS = {
    "labels": _STRING_MAP,
    "annotations": _STRING_MAP,
    "affinity": {"type": "object", "propertyNames": {"enum": ["nodeAffinity", "podAffinity", "podAntiAffinity"]}},
    **dict.fromkeys(("priorityClassName", "schedulerName", "serviceAccountName", "runtimeClassName"), _OBJECT_NAME),
}


def _read_yaml(path: Path) -> dict[str, Any]:
    return dict(yaml.safe_load(path.read_text()))


def _explicit_schemas(values: dict[str, Any]) -> dict[str, Schema]:
    """Returns the schemas of the chart's own keys that can't be inferred from their defaults, by dotted path."""
    return {
        "gpu.type": {"enum": ["none", *_read_yaml(CHART / "files" / "gpus.yaml")]},
        "gpu.perNode": _COUNT,
        "image.pullPolicy": {"enum": ["Always", "IfNotPresent", "Never"]},
        "image.pullSecrets": {"type": "array", "items": _OBJECT_NAME},
        "cache.accessMode": {"enum": ["ReadWriteMany", "ReadWriteOnce"]},
        "upgrade.strategy": {"enum": ["NewCluster", "InPlace"]},
        "worker.rdma": {"type": "object", "propertyNames": {"pattern": "/"}, "additionalProperties": _COUNT},
        "volumes": {"type": "array", "items": {"type": "object", "required": ["name"]}},
        "volumeMounts": {"type": "array", "items": {"type": "object", "required": ["name", "mountPath"]}},
        "service.type": {"enum": ["ClusterIP", "NodePort", "LoadBalancer"]},
        "tracing.endpoint": {"type": ["string", "null"], "pattern": "^https?://"},
        "tracing.protocol": {"enum": ["http/protobuf", "grpc"]},
        "tracing.sampleRatio": {"type": "number", "minimum": 0, "maximum": 1},
        **dict.fromkeys(("head.cpu", "router.cpu", "trainer.cpu"), _CPU_QUANTITY),
        **dict.fromkeys(
            ("head.memory", "router.memory", "worker.memory", "trainer.memory", "cache.size"), _BYTE_QUANTITY
        ),
        **{f"secrets.{name}": _OBJECT_NAME for name in values["secrets"]},
    }


def _object_schema(properties: dict[str, Schema], defaults: dict[str, Any]) -> Schema:
    """Returns the schema of an object that refuses unknown keys.

    A key with a default is required: Helm drops a key that is set to null, and the templates rely on those keys.
    """
    required = [name for name, default in defaults.items() if default is not None]
    return {"type": "object", "properties": properties, "required": required, "additionalProperties": False}


def _chart_key_schema(path: str, default: Any, explicit: dict[str, Schema]) -> Schema:
    """Returns the schema of one of the chart's own keys, inferred from its default unless it has an explicit one."""
    if path in explicit:
        return explicit[path]
    if default == {}:
        return _STRING_MAP
    if isinstance(default, dict):
        properties = {name: _chart_key_schema(f"{path}.{name}", inner, explicit) for name, inner in default.items()}
        return _object_schema((_POD_OPTIONS if path in _POD_GROUPS else {}) | properties, default)
    return {"type": ["string", "null"] if default is None else _JSON_TYPES[type(default)]}


def _setting_schema(spec: SettingSpec) -> Schema:
    schema: Schema = {"type": [_JSON_TYPES[spec.value_type], "null"]}
    if spec.value_type is int:
        schema |= {"minimum": spec.minimum, "maximum": spec.maximum}
    if spec.value_type is str:
        schema |= {"minLength": 1}
    if spec.choices:
        choices = {"enum": list(spec.choices)}
        schema = {"anyOf": [choices, schema]} if spec.value_type is int else choices
    return {"description": spec.help} | schema


def values_schema() -> Schema:
    """Returns the JSON schema of the chart's values: raydec's settings, and the chart's own keys."""
    values = _read_yaml(CHART / "values.yaml")
    explicit = _explicit_schemas(values)
    properties = {name: _setting_schema(spec) for name, spec in _SETTINGS.items()}
    for name, default in values.items():
        if name not in properties:
            properties[name] = _chart_key_schema(name, default, explicit)
    properties |= {"version": {"enum": [int(CONFIG_VERSION), CONFIG_VERSION]}, "global": {"type": "object"}}
    # These aren't required, since `helm upgrade --reuse-values` from a chart without them would lack them.
    del values["trainer"]
    properties["disruptionBudget"]["required"].remove("allowOutage")
    return {"$schema": "http://json-schema.org/draft-07/schema#"} | _object_schema(properties, values)


def setting_names() -> str:
    """Returns the YAML file from which the chart's templates learn which values are raydec's settings."""
    heading = (
        "# Written by deploy/generate.py. `all` lists raydec's settings. `binding` lists those that can't change\n"
        "# in place, because a request can't move between replicas that differ in one.\n"
    )
    names = {"all": list(_SETTINGS), "binding": list(BINDING_SETTINGS)}
    return heading + yaml.safe_dump(names, default_flow_style=None, width=110)


def profile_as_config(profile: Path) -> str:
    """Returns a chart profile as a file for `raydec serve --config`, without the chart's own keys."""
    values = _read_yaml(profile)
    settings = {name: value for name, value in values.items() if name in _SETTINGS}
    if "gpu" in values:
        settings["kernels"] = "gpu"
    heading = [line for line in profile.read_text().splitlines() if line.startswith("#")]
    heading.append(f"# Written by deploy/generate.py from helm/raydec/profiles/{profile.name}")
    return "\n".join([*heading, yaml.safe_dump({"version": int(CONFIG_VERSION)} | settings, sort_keys=False)])


def _values_cell(spec: SettingSpec) -> str:
    values = [f"`{choice}`" for choice in spec.choices]
    if spec.value_type is bool:
        values += ["`true`", "`false`"]
    elif spec.value_type is int and spec.maximum == UNBOUNDED:
        values.append(f"{spec.minimum} or more")
    elif spec.value_type is int:
        values.append(f"{spec.minimum} to {spec.maximum}")
    return ", ".join(values) or "text"


def _settings_table(specs: dict[str, SettingSpec]) -> str:
    rows = ["| Key | Values | Default | Meaning |", "|---|---|---|---|"]
    for name, spec in specs.items():
        default = "" if spec.default in (None, "") else f"`{str(spec.default).lower()}`"
        meaning = re.sub(r"([*|])", r"\\\1", spec.help)
        rows.append(f"| `{name}` | {_values_cell(spec)} | {default} | {meaning} |")
    return "\n".join(rows)


def configuration_page() -> str:
    """Returns docs/configuration.md with a current table between each pair of markers. Its prose is kept."""
    engine = setting_specs(EngineSettings)
    server = {name: spec for name, spec in _SETTINGS.items() if name not in engine}
    page = CONFIGURATION_PAGE.read_text()
    for title, specs in (("engine", engine), ("server", server)):
        begin = f"<!-- begin {title} settings: written by deploy/generate.py -->"
        end = f"<!-- end {title} settings -->"
        before = page[: page.index(begin)]
        after = page[page.index(end) :]
        page = f"{before}{begin}\n\n{_settings_table(specs)}\n\n{after}"
    return page


def generated_files() -> dict[Path, str]:
    """Returns the text that each generated file should hold."""
    return {
        CHART / "values.schema.json": json.dumps(values_schema(), indent=1) + "\n",
        CHART / "files" / "settings.yaml": setting_names(),
        CONFIGURATION_PAGE: configuration_page(),
        **{DEPLOY / "profiles" / path.name: profile_as_config(path) for path in (CHART / "profiles").glob("*.yaml")},
    }


if __name__ == "__main__":
    for path, text in generated_files().items():
        path.write_text(text)
