"""Reads from a checkpoint's `quantization_config` which of its matrices are quantised, and in what format.

Each supported `quant_method` is translated into one form, an ordered list of rules. A format that we don't implement
raises SetupError.
"""

import fnmatch
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

from raydec.core.errors import SetupError


@dataclass(frozen=True)
class QuantScheme:
    """How a quantised matrix is stored. Each of its tensors is named by the matrix's name plus one of the suffixes."""

    kind: str  # "int4", "int8", "fp4" or "fp8"
    codes_suffix: str  # of the quantised weights themselves
    scales_suffix: str
    block: tuple[int, int]  # the numbers of outputs and of inputs that share a scale; 0 stands for all of them
    scale_type: str | None = None  # the scales' safetensors type; None allows any ordinary float type
    global_scale_suffix: str | None = None  # of a second scale, which applies to the whole matrix
    divides_by_global_scale: bool = False  # instead of multiplying by it
    zero_points_suffix: str | None = None  # of the zero points, for asymmetric INT4
    quantized_inputs: bool = False  # whether the checkpoint was made to run with quantised activations too
    # "rows" packs each row's codes in order. The others are "signed bytes", "gptq", "gptq_v2" and "awq".
    layout: str = "rows"

    @property
    def is_input_major(self) -> bool:
        return self.layout in ("gptq", "gptq_v2", "awq")


# A regular expression for module names, and the scheme of those that match. None leaves them unquantised.
QuantRule = tuple[str, QuantScheme | None]

_PER_TENSOR = (0, 0)
_PER_CHANNEL = (1, 0)
_NVFP4_GROUP_SIZE = 16
_MXFP4 = QuantScheme("fp4", "_blocks", "_scales", block=(1, 32), scale_type="U8", quantized_inputs=True)
_PER_TENSOR_FP8 = QuantScheme("fp8", "", "_scale", block=_PER_TENSOR, quantized_inputs=True)
_MODELOPT_NVFP4 = QuantScheme(
    "fp4", "", "_scale", block=(1, _NVFP4_GROUP_SIZE), scale_type="F8_E4M3", global_scale_suffix="_scale_2"
)
_MODELOPT_SCHEMES = {
    "NVFP4": replace(_MODELOPT_NVFP4, quantized_inputs=True),
    "W4A16_NVFP4": _MODELOPT_NVFP4,
    "FP8": _PER_TENSOR_FP8,
}
# The keys under which different tools list the modules that they left unquantised.
_EXCLUSION_KEYS = ("ignore", "exclude_modules", "modules_to_not_convert", "ignored_layers")
_FUSED_TRANSFORM_LOCATIONS = ("weight_input", "weight_output")  # such a transform is already in the weights
_MATCH_ALL = ".*"
_MATCH_NONE = "(?!)"


@cache
def _compile(pattern: str) -> re.Pattern[str]:
    return re.compile(pattern)


@dataclass(frozen=True)
class QuantizationConfig:
    """Which of a model's matrices are quantised, and how. By default, none is."""

    rules: tuple[QuantRule, ...] = ()  # the first that matches a module applies
    on_load: str | None = None  # "int4" or "int8", if the checkpoint's float matrices are quantised while they load

    def scheme_of(self, tensor_name: str) -> QuantScheme | None:
        """The scheme that the config gives for a matrix, or None if it is unquantised."""
        module = tensor_name.removesuffix(".weight")
        return next((scheme for pattern, scheme in self.rules if _compile(pattern).match(module)), None)

    @property
    def schemes(self) -> list[QuantScheme]:
        """The distinct schemes of all rules, in order."""
        return list(dict.fromkeys(scheme for _, scheme in self.rules if scheme))


def _module_pattern(name: str) -> str:
    """Converts one entry of a list of modules: "re:" and a regular expression, the class name "Linear", or a glob.

    A glob also covers the modules inside the one that it names, and may leave out leading parts of the name, such as
    a multimodal model's "language_model.".
    """
    if name.startswith("re:"):
        return name.removeprefix("re:")
    if name == "Linear":
        return _MATCH_ALL
    unanchored = fnmatch.translate(name).removesuffix("\\Z").removesuffix("\\z")
    return rf"(?:.*\.)?{unanchored}(?:\.|$)"


def _modules_pattern(names: Any) -> str:
    """A regular expression that matches any module in a config's list."""
    if not isinstance(names, list | None):
        raise SetupError(f"quantization_config has {names!r} where a list of modules belongs")
    pattern = "|".join(f"(?:{_module_pattern(name)})" for name in names or ()) or _MATCH_NONE
    _compile(pattern)  # so that a malformed expression is reported while the config is read
    return pattern


