"""Quantises a checkpoint with each format's own library.

Each public function takes a dict of float matrices by tensor name. It returns the tensors to store, the matrices that
the library dequantises from them, and the checkpoint's `quantization_config`.
"""

import json
import tempfile
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import torch
from torch import nn


def _as_modules(matrices):
    """Builds a tree of nn.Linear modules whose state dict is `matrices`."""
    root = nn.Module()
    for name, matrix in matrices.items():
        *parents, leaf, _ = name.split(".")
        module = root
        for parent in parents:
            if not hasattr(module, parent):
                module.add_module(parent, nn.Module())
            module = getattr(module, parent)
        module.add_module(leaf, nn.Linear(matrix.shape[1], len(matrix), bias=False))
        getattr(module, leaf).weight.data = matrix.clone()
    return root


def _calibrate(module):
    """Sets a module's scales and zero points from the minimum and maximum of each block of its weight."""
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    weight = module.weight.data
    arguments = module.quantization_scheme.weights
    global_scale = None
    rows, columns = (*module.weight_scale.shape, 1)[:2]
    blocks = weight.view(rows, len(weight) // rows, columns, -1)
    if hasattr(module, "weight_global_scale"):
        global_scale = generate_gparam(weight.min().float(), weight.max().float())
        module.weight_global_scale.data = global_scale
    scale, zero = calculate_qparams(blocks.amin((1, 3)), blocks.amax((1, 3)), arguments, global_scale)
    module.weight_scale.data = scale.view_as(module.weight_scale).to(module.weight_scale.dtype)
    module.weight_zero_point.data = zero.view_as(module.weight_zero_point)


def compressed_tensors(matrices, groups, ignore=()):
    """`groups` is a list of (target modules, the name of a preset, changes to the preset's weight arguments)."""
    from compressed_tensors import ModelCompressor
    from compressed_tensors.compressors.nvfp4 import base as nvfp4
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config, preset_name_to_scheme

    schemes = {}
    for index, (targets, preset, changes) in enumerate(groups):
        scheme = preset_name_to_scheme(preset, targets)
        scheme.weights = scheme.weights.model_copy(update=changes)
        schemes[f"group_{index}"] = scheme
    model = _as_modules(matrices)
    apply_quantization_config(model, QuantizationConfig(config_groups=schemes, ignore=list(ignore)))
    for module in model.modules():
        if hasattr(module, "weight_scale"):
            _calibrate(module)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    stored = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text("{}")
        compressor.update_config(folder)
        config = json.loads(Path(folder, "config.json").read_text())["quantization_config"]
    # By default the library dequantises FP4 to bf16, which would round the expected values.
    with patch.object(nvfp4, "unpack_fp4_from_uint8", partial(nvfp4.unpack_fp4_from_uint8, dtype=torch.float32)):
        compressor.decompress_model(model)
    return stored, {name: model.state_dict()[name] for name in matrices}, config


def modelopt(matrices, algorithm_of):
    """`algorithm_of` takes a tensor's name, and returns "NVFP4", "FP8", or None to leave it unquantised."""
    from modelopt.torch.quantization.qtensor import FP8QTensor, NVFP4QTensor

    stored = dict(matrices)
    values = dict(matrices)
    layers = {}
    for name, matrix in matrices.items():
        algorithm = algorithm_of(name)
        if algorithm == "NVFP4":
            packed, scale, global_scale = NVFP4QTensor.quantize(matrix, 16)
            values[name] = packed.dequantize(
                torch.float32, scale=scale, double_scale=global_scale, block_sizes={-1: 16}
            )
            stored[f"{name}_scale_2"] = global_scale
        elif algorithm == "FP8":
            packed, scale = FP8QTensor.quantize(matrix)
            values[name] = packed.dequantize(torch.float32, scale=scale)
        else:
            continue
        module = name.removesuffix(".weight")
        stored |= {name: packed._quantized_data, f"{name}_scale": scale, f"{module}.input_scale": torch.tensor(1.0)}
        layers[module] = {"quant_algo": algorithm}
    return stored, values, {"quant_method": "modelopt", "quant_algo": "MIXED_PRECISION", "quantized_layers": layers}


def block_fp8(matrices, block):
    """Uses transformers' quantiser, which skips any matrix whose shape isn't a multiple of the block's."""
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

    settings = SimpleNamespace(quantization_config=SimpleNamespace(weight_block_size=block, scale_fmt="float"))
    stored = Fp8Quantize(settings).convert(matrices)
    values = {
        name: Fp8Dequantize(settings)._dequantize_one(stored[name], stored[f"{name}_scale_inv"], torch.float32)
        for name in matrices
        if f"{name}_scale_inv" in stored
    }
    return stored, values, {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": block}


def mxfp4(stacks):
    """Stores random bytes in gpt-oss's format, as transformers' quantiser needs a GPU. Its dequantiser doesn't."""
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    stored = {}
    values = {}
    for name, stack in stacks.items():
        experts, inputs, outputs = stack.shape
        blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
        scales = torch.randint(120, 124, blocks.shape[:-1], dtype=torch.uint8)
        stored |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        values[name] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    return stored, values, {"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn", "lm_head"]}


def _pack_words(values, bits, order=None):
    """Packs the last axis into int32 words. `order` says which value goes in each place, from the lowest bits up."""
    per_word = 32 // bits
    grouped = values.long().unflatten(-1, (-1, per_word))[..., order or list(range(per_word))]
    return (grouped << (bits * torch.arange(per_word))).sum(-1).to(torch.int32)


def input_major(matrices, method, bits=4, group_size=32, symmetric=False):
    """GPTQ or AWQ, as their layouts are described. `loadtests.formats` checks the reader on AutoRound's own files."""
    stored = {}
    values = {}
    order = [0, 2, 4, 6, 1, 3, 5, 7] if method == "awq" else None
    for name, matrix in matrices.items():
        if "lm_head" in name:
            stored[name] = values[name] = matrix
            continue
        groups = matrix.unflatten(1, (-1, matrix.shape[1] if group_size == -1 else group_size))
        scales = (groups.abs().amax(-1) / 2 ** (bits - 1)).half()
        spread = 0 if symmetric else torch.randint(-2, 3, scales.shape, generator=torch.Generator().manual_seed(0))
        zeros = torch.full(scales.shape, 2 ** (bits - 1)) + spread
        codes = (groups / scales[..., None] + zeros[..., None]).round().clamp(0, 2**bits - 1)
        values[name] = ((codes - zeros[..., None]) * scales[..., None]).flatten(1)
        codes = codes.flatten(1)
        parts = {
            "qweight": _pack_words(codes.T, bits, order) if method == "awq" else _pack_words(codes, bits).T,
            "qzeros": _pack_words(zeros.T - int(method == "gptq"), bits, order),
            "scales": scales.T,
        }
        if method == "gptq":
            parts |= {"g_idx": torch.arange(matrix.shape[1]).int() // groups.shape[2], "bias": torch.zeros(len(matrix))}
        stored |= {name.replace(".weight", f".{key}"): part.contiguous() for key, part in parts.items()}
    return stored, values, {"quant_method": method, "bits": bits, "group_size": group_size, "sym": symmetric}
