"""Gives a command one flag for each setting, and merges its flags with the config file."""

import inspect
import os
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, TypeVar

import typer

from raydec.cli import vllm_flags
from raydec.cli.config_file import read_config_file
from raydec.core.setting_spec import SettingSpec, setting_specs
from raydec.core.settings import SECRET_VARIABLES, EngineSettings, ServeSettings

SettingsT = TypeVar("SettingsT", bound=EngineSettings)
CommandT = TypeVar("CommandT", bound=Callable[..., None])

MODEL_HELP = setting_specs(EngineSettings)["model"].help
ConfigOption = Annotated[
    Path | None, typer.Option(help="A YAML file of settings, with the flags' names as keys. Flags override it.")
]


def _flag_parameter(name: str, spec: SettingSpec) -> inspect.Parameter:
    """Returns the keyword parameter from which typer makes a setting's flag.

    Its default is None, so that a flag that isn't given doesn't override the config file. Numbers arrive as text,
    so that flags and config keys are checked by the same code.
    """
    help_text = spec.help
    if spec.default is not None:
        help_text += f" Default: {str(spec.default).lower()}."
    placeholders = [*spec.choices, "N"] if spec.value_type is int else spec.choices
    option = typer.Option(
        help=help_text,
        metavar="|".join(placeholders) or None,
        show_default=False,
    )
    flag_type = bool | None if spec.value_type is bool else str | None
    annotation = Annotated[flag_type, option]  # type: ignore[valid-type]
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)


def with_setting_flags(
    settings_class: type[EngineSettings], only: tuple[str, ...] = ()
) -> Callable[[CommandT], CommandT]:
    """Returns a decorator that gives a command one flag for each setting, or for those named in `only`.

    The command receives them in `**flags`, with None for each that wasn't given. A setting that the command already
    declares as a parameter gets no second flag.
    """

    def decorate(command: CommandT) -> CommandT:
        signature = inspect.signature(command)
        parameters = [each for each in signature.parameters.values() if each.kind is not each.VAR_KEYWORD]
        for name, spec in setting_specs(settings_class).items():
            if name not in signature.parameters and (not only or name in only):
                parameters.append(_flag_parameter(name, spec))
        command.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
        command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return command

    return decorate


def _with_own_names(values: dict[str, Any]) -> dict[str, Any]:
    """A config file may have been written for vLLM."""
    theirs = {name: value for name, value in values.items() if vllm_flags.is_vllm_option(name)}
    ours = {name: vllm_flags.own_value(name, value) for name, value in values.items() if name not in theirs}
    return vllm_flags.translate(theirs) | {name: value for name, value in ours.items() if value is not None}


def merge_settings(settings_class: type[SettingsT], config: Path | None, flags: dict[str, Any]) -> SettingsT:
    """Builds settings from the config file, then the keys' variables, then the flags. A later source wins.

    One file works for every command: all of its keys are checked, and those that `settings_class` lacks are dropped.
    """
    values = _with_own_names(read_config_file(config)) if config else {}
    values |= {name: key for name, variable in SECRET_VARIABLES.items() if (key := os.environ.get(variable))}
    values |= {name: value for name, value in flags.items() if value is not None}
    all_settings = ServeSettings.from_mapping(values)
    return settings_class(**{name: getattr(all_settings, name) for name in setting_specs(settings_class)})
