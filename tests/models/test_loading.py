"""Reading a checkpoint ahead, and starting from packed shards."""

import os
import shutil
import warnings
from collections import Counter
from pathlib import Path

import pytest
import torch

from raydec import SetupError
from raydec.core.settings import EngineSettings
from raydec.engine.startup.checkpoints import open_checkpoint
from raydec.engine.startup.packing import write_shards
from raydec.engine.startup.resolve import resolve_config
from raydec.models.sharding import Shard
from raydec.models.weights import packed_shard, slice_reader
from raydec.models.weights.checkpoint import Checkpoint
from raydec.models.weights.loader import load_decoder
from raydec.models.weights.tensor_files import TensorFiles
from raydec_kernels import load_kernels
from tests.checkpoints import edit_config
from tests.models.marks import slow_except
from tests.models.passes import TOKENS, our_logits

PROMPT = TOKENS[:5]


def resolved_of(folder, **settings):
    return resolve_config(EngineSettings(model=str(folder), **settings))[0]


def copy_of(model, tmp_path):
    return Path(shutil.copytree(model, tmp_path / "model"))


def pack(folder, **settings):
    return list(write_shards(resolved_of(folder, **settings)))


CASES = [
    ("gpt_oss", {"tp": 2, "pp": 2}),  # biases and a clamp
    ("glm_moe_dsa", {"quantize": "int4"}),
    ("deepseek_v3", {"tp": 2, "decode_context_parallel": True, "expert_parallel": True}),
    ("qwen3_5_text", {"quantize": "int8"}),  # a tied head, and vectors that are computed with as they load
    ("llama", {"kernels": "gpu", "quantize": "int4"}),
]


@pytest.mark.parametrize("case", slow_except(CASES, CASES[:2]), ids=str)
def test_shards_give_the_same_bits_without_a_read_of_the_checkpoint(tiny, tmp_path, monkeypatch, case):
    family, settings = case
    folder = copy_of(tiny(family), tmp_path)
    expected = our_logits(folder, PROMPT, **settings)
    monkeypatch.setattr(packed_shard, "_CHUNK_BYTES", 4096)
    assert len(set(pack(folder, **settings))) == settings.get("tp", 1) * settings.get("pp", 1)
    monkeypatch.setattr(Checkpoint, "read", None)
    assert torch.equal(our_logits(folder, PROMPT, **settings), expected)


def flip_a_bit(position):
    def spoil(shard):
        content = bytearray(shard.read_bytes())
        content[position] ^= 1
        shard.write_bytes(content)

    return spoil


SPOILERS = {
    "is damaged": flip_a_bit(10_000),
    "is damaged:": flip_a_bit(-100),  # in the index
    "is of format 0": flip_a_bit(-12),
    "is cut off": lambda shard: os.truncate(shard, 20_000),
    "is cut off:": lambda shard: os.truncate(shard, 0),
    "another copy of the weights": lambda shard: os.utime(shard.parents[1] / "model.safetensors", (1, 1)),
    "another config": lambda shard: edit_config(shard.parents[1], max_position_embeddings=999),
}


@pytest.mark.parametrize("problem", SPOILERS)
def test_a_shard_that_cannot_be_trusted_is_passed_over_with_a_warning(tiny, tmp_path, problem):
    folder = copy_of(tiny("llama"), tmp_path)
    (shard,) = pack(folder)
    SPOILERS[problem](shard)
    with pytest.warns(UserWarning, match=problem):
        logits = our_logits(folder, PROMPT)
    assert torch.equal(logits, our_logits(tiny("llama"), PROMPT))


def test_a_shard_for_other_settings_is_not_used(tiny, tmp_path):
    folder = copy_of(tiny("llama"), tmp_path)
    pack(folder, quantize="int4")
    with warnings.catch_warnings(action="error"):
        assert torch.equal(our_logits(folder, PROMPT), our_logits(tiny("llama"), PROMPT))


def test_a_full_disk_is_named_and_keeps_the_earlier_shard(tiny, tmp_path, monkeypatch):
    folder = copy_of(tiny("llama"), tmp_path)
    (shard,) = pack(folder)
    before = shard.read_bytes()

    def no_space(descriptor):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", no_space)
    with pytest.raises(SetupError, match=r"can't write .*bin: No space left"):
        pack(folder)
    assert list(shard.parent.iterdir()) == [shard]
    assert shard.read_bytes() == before


@pytest.mark.parametrize("budget", [1, 10_000])
def test_reading_ahead_reads_each_slice_once_and_keeps_to_its_budget(tiny, monkeypatch, budget):
    checkpoint = open_checkpoint(resolved_of(tiny("deepseek_v3")).target)
    expected = our_logits(tiny("deepseek_v3"), PROMPT)
    monkeypatch.setattr(slice_reader, "_MIN_BYTES", 0)
    monkeypatch.setattr(slice_reader, "_BUDGET_BYTES", budget)
    assert torch.equal(our_logits(tiny("deepseek_v3"), PROMPT), expected)

    reads = []
    held = []
    read = checkpoint.read
    take = slice_reader.SliceReader.read

    def take_and_look(reader, *what):
        sizes = [checkpoint.stored_bytes(tensor) for tensor, _ in reader._started]
        held.append(sum(sizes) if len(sizes) > 1 else 0)  # one slice may be larger than the budget
        return take(reader, *what)

    checkpoint.read = lambda *what: reads.append(what) or read(*what)
    monkeypatch.setattr(slice_reader.SliceReader, "read", take_and_look)
    load_decoder(checkpoint, load_kernels("cpu", 1), 16, Shard())
    assert set(Counter(reads).values()) == {1}
    assert budget // 2 <= max(held) <= budget


@pytest.mark.parametrize(
    "header", [b"[]", b'{"a": 1}', b'{"a": {"dtype": "U8", "shape": [2], "data_offsets": [0, 1]}}']
)
def test_a_header_that_is_not_what_it_should_be_is_refused(tmp_path, header):
    path = tmp_path / "model.safetensors"
    path.write_bytes(len(header).to_bytes(8, "little") + header + bytes(8))
    with pytest.raises(SetupError, match="is not a safetensors file"):
        TensorFiles([path])
