"""A command that also takes the command line of `vllm serve`, which it rewrites before typer parses it."""

import re
from collections import deque
from collections.abc import Mapping
from typing import Any

from typer.core import TyperCommand

from raydec.cli import vllm_flags
from raydec.core.errors import SetupError

_FLAG = re.compile(r"--?[A-Za-z]")


def _take_values(words: deque[str]) -> list[str]:
    values = []
    while words and not _FLAG.match(words[0]):
        values.append(words.popleft())
    return values


def _take_value(flag: str, words: deque[str]) -> str:
    if not words:
        raise SetupError(f"{flag} needs a value")
    return words.popleft()


def rewrite_arguments(arguments: list[str], takes_value: Mapping[str, bool]) -> list[str]:
    """`takes_value` has each of the command's own flags. They come last in the result, so they win."""
    positional: list[str] = []
    own: list[str] = []
    options: dict[str, str] = {}
    unsupported: list[str] = []
    words = deque(arguments)
    while words:
        word = words.popleft()
        if word == "--" or not _FLAG.match(word):
            positional += [word] if word != "--" else [words.popleft() for _ in range(len(words))]
            continue
        flag, has_value, value = word.partition("=")
        name = vllm_flags.long_name(flag)
        flag = f"--{name.replace('_', '-')}" if flag.startswith("--") else flag
        if name.removeprefix("no_") in vllm_flags.SWITCHES:
            options[name.removeprefix("no_")] = value if has_value else str(not name.startswith("no_"))
        elif takes_value.get(flag) is False:
            own.append(flag + has_value + value)
        elif flag in takes_value or name == "model" or vllm_flags.is_vllm_option(name):
            value = value if has_value else _take_value(flag, words)
            # Before the model, a second word would be the model itself.
            further = _take_values(words) if positional or "--model" in arguments else []
            if name == "model":
                positional.append(value)
            elif name == "served_model_name":
                value = ",".join([value, *further])
                further = []
            elif name == "api_key" and further:
                raise SetupError("--api-key takes one key; give several with --api-keys-file")
            if flag not in takes_value and name != "model":
                options[name] = value
            elif name != "model" and (translated := vllm_flags.own_value(name, value)) is not None:
                own += [flag, translated]
            positional += [] if name == "cudagraph_capture_sizes" else further
        else:
            unsupported.append(name)
            _take_values(words)
    if unsupported:
        raise vllm_flags.unsupported_error(unsupported, [vllm_flags.long_name(flag) for flag in takes_value])
    return [*_as_flags(vllm_flags.translate(options), takes_value), *own, "--", *positional]


def _as_flags(settings: Mapping[str, str], takes_value: Mapping[str, bool]) -> list[str]:
    flags = []
    for name, value in settings.items():
        name = name.replace("_", "-")
        if takes_value[f"--{name}"]:
            flags += [f"--{name}", value]
        else:
            flags.append(f"--{name}" if value.lower() == "true" else f"--no-{name}")
    return flags


class VllmCompatibleCommand(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        takes_value = {
            flag: not getattr(parameter, "is_flag", False)
            for parameter in self.get_params(ctx)
            for flag in (*parameter.opts, *parameter.secondary_opts)
            if flag.startswith("-")
        }
        return super().parse_args(ctx, rewrite_arguments(args, takes_value))
