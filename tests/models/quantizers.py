"""Quantises a checkpoint with each format's own library.

Each function takes float matrices by name. It returns the tensors to store, the values that its library reads back
from them, and the `quantization_config`.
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
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    weight, arguments, whole = module.weight.data, module.quantization_scheme.weights, None
    rows, columns = (*module.weight_scale.shape, 1)[:2]
    blocks = weight.view(rows, len(weight) // rows, columns, -1)
    if hasattr(module, "weight_global_scale"):
        whole = module.weight_global_scale.data = generate_gparam(weight.min().float(), weight.max().float())
    scale, zero = calculate_qparams(blocks.amin((1, 3)), blocks.amax((1, 3)), arguments, whole)
    module.weight_scale.data = scale.view_as(module.weight_scale).to(module.weight_scale.dtype)
    module.weight_zero_point.data = zero.view_as(module.weight_zero_point)


def compressed_tensors(matrices, groups, ignore=()):
    """`groups` is a list of (targets, the library's preset, changes to its weights' arguments)."""
    from compressed_tensors import ModelCompressor
    from compressed_tensors.compressors.nvfp4 import base as nvfp4
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config, preset_name_to_scheme

    schemes = {}
    for index, (targets, preset, changes) in enumerate(groups):
        scheme = schemes[f"group_{index}"] = preset_name_to_scheme(preset, targets)
        scheme.weights = scheme.weights.model_copy(update=changes)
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
    # Its FP4 reader would round to bf16.
    with patch.object(nvfp4, "unpack_fp4_from_uint8", partial(nvfp4.unpack_fp4_from_uint8, dtype=torch.float32)):
        compressor.decompress_model(model)
    return stored, {name: model.state_dict()[name] for name in matrices}, config


def modelopt(matrices, algorithm_of):
    """`algorithm_of` gives NVFP4, FP8 or None for a name."""
    from modelopt.torch.quantization.qtensor import FP8QTensor, NVFP4QTensor

    stored, values, layers = dict(matrices), dict(matrices), {}
    for name, matrix in matrices.items():
        if (algorithm := algorithm_of(name)) == "NVFP4":
            packed, scale, whole = NVFP4QTensor.quantize(matrix, 16)
            values[name] = packed.dequantize(torch.float32, scale=scale, double_scale=whole, block_sizes={-1: 16})
            stored[f"{name}_scale_2"] = whole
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
    """By transformers, which leaves alone a matrix that the block doesn't divide."""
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
    """Random bytes in gpt-oss's layout, read by transformers: its quantiser needs a GPU."""
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    stored, values = {}, {}
    for name, (experts, inputs, outputs) in ((name, stack.shape) for name, stack in stacks.items()):
        blocks = stored[f"{name}_blocks"] = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
        scales = stored[f"{name}_scales"] = torch.randint(120, 124, blocks.shape[:-1], dtype=torch.uint8)
        values[name] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    return stored, values, {"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn", "lm_head"]}
