"""Makes a flag of each setting, and merges flags over the config file."""

import inspect
import os
from collections.abc import Callable
from dataclasses import fields
from pathlib import Path
from typing import Annotated, Any, TypeVar

import typer

from raydec.cli.config_file import read_config_file
from raydec.core.settings import EngineSettings, ServeSettings

Settings = TypeVar("Settings", bound=EngineSettings)
Command = TypeVar("Command", bound=Callable[..., None])
ConfigOption = Annotated[Path | None, typer.Option(help="A YAML file with any of these flags as keys. Flags win.")]


def with_flags(settings: type[EngineSettings], only: tuple[str, ...] = ()) -> Callable[[Command], Command]:
    """Replaces a command's `**flags` with an option for each setting. One that isn't given is None."""

    def decorate(command: Command) -> Command:
        signature = inspect.signature(command)
        parameters = [p for p in signature.parameters.values() if p.kind is not p.VAR_KEYWORD]
        for setting in fields(settings):
            if setting.name in signature.parameters or (only and setting.name not in only):
                continue
            rule = setting.metadata
            metavar = "|".join([*rule["words"], *(["N"] if rule["kind"] is int else [])]) or None
            option = typer.Option(
                help=rule["help"] + ("" if setting.default is None else f" Default: {str(setting.default).lower()}."),
                metavar=metavar,
                show_default=False,
                rich_help_panel="Engine" if setting.name in EngineSettings.__dataclass_fields__ else "Server",
            )
            kind = bool | None if rule["kind"] is bool else str | None
            annotation = Annotated[kind, option]  # type: ignore[valid-type]
            parameters.append(
                inspect.Parameter(setting.name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)
            )
        command.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
        command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return command

    return decorate


def merge_settings(kind: type[Settings], config: Path | None, flags: dict[str, Any]) -> Settings:
    """One file serves every command: each takes the keys that it knows."""
    values = read_config_file(config) if config else {}
    if key := os.environ.get("RAYDEC_API_KEY"):
        values["api_key"] = key
    values |= {name: value for name, value in flags.items() if value is not None}
    whole = ServeSettings.from_mapping(values)
    return kind(**{setting.name: getattr(whole, setting.name) for setting in fields(kind)})