def _read_block(sizes: Any) -> tuple[int, int]:
    if not isinstance(sizes, list) or len(sizes) != 2 or not all(isinstance(n, int) and n > 0 for n in sizes):
        raise SetupError(f"a quantisation block must be two positive integers, not {sizes!r}")
    return sizes[0], sizes[1]


def _compressed_tensors_block(weights: Mapping[str, Any], strategy: str) -> tuple[int, int]:
    fixed_block = {"tensor": _PER_TENSOR, "channel": _PER_CHANNEL}.get(strategy)
    if fixed_block:
        return fixed_block
    if strategy == "block":
        return _read_block(weights.get("block_structure"))
    return _read_block([1, weights.get("group_size")])


def _compressed_tensors_scheme(group: Mapping[str, Any], default_format: str) -> QuantScheme | None:
    """The scheme of one of `config_groups`, or None if that group quantises only activations."""
    weights = group.get("weights")
    if weights is None:
        return None
    storage_format = group.get("format") or default_format
    strategy = weights.get("strategy") or "group"
    number_type = f"{weights.get('type', 'int')}{weights.get('num_bits')}"
    symmetric = weights.get("symmetric", True)
    if weights.get("actorder") in (True, "group", "dynamic"):
        raise SetupError("compressed-tensors weights in activation order (actorder) are not supported")
    block = _compressed_tensors_block(weights, strategy)
    if storage_format == "pack-quantized" and number_type == "int4" and block[0] == 1:
        return QuantScheme("int4", "_packed", "_scale", block, zero_points_suffix=None if symmetric else "_zero_point")
    if number_type == "int8" and symmetric and storage_format == "pack-quantized":
        return QuantScheme("int8", "_packed", "_scale", block)
    if number_type == "int8" and symmetric and storage_format in ("int-quantized", "naive-quantized"):
        return QuantScheme("int8", "", "_scale", block, layout="signed bytes")
    if storage_format in ("float-quantized", "naive-quantized") and number_type == "float8" and symmetric:
        return QuantScheme("fp8", "", "_scale", block)
    if storage_format == "nvfp4-pack-quantized" and number_type == "float4":
        return QuantScheme(
            kind="fp4",
            codes_suffix="_packed",
            scales_suffix="_scale",
            block=block,
            scale_type="F8_E4M3",
            global_scale_suffix="_global_scale",
            divides_by_global_scale=True,
        )
    if storage_format == "mxfp4-pack-quantized" and number_type == "float4":
        return QuantScheme("fp4", "_packed", "_scale", block, scale_type="U8")
    raise SetupError(f"compressed-tensors {number_type} weights ({storage_format}, by {strategy}) are not supported")


def _compressed_tensors_rules(config: Mapping[str, Any]) -> list[QuantRule]:
    if config.get("sparsity_config") and config["sparsity_config"].get("format") != "dense":
        raise SetupError("compressed-tensors' sparsity_config is not supported")
    transforms = config.get("transform_config")
    for transform in transforms["config_groups"].values() if transforms else ():
        for location in (each["location"] for each in transform["apply"]):
            if location not in _FUSED_TRANSFORM_LOCATIONS:
                raise SetupError(f"compressed-tensors' transform_config is not supported at the location {location!r}")
    # A group that targets every Linear goes last, so that groups which name their modules take precedence.
    groups = sorted(config["config_groups"].values(), key=lambda group: "Linear" in group["targets"])
    rules = []
    for group in groups:
        scheme = _compressed_tensors_scheme(group, config["format"])
        if scheme and group.get("input_activations"):
            scheme = replace(scheme, quantized_inputs=True)
        rules.append((_modules_pattern(group["targets"]), scheme))
    return rules


def _modelopt_scheme(entry: Mapping[str, Any]) -> QuantScheme:
    algorithm = entry.get("quant_algo")
    if algorithm not in _MODELOPT_SCHEMES:
        raise SetupError(f"ModelOpt's {algorithm} is not supported; these are: {', '.join(_MODELOPT_SCHEMES)}")
    scheme = _MODELOPT_SCHEMES[algorithm]
    if scheme.kind == "fp4" and entry.get("group_size", _NVFP4_GROUP_SIZE) != _NVFP4_GROUP_SIZE:
        raise SetupError(f"NVFP4 has groups of {_NVFP4_GROUP_SIZE}, not {entry['group_size']!r}")
    return scheme


def _modelopt_rules(config: Mapping[str, Any]) -> list[QuantRule]:
    if config.get("quant_algo") != "MIXED_PRECISION":
        return [(_MATCH_ALL, _modelopt_scheme(config))]
    modules_by_scheme: dict[QuantScheme, list[str]] = {}
    for name, entry in config["quantized_layers"].items():
        modules_by_scheme.setdefault(_modelopt_scheme(entry), []).append(name)
    return [(_modules_pattern(names), scheme) for scheme, names in modules_by_scheme.items()]


