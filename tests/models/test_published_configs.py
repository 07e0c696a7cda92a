"""Every published config in the shared data is either read as what it is, or refused by name with no weights there."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import transformers

from raydec import SetupError
from raydec.engine.startup.drafter_kinds import find_model_kind, read_learned_config
from raydec.engine.startup.resolve import load_tokenizer
from raydec.models.config import read_spec
from raydec.models.families import FAMILIES
from raydec.models.layers.mla import MlaSpec
from raydec.models.weights.source import locate_model
from raydec.text.files import read_text
from tests.checkpoints import save_model

DATA = Path(__file__).parents[3] / "shared/data"
needs_data = pytest.mark.skipif(not DATA.exists(), reason="the published configs are not beside the checkout")


def source_of(path, folder):
    folder = folder / path.stem
    folder.mkdir()
    shutil.copy(path, folder / "config.json")
    modelopt_file = path.with_name(path.name.replace("_config", "_hf_quant_config"))
    if modelopt_file != path and modelopt_file.exists():
        shutil.copy(modelopt_file, folder / "hf_quant_config.json")
    return locate_model(str(folder))


@needs_data
def test_each_model_is_read_or_refused_by_its_type(tmp_path, subtests):
    for path in sorted((DATA / "model-configs").glob("*_config.json")):
        if path.name.endswith("hf_quant_config.json"):
            continue
        with subtests.test(path.stem):
            config = json.loads(path.read_text())
            source = source_of(path, tmp_path)
            if config.get("model_type") not in FAMILIES:
                with pytest.raises(SetupError, match=f"model_type {config.get('model_type')!r} is not supported"):
                    read_spec(source)
                continue
            spec = read_spec(source)
            assert len(spec.layers) == config.get("text_config", config)["num_hidden_layers"]
            assert spec.quantization.schemes or not any(word in path.stem for word in ("FP8", "FP4"))


@needs_data
def test_each_drafter_is_read_as_its_own_kind_or_refused_by_name(tmp_path, tiny, subtests):
    small = read_spec(locate_model(tiny()))
    for path in sorted((DATA / "drafter-configs").glob("*.json")):
        with subtests.test(path.stem):
            config = json.loads(path.read_text())
            source = source_of(path, tmp_path)
            if refused := next((word for word in ("domino", "peagle") if word in path.stem), None):
                with pytest.raises(SetupError, match=f"is of the kind .*{refused}"):
                    find_model_kind(source.name, source)
                continue
            target = replace(
                small,
                hidden_size=config.get("target_hidden_size") or config["hidden_size"],
                vocab_size=config["vocab_size"],
                layers=small.layers[:1] * config.get("num_target_layers", 100),
            )
            kind, _ = find_model_kind(source.name, source)
            assert kind == ("dflash" if "dflash_config" in config else "eagle3")
            if "-vl-" in path.stem:  # for Qwen2.5-VL, which is not a family here
                with pytest.raises(SetupError, match=r"'mrope' is not supported|number of attention heads"):
                    read_learned_config(source, target)
                continue
            spec, _ = read_learned_config(source, target)
            attention = spec.layers[0].attention
            assert isinstance(attention, MlaSpec) == ("mla" in path.stem)
            head_dim = config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]
            assert isinstance(attention, MlaSpec) or attention.head_dim == head_dim


def test_a_multimodal_model_gets_the_tokenizer_that_transformers_gives_it(tmp_path):
    save_model(tmp_path, "qwen3_5")
    path = tmp_path / "tokenizer_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"tokenizer_class": "Qwen2Tokenizer"}))
    theirs = transformers.AutoTokenizer.from_pretrained(tmp_path)
    assert type(load_tokenizer(locate_model(str(tmp_path)))._inner) is type(theirs)


def test_gguf_is_refused_with_what_to_give_instead(tmp_path):
    path = tmp_path / "model.Q4_0.gguf"
    path.write_bytes(b"GGUF\3\0\0\0")
    for read in (lambda: locate_model(str(path)), lambda: locate_model("someone/Model-GGUF"), lambda: read_text(path)):
        with pytest.raises(SetupError, match=r"doesn't read GGUF.*safetensors"):
            read()
