"""Each format's own library quantises a real model, whose perplexity must then stay near that of its bf16 weights."""

import shutil
from functools import cache, partial
from pydoc_data.topics import topics

import pytest
from safetensors.torch import load_file, save_file

from loadtests.perplexity import perplexity
from raydec.models.weights.source import SINGLE_FILE, locate_model
from tests.checkpoints import edit_config
from tests.hub import small_model
from tests.models import quantizers

pytestmark = pytest.mark.slow

# Each quantiser, and the most that it may multiply the perplexity by. `loadtests.formats` has the integer formats.
FORMATS = {
    "fp8 of transformers": (partial(quantizers.block_fp8, block=[64, 64]), 1.05),
    "fp8 of compressed-tensors": (
        partial(quantizers.compressed_tensors, groups=[(["Linear"], "FP8_DYNAMIC", {})]),
        1.05,
    ),
    "fp8 of modelopt": (partial(quantizers.modelopt, algorithm_of=lambda name: "FP8"), 1.05),
    "nvfp4 of modelopt": (partial(quantizers.modelopt, algorithm_of=lambda name: "NVFP4"), 1.4),
}


@cache
def perplexity_of(model):
    return perplexity(topics["execmodel"], chunks=2, model=str(model))  # prose from Python's own manual


@pytest.mark.parametrize("name", FORMATS)
def test_perplexity_stays_near_that_of_bf16(tmp_path, name):
    quantizer, limit = FORMATS[name]
    original = locate_model(small_model()).weight_files()[0].parent
    folder = shutil.copytree(original, tmp_path / "model", ignore=shutil.ignore_patterns(SINGLE_FILE))
    tensors = load_file(original / SINGLE_FILE)
    stored, _, config = quantizer({key: tensors.pop(key).float() for key in list(tensors) if "proj" in key})
    save_file(tensors | stored, folder / SINGLE_FILE)
    edit_config(folder, quantization_config=config)
    ratio = perplexity_of(folder) / perplexity_of(original)
    print(f"{name}: {ratio:.3f} times {perplexity_of(original):.1f}")
    assert ratio != 1
    assert ratio < limit
