"""Writes the files that follow from raydec's settings and the chart's profiles: ./run python deploy/generate.py"""

import json
from dataclasses import Field, fields
from pathlib import Path
from typing import Any

import yaml

from raydec.cli.config_file import CONFIG_VERSION
from raydec.cluster.from_config import BINDING_SETTINGS
from raydec.core.settings import ServeSettings

DEPLOY = Path(__file__).resolve().parent
CHART = DEPLOY.parent / "helm" / "raydec"
Schema = dict[str, Any]

_BY_DEFAULT = {bool: "boolean", str: "string", int: "integer", list: "array"}
_COUNT = {"type": ["integer", "null"], "minimum": 1}
_CPUS = {"type": ["number", "string"], "exclusiveMinimum": 0, "pattern": r"^[0-9]+(\.[0-9]+)?m?$"}
_BYTES = {"type": ["string", "null"], "pattern": r"^[0-9]+(\.[0-9]+)?[MGT]i?$"}
_NAME = {"type": ["string", "null"], "pattern": r"^[a-z0-9][-.a-z0-9]*$"}


def _read(path: Path) -> dict[str, Any]:
    return dict(yaml.safe_load(path.read_text()))


def _chart_rules(values: dict[str, Any]) -> dict[str, Schema]:
    """For the chart's own keys, where the default's type doesn't say enough."""
    return {
        "gpu.type": {"enum": ["none", *_read(CHART / "files" / "gpus.yaml")]},
        "gpu.perNode": _COUNT,
        "image.pullPolicy": {"enum": ["Always", "IfNotPresent", "Never"]},
        "image.pullSecrets": {"type": "array", "items": _NAME},
        "cache.accessMode": {"enum": ["ReadWriteMany", "ReadWriteOnce"]},
        "upgrade.strategy": {"enum": ["NewCluster", "InPlace"]},
        "worker.rdma": {"type": "object", "propertyNames": {"pattern": "/"}, "additionalProperties": _COUNT},
        "volumes": {"type": "array", "items": {"type": "object", "required": ["name"]}},
        "volumeMounts": {"type": "array", "items": {"type": "object", "required": ["name", "mountPath"]}},
        "service.type": {"enum": ["ClusterIP", "NodePort", "LoadBalancer"]},
        "tracing.endpoint": {"type": ["string", "null"], "pattern": "^https?://"},
        "tracing.protocol": {"enum": ["http/protobuf", "grpc"]},
        "tracing.sampleRatio": {"type": "number", "minimum": 0, "maximum": 1},
        **dict.fromkeys(("head.cpu", "router.cpu"), _CPUS),
        **dict.fromkeys(("head.memory", "router.memory", "worker.memory", "cache.size"), _BYTES),
        **{f"secrets.{name}": _NAME for name in values["secrets"]},
    }


def _closed(properties: dict[str, Schema], defaults: dict[str, Any]) -> Schema:
    """Helm drops a key that is set to null, and the templates count on those that have a default."""
    required = [name for name, default in defaults.items() if default is not None]
    return {"type": "object", "properties": properties, "required": required, "additionalProperties": False}


def _chart_key(path: str, default: Any, rules: dict[str, Schema]) -> Schema:
    if path in rules:
        return rules[path]
    if default == {}:
        return {"type": "object", "additionalProperties": {"type": "string"}}
    if isinstance(default, dict):
        return _closed({name: _chart_key(f"{path}.{name}", inner, rules) for name, inner in default.items()}, default)
    return {"type": ["string", "null"] if default is None else _BY_DEFAULT[type(default)]}


def _setting(setting: Field[Any]) -> Schema:
    rule = setting.metadata
    schema: Schema = {"type": [_BY_DEFAULT[rule["kind"]], "null"]}
    if rule["kind"] is int:
        schema |= {"minimum": rule["low"], "maximum": rule["high"]}
    if rule["kind"] is str:
        schema |= {"minLength": 1}
    if rule["words"]:
        words = {"enum": list(rule["words"])}
        schema = {"anyOf": [words, schema]} if rule["kind"] is int else words
    return {"description": rule["help"]} | schema


def values_schema() -> Schema:
    values = _read(CHART / "values.yaml")
    rules = _chart_rules(values)
    properties = {setting.name: _setting(setting) for setting in fields(ServeSettings)}
    properties |= {name: _chart_key(name, default, rules) for name, default in values.items() if name not in properties}
    properties |= {"version": {"enum": [int(CONFIG_VERSION), CONFIG_VERSION]}, "global": {"type": "object"}}
    return {"$schema": "http://json-schema.org/draft-07/schema#"} | _closed(properties, values)


def plain_config(profile: Path) -> str:
    """A profile's settings, for `raydec serve --config`."""
    values, names = _read(profile), {setting.name for setting in fields(ServeSettings)}
    settings = {name: value for name, value in values.items() if name in names}
    if "gpu" in values:
        settings["kernels"] = "gpu"
    heading = [line for line in profile.read_text().splitlines() if line.startswith("#")]
    heading.append(f"# Written by deploy/generate.py from helm/raydec/profiles/{profile.name}")
    return "\n".join([*heading, yaml.safe_dump({"version": int(CONFIG_VERSION)} | settings, sort_keys=False)])


def generated() -> dict[Path, str]:
    heading = "# raydec's settings, and those that can't change in place. Written by deploy/generate.py\n"
    names = {"all": [setting.name for setting in fields(ServeSettings)], "binding": list(BINDING_SETTINGS)}
    return {
        CHART / "values.schema.json": json.dumps(values_schema(), indent=1) + "\n",
        CHART / "files" / "settings.yaml": heading + yaml.safe_dump(names, default_flow_style=None, width=110),
        **{DEPLOY / "profiles" / path.name: plain_config(path) for path in (CHART / "profiles").glob("*.yaml")},
    }


if __name__ == "__main__":
    for path, text in generated().items():
        path.write_text(text)
