"""The registry of drafter kinds: how a kind is found, and what the rest of the code assumes about it."""

import json
import pickle
import subprocess
import sys

import pytest

from raydec import LLM, SamplingParams, SetupError
from raydec.core.settings import EngineSettings
from raydec.drafters.ngram import NgramDrafter
from raydec.engine.startup.drafter_kinds import DRAFTER_KINDS, find_model_kind
from raydec.engine.startup.drafter_kinds.base import ModelFreeDrafterKind
from raydec.engine.startup.resolve import resolve_config
from raydec.models.weights.source import locate_model

BUILD_THE_DRAFTER = """
import pickle, sys
from raydec.engine.startup.drafters import build_drafter
drafter = build_drafter(pickle.load(sys.stdin.buffer))
print(type(drafter).__name__, "torch" in sys.modules)
"""


def kind_of(config, folder):
    (folder / "config.json").write_text(json.dumps(config))
    key, _ = find_model_kind(str(folder), locate_model(str(folder)))
    return key


@pytest.mark.parametrize("key", DRAFTER_KINDS)
def test_the_settings_ignore_the_case_of_just_the_built_in_names(key):
    """`raydec.core.settings` can't import the registry, so it has its own list. Other values are paths or hub ids."""
    settings = EngineSettings(model="any", drafter=key.upper(), drafters=f"other={key.upper()}")
    expected = key if DRAFTER_KINDS[key].built_in else key.upper()
    assert settings.named_drafters == {"default": expected, "other": expected}


@pytest.mark.parametrize(
    ("config", "key"),
    [
        ({"architectures": ["DFlashDraftModel"]}, "dflash"),
        ({"architectures": ["Qwen3DSparkModel"]}, "dflash"),
        ({"architectures": ["LlamaForCausalLMEagle3"]}, "eagle3"),
        ({"speculators_model_type": "eagle3", "architectures": ["Anything"]}, "eagle3"),
        ({"architectures": ["LlamaForCausalLM"]}, "draft_model"),
        ({}, "draft_model"),
    ],
)
def test_a_checkpoint_is_recognised_by_its_config(tmp_path, config, key):
    assert kind_of(config, tmp_path) == key


@pytest.mark.parametrize("config", [{"architectures": ["EagleLlamaForCausalLM"]}, {"speculators_model_type": "mlp"}])
def test_an_unsupported_kind_is_refused_with_the_list_of_supported_ones(tmp_path, config):
    with pytest.raises(SetupError, match="these work: EAGLE-3, DFlash, DSpark, an ordinary language model"):
        kind_of(config, tmp_path)


def test_one_entry_in_the_registry_adds_a_kind(tiny, monkeypatch):
    drafter = NgramDrafter()

    class NewKind(ModelFreeDrafterKind):
        def build(self, resolved):
            return drafter

    monkeypatch.setitem(DRAFTER_KINDS, "new", NewKind(built_in=True))
    assert LLM(tiny(), drafter="new")._engine.drafter is drafter


def test_a_target_that_is_its_own_draft_model_accepts_its_drafts(tiny):
    llm = LLM(tiny(), drafter=tiny(), depth=3)
    answer = llm.generate([5, 6, 7], SamplingParams(max_tokens=13, seed=0, ignore_eos=True))
    assert answer.speculation.accepted == answer.speculation.drafted > 0


def test_building_the_ngram_drafter_does_not_import_torch(tiny):
    resolved, _ = resolve_config(EngineSettings(model=tiny(), drafter="ngram"))
    command = [sys.executable, "-c", BUILD_THE_DRAFTER]
    output = subprocess.run(command, input=pickle.dumps(resolved), stdout=subprocess.PIPE, check=True).stdout
    assert output.split() == [b"NgramDrafter", b"False"]
