"""Collects the public surface as lines, each of which states one fact.

`./run python -m tests.compatibility.surface` adds the new ones to the snapshot. It never removes any.
"""

import dataclasses
import inspect
import json
import re
import subprocess
import sys
import typing
from bisect import bisect_left
from pathlib import Path

import typer
import yaml
from prometheus_client.parser import text_string_to_metric_families

import raydec
from tests.compatibility import http_surface, internals, source_scan
from tests.compatibility.shapes import schema_rules

SNAPSHOT = Path(__file__).with_name("surface.txt")
UPDATE_COMMAND = "./run python -m tests.compatibility.surface"
_CHART = source_scan.ROOT / "helm" / "raydec"
_LARGEST = 2**31  # the top of a range that has no stated one


def collect():
    sections = (_python, _commands, _config, _metrics, _helm, _entry_points, http_surface.entries, source_scan.entries)
    return {entry for section in sections for entry in section()}


def read_snapshot():
    return set(SNAPSHOT.read_text("utf-8").splitlines())


def _python():
    for name in raydec.__all__:
        value = getattr(raydec, name)
        yield f"python {name}"
        yield from _class(name, value) if inspect.isclass(value) else _parameters(name, value)
    yield from (f"python RequestError.{name}" for name in vars(raydec.RequestError("field", "problem")))


def _class(name, kind):
    """A class outside `__all__` is named by the field that leads to it, so that it may be renamed."""
    bases = [base for base in kind.__mro__[:-1] if base.__module__ == "builtins"]
    yield from (f"python {name} derives from {base.__name__}" for base in bases)
    if inspect.isfunction(kind.__init__) and name in raydec.__all__:
        yield from _parameters(name, kind)
    for member, value in inspect.getmembers(kind):
        if member.startswith("_"):
            continue
        if isinstance(value, property):
            yield f"python {name}.{member}"
        elif inspect.isfunction(value) or inspect.ismethod(value):
            yield f"python {name}.{member}()"
            yield from _parameters(f"{name}.{member}", value)
    if dataclasses.is_dataclass(kind):
        hints = typing.get_type_hints(kind)
        for field in dataclasses.fields(kind):
            yield from _field(f"{name}.{field.name}", hints[field.name])


def _field(name, hint):
    yield f"python {name}"
    yield f"python {name} type {_type_name(hint)}"
    for inner in (hint, *typing.get_args(hint)):
        if dataclasses.is_dataclass(inner):
            yield from _class(name, inner)


def _type_name(hint):
    if arguments := typing.get_args(hint):
        outer = typing.get_origin(hint).__name__.replace("UnionType", "Union")
        return f"{outer}[{', '.join(map(_type_name, arguments))}]"
    return "record" if dataclasses.is_dataclass(hint) else getattr(hint, "__name__", str(hint))


def _parameters(name, function):
    parameters = [each for each in inspect.signature(function).parameters.values() if each.name != "self"]
    for position, parameter in enumerate(parameters):
        if parameter.kind is parameter.VAR_KEYWORD:
            yield f"python {name}(**)"
            continue
        entry = f"python {name}({parameter.name})"
        yield f"{entry} required" if parameter.default is parameter.empty else f"{entry} default {parameter.default!r}"
        if parameter.kind is not parameter.KEYWORD_ONLY:
            yield f"{entry} position {position}"


def _commands():
    root = typer.main.get_command(internals.command_line)
    subcommands = {
        f"{name} {subname}": subcommand
        for name, command in root.commands.items()
        for subname, subcommand in getattr(command, "commands", {}).items()
    }
    for name, command in {"raydec": root, **root.commands, **subcommands}.items():
        yield f"command {name}"
        arguments = [each for each in command.params if each.param_type_name == "argument"]
        for position, argument in enumerate(arguments):
            yield from _flag(f"command {name} argument {position}", argument)
        for option in command.params:
            for spelling in () if option in arguments else [*option.opts, *option.secondary_opts]:
                yield from _flag(f"command {name} {spelling}", option)