def _fp8_rules(config: Mapping[str, Any]) -> list[QuantRule]:
    if config.get("fmt", "e4m3") not in ("e4m3", "float8_e4m3fn"):
        raise SetupError(f"FP8 in {config['fmt']} is not supported; only e4m3 is")
    block_size = config.get("weight_block_size")
    # Despite its name, `weight_scale_inv` multiplies the weights.
    block = _read_block(block_size) if block_size else _PER_TENSOR
    with_scale_inv = replace(_PER_TENSOR_FP8, scales_suffix="_scale_inv", block=block)
    # A per-tensor scale has either name. The second rule never applies first, but `Checkpoint` tries its scheme too.
    schemes = [with_scale_inv] if block_size else [_PER_TENSOR_FP8, with_scale_inv]
    never_quantized = _modules_pattern(["lm_head", "in_proj_[ab]", "in_proj_ba"])
    return [(never_quantized, None), *((_MATCH_ALL, scheme) for scheme in schemes)]


def _mxfp4_rules(config: Mapping[str, Any]) -> list[QuantRule]:
    """gpt-oss's format, in which only the routed experts are quantised."""
    return [(r".*\.experts\.", _MXFP4)]


def _input_major_rules(
    config: Mapping[str, Any], layout: str, kinds: Mapping[int, str], symmetric: bool
) -> list[QuantRule]:
    if config.get("bits") not in kinds:
        raise SetupError(f"{layout.upper()} at {config.get('bits')!r} bits is not supported, with these options")
    block = _PER_CHANNEL if config.get("group_size") == -1 else _read_block([1, config.get("group_size")])
    zero_points = None if symmetric else ".qzeros"
    scheme = QuantScheme(kinds[config["bits"]], ".qweight", ".scales", block, zero_points_suffix=zero_points)
    unquantized = _MATCH_NONE if config.get("lm_head") else _modules_pattern(["lm_head"])
    return [(unquantized, None), (_MATCH_ALL, replace(scheme, layout=layout))]


def _gptq_rules(config: Mapping[str, Any]) -> list[QuantRule]:
    layout = config.get("checkpoint_format") or config.get("format") or "gptq"
    if layout not in ("gptq", "gptq_v2") or config.get("pack_dtype", "int32") != "int32":
        raise SetupError(f"GPTQ in the format {layout!r}, or packed in other words than int32, is not supported")
    if config.get("desc_act") and config.get("group_size") != -1 and not config.get("static_groups"):
        raise SetupError("GPTQ weights in activation order (desc_act) are not supported")
    patterns = config.get("dynamic") or {}
    if not all(pattern.startswith("-:") for pattern in patterns):
        raise SetupError("GPTQ with other settings for some modules (dynamic) is not supported")
    symmetric = config.get("sym", True)
    rules = _input_major_rules(config, layout, {4: "int4", 8: "int8"} if symmetric else {4: "int4"}, symmetric)
    return [(_modules_pattern([f"re:{pattern[2:]}" for pattern in patterns]), None), *rules]


def _awq_rules(config: Mapping[str, Any]) -> list[QuantRule]:
    if str(config.get("version", "gemm")).lower() != "gemm":
        raise SetupError(f"AWQ's version {config['version']!r} is not supported; only 'gemm' is")
    return _input_major_rules(config, "awq", {4: "int4"}, symmetric=False)


_RULES_BY_METHOD: dict[str, Callable[[Mapping[str, Any]], list[QuantRule]]] = {
    "awq": _awq_rules,
    "compressed-tensors": _compressed_tensors_rules,
    "fp8": _fp8_rules,
    "gptq": _gptq_rules,
    "modelopt": _modelopt_rules,
    "mxfp4": _mxfp4_rules,
}


def read_quantization(config: Any) -> QuantizationConfig:
    """Parses the value of `quantization_config`, which is None for an unquantised checkpoint."""
    if not config:
        return QuantizationConfig()
    method = config.get("quant_method") if isinstance(config, dict) else config
    if method is None and "quant_algo" in config:  # as older versions of ModelOpt wrote it
        method = "modelopt"
    if not isinstance(config, dict) or not isinstance(method, str) or method not in _RULES_BY_METHOD:
        supported = ", ".join(_RULES_BY_METHOD)
        raise SetupError(f"weights quantised with {method!r} are not supported; these are: {supported}")
    try:
        exclusions = [(_modules_pattern(config.get(key)), None) for key in _EXCLUSION_KEYS]
        return QuantizationConfig(rules=(*exclusions, *_RULES_BY_METHOD[method](config)))
    except (KeyError, TypeError, AttributeError, re.error) as error:
        raise SetupError(f"its quantization_config is malformed: {error!r}") from error
