"""Reads which matrices a checkpoint quantises, and how, from its config. Whatever isn't understood is refused."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from fnmatch import translate
from functools import cache
from typing import Any

from raydec.core.errors import SetupError


@dataclass(frozen=True)
class QuantScheme:
    """A matrix's tensors are its name plus each of these suffixes."""

    kind: str  # int4, fp4 or fp8
    codes: str
    scales: str
    block: tuple[int, int]  # the outputs and inputs that share a scale; 0 stands for all
    scale_type: str | None = None  # in safetensors' words; None is any float
    factor: str | None = None  # one more scale, for the whole matrix
    divides: bool = False  # the factor does
    zeros: str | None = None


_MXFP4 = QuantScheme("fp4", "_blocks", "_scales", (1, 32), "U8")
_TENSOR_FP8 = QuantScheme("fp8", "", "_scale", (0, 0))
_MODELOPT_NVFP4 = QuantScheme("fp4", "", "_scale", (1, 16), "F8_E4M3", "_scale_2")
_MODELOPT = {"NVFP4": _MODELOPT_NVFP4, "W4A16_NVFP4": _MODELOPT_NVFP4, "FP8": _TENSOR_FP8}
_EVERYTHING = ".*"


@cache
def _compiled(pattern: str) -> re.Pattern[str]:
    return re.compile(pattern)


@dataclass(frozen=True)
class QuantizationConfig:
    rules: tuple[tuple[str, QuantScheme | None], ...] = ()  # the first pattern that matches a module decides
    on_load: bool = False  # layers that the checkpoint holds as floats become INT4

    def scheme_of(self, tensor: str) -> QuantScheme | None:
        module = tensor.removesuffix(".weight")
        return next((scheme for pattern, scheme in self.rules if _compiled(pattern).match(module)), None)

    @property
    def schemes(self) -> list[QuantScheme]:
        return list(dict.fromkeys(scheme for _, scheme in self.rules if scheme))


def _pattern(names: Any) -> str:
    """A name covers the modules inside it, and may leave out a wrapper's prefix."""
    if not isinstance(names, list | None):
        raise SetupError(f"quantization_config has {names!r} where a list of modules belongs")

    def one(name: str) -> str:
        if name.startswith("re:"):
            return name.removeprefix("re:")
        glob = translate(name).removesuffix("\\Z").removesuffix("\\z")
        return _EVERYTHING if name == "Linear" else rf"(?:.*\.)?{glob}(?:\.|$)"

    pattern = "|".join(f"(?:{one(name)})" for name in names or ()) or "(?!)"
    _compiled(pattern)
    return pattern


def _block(sizes: Any) -> tuple[int, int]:
    if not isinstance(sizes, list) or len(sizes) != 2 or not all(isinstance(n, int) and n > 0 for n in sizes):
        raise SetupError(f"a quantisation block must be two positive integers, not {sizes!r}")
    return sizes[0], sizes[1]


def _compressed_scheme(group: Mapping[str, Any], layout: str) -> QuantScheme | None:
    if (weights := group.get("weights")) is None:
        return None
    layout, strategy = group.get("format") or layout, weights.get("strategy") or "group"
    number, symmetric = f"{weights.get('type', 'int')}{weights.get('num_bits')}", weights.get("symmetric", True)
    if weights.get("actorder") in (True, "group", "dynamic"):
        raise SetupError("compressed-tensors weights in activation order (actorder) are not supported")
    block = {"tensor": (0, 0), "channel": (1, 0)}.get(strategy) or _block(
        weights.get("block_structure") if strategy == "block" else [1, weights.get("group_size")]
    )
    if (layout, number) == ("pack-quantized", "int4") and block[0] == 1:
        return QuantScheme("int4", "_packed", "_scale", block, zeros=None if symmetric else "_zero_point")
    if layout in ("float-quantized", "naive-quantized") and number == "float8" and symmetric:
        return QuantScheme("fp8", "", "_scale", block)
    if (layout, number) == ("nvfp4-pack-quantized", "float4"):
        return QuantScheme("fp4", "_packed", "_scale", block, "F8_E4M3", "_global_scale", divides=True)
    if (layout, number) == ("mxfp4-pack-quantized", "float4"):
        return QuantScheme("fp4", "_packed", "_scale", block, "U8")
    raise SetupError(f"compressed-tensors {number} weights ({layout}, by {strategy}) are not supported")


def _compressed(config: Mapping[str, Any]) -> list[tuple[str, QuantScheme | None]]:
    for key in ("sparsity_config", "transform_config"):
        if config.get(key) and config[key].get("format") != "dense":
            raise SetupError(f"compressed-tensors' {key} is not supported")
    groups = sorted(config["config_groups"].values(), key=lambda group: "Linear" in group["targets"])
    return [(_pattern(group["targets"]), _compressed_scheme(group, config["format"])) for group in groups]


def _modelopt_scheme(entry: Mapping[str, Any]) -> QuantScheme:
    algorithm = entry.get("quant_algo")
    if algorithm not in _MODELOPT:
        raise SetupError(f"ModelOpt's {algorithm} is not supported; these are: {', '.join(_MODELOPT)}")
    if _MODELOPT[algorithm].kind == "fp4" and entry.get("group_size", 16) != 16:
        raise SetupError(f"NVFP4 has groups of 16, not {entry['group_size']!r}")
    return _MODELOPT[algorithm]


def _modelopt(config: Mapping[str, Any]) -> list[tuple[str, QuantScheme | None]]:
    if config.get("quant_algo") != "MIXED_PRECISION":
        return [(_EVERYTHING, _modelopt_scheme(config))]
    modules: dict[QuantScheme, list[str]] = {}
    for name, entry in config["quantized_layers"].items():
        modules.setdefault(_modelopt_scheme(entry), []).append(name)
    return [(_pattern(names), scheme) for scheme, names in modules.items()]


def _fp8(config: Mapping[str, Any]) -> list[tuple[str, QuantScheme | None]]:
    if config.get("fmt", "e4m3") != "e4m3":
        raise SetupError(f"FP8 in {config['fmt']} is not supported; only e4m3 is")
    sizes = config.get("weight_block_size")
    inverse = QuantScheme(
        "fp8", "", "_scale_inv", _block(sizes) if sizes else (0, 0)
    )  # it multiplies, despite the name
    spellings = [inverse] if sizes else [_TENSOR_FP8, inverse]
    return [(_pattern(["lm_head", "in_proj_[ab]"]), None), *((_EVERYTHING, scheme) for scheme in spellings)]


_METHODS: dict[str, Callable[[Mapping[str, Any]], list[tuple[str, QuantScheme | None]]]] = {
    "compressed-tensors": _compressed,
    "fp8": _fp8,
    "modelopt": _modelopt,
    "mxfp4": lambda _: [(r".*\.experts\.", _MXFP4)],
}


def read_quantization(config: Any) -> QuantizationConfig:
    if not config:
        return QuantizationConfig()
    method = config.get("quant_method") if isinstance(config, dict) else config
    if not isinstance(config, dict) or not isinstance(method, str) or method not in _METHODS:
        raise SetupError(f"weights quantised with {method!r} are not supported; these are: {', '.join(_METHODS)}")
    try:
        lists = ("ignore", "exclude_modules", "modules_to_not_convert", "ignored_layers")
        return QuantizationConfig((*((_pattern(config.get(key)), None) for key in lists), *_METHODS[method](config)))
    except (KeyError, TypeError, AttributeError, re.error) as error:
        raise SetupError(f"its quantization_config is malformed: {error!r}") from error