def _flag(entry, flag):
    """The default of a flag that stands for a config key is None here, and is held with that key."""
    hint = flag.type_descriptor.annotation
    kind = "str" if typing.get_origin(hint) is typing.Literal else _type_name(hint)
    yield f"{entry} {kind}, {'required' if flag.required else f'default {flag.default}'}"
    yield from (f"{entry} choice {choice}" for choice in _choices(flag))
    for bound in ("min", "max"):
        if getattr(flag, bound) is not None:
            yield f"{entry} {bound} {getattr(flag, bound)}"
    if flag.envvar:
        yield f"{entry} environment {flag.envvar}"


def _choices(flag):
    hint = flag.type_descriptor.annotation
    if typing.get_origin(hint) is typing.Literal:
        return typing.get_args(hint)
    return [word for word in (flag.metavar or "").split("|") if re.fullmatch(r"[a-z\d]+", word)]


def _config():
    """Types and ranges are found by trying values."""
    flags = {flag.name: flag for flag in typer.main.get_command(internals.command_line).commands["serve"].params}
    defaults = internals.read_settings({"model": "any"})
    del defaults["model"]
    yield "config model required"
    for key, default in defaults.items():
        yield f"config {key} default {json.dumps(default)}"
        words = _choices(flags[key]) if key in flags else []
        yield from (f"config {key} choice {word}" for word in words if _read(key, word) == word)
        if _read(key, "true") is True:
            yield f"config {key} type boolean"
        elif _read(key, "64") == 64:
            yield f"config {key} type integer from {_least(key)} to {_greatest(key)}"
        elif _read(key, "a=b") or _read(key, "*"):
            yield f"config {key} type text"


def _read(key, text):
    """None if it is refused. `tp` is large so that it doesn't limit `ranks_per_host`."""
    try:
        return internals.read_settings({"model": "any", "tp": _LARGEST, key: text})[key]
    except raydec.SetupError:
        return None


def _least(key):
    return bisect_left(range(65), True, key=lambda number: _read(key, str(number)) is not None)


def _greatest(key):
    if _read(key, str(_LARGEST)):
        return "any"
    return bisect_left(range(_LARGEST), True, lo=64, key=lambda number: _read(key, str(number)) is None) - 1


def _metrics():
    for family in text_string_to_metric_families(internals.metrics_page()):
        for sample in family.samples:
            entry = f"metric {sample.name}"
            yield f"{entry} type {family.type}"
            yield from (f"{entry} label {label}" for label in sample.labels)
            yield from (f"{entry} {label}={value}" for label, value in sample.labels.items() if value != "any")


def _helm():
    schema = json.loads((_CHART / "values.schema.json").read_text())
    yield from schema_rules("helm values", schema, schema)
    yield from _helm_defaults("helm values", yaml.safe_load((_CHART / "values.yaml").read_text()))
    yield from (f"helm profile {path.name}" for path in (_CHART / "profiles").glob("*.yaml"))


def _helm_defaults(path, value):
    if isinstance(value, dict) and value:
        for key, item in value.items():
            yield from _helm_defaults(f"{path}.{key}", item)
    else:
        yield f"{path} default {json.dumps(value)}"


def _entry_points():
    run = subprocess.run([sys.executable, "-m", "raydec", "--version"], capture_output=True, cwd=source_scan.ROOT)
    if run.stdout.startswith(b"raydec"):
        yield "entry point python -m raydec"
    if "build" in source_scan.names_in("raydec.cluster.from_config"):  # importing Ray would fix its settings too early
        yield "entry point raydec.cluster.from_config:build"


def main():
    held = read_snapshot()
    added = collect() - held
    SNAPSHOT.write_text("".join(f"{entry}\n" for entry in sorted(held | added)), "utf-8")
    print(*sorted(added), f"Added {len(added)} entries to {SNAPSHOT.name}.", sep="\n")


if __name__ == "__main__":
    main()
