"""At every step of a running engine, a learned drafter computes the same logits as its upstream implementation.

A wrong drafter still gives the right text, so no test of the output could find these faults.
"""

import json
from dataclasses import replace

import pytest

from raydec import LLM, SetupError
from raydec.drafters import block, chain, learned
from raydec.engine.startup.drafter_kinds.learned import LearnedKind
from raydec.models.config import read_spec
from raydec.models.learned.dflash import DFlashSpec
from raydec.models.weights.source import locate_model
from tests.checkpoints import edit_config
from tests.drafters import upstream
from tests.drafters.logit_comparison import assert_logits_match
from tests.drafters.upstream import DRAFTER_FORMATS
from tests.models.marks import slow_except

EVERYDAY_FORMATS = ("dflash", "dflash2", "dspark", "eagle")


@pytest.mark.parametrize(
    "name",
    [name if name in EVERYDAY_FORMATS else pytest.param(name, marks=pytest.mark.slow) for name in DRAFTER_FORMATS],
)
def test_logits_match_upstream(tiny, tmp_path, monkeypatch, name):
    target = tiny(**upstream.TARGET)
    assert_logits_match(monkeypatch, target, tmp_path, DRAFTER_FORMATS[name](tmp_path, target))


@pytest.mark.parametrize(
    "family",
    slow_except(["deepseek_v3", "qwen3_5_moe_text", "qwen3_next", "glm4_moe", "deepseek_v32"], ["deepseek_v3"]),
)
def test_mtp_logits_match_transformers(tmp_path, monkeypatch, family):
    assert_logits_match(monkeypatch, str(tmp_path), "mtp", upstream.make_mtp(tmp_path, family))


@pytest.mark.slow
def test_settings_override_conventions_that_a_config_does_not_state(tiny, tmp_path, monkeypatch):
    target = tiny(**upstream.TARGET)
    reference = upstream.make_dspark(tmp_path, target)
    config = json.loads((tmp_path / "config.json").read_text())
    del config["sample_from_anchor"]
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert not DFlashSpec.read(locate_model(str(tmp_path)), read_spec(locate_model(target)))[1].sample_from_anchor

    def with_normed_last_tap(hidden_states, *arguments):
        hidden_states.of_engines = list(hidden_states)
        return reference(hidden_states, *arguments)

    settings = {"draft_first_row": "anchor", "draft_last_tap": "after_norm"}
    assert_logits_match(monkeypatch, target, tmp_path, with_normed_last_tap, **settings)


def test_domino_is_refused_even_under_dflashs_name(tiny, tmp_path):
    upstream.make_dflash(tmp_path, tiny(**upstream.TARGET))
    edit_config(tmp_path, projector_type="domino")
    with pytest.raises(SetupError, match="projector_type is 'domino'"):
        LLM(tiny(**upstream.TARGET), drafter=str(tmp_path))


def read_the_layer_before(monkeypatch):
    read_config = LearnedKind.read_config

    def misread(*arguments):
        spec, learned_spec = read_config(*arguments)
        first_tap, *other_taps = learned_spec.taps
        return spec, replace(learned_spec, taps=(first_tap - 1, *other_taps))

    monkeypatch.setattr(LearnedKind, "read_config", misread)


def read_the_position_before(monkeypatch):
    slot_mapping_of = learned.slot_mapping_of

    def shifted_slots(pages, positions):
        return slot_mapping_of(pages, [max(position - 1, 0) for position in positions])

    for module in (learned, block, chain):
        monkeypatch.setattr(module, "slot_mapping_of", shifted_slots)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["dflash", "eagle"])
@pytest.mark.parametrize("inject_fault", [read_the_layer_before, read_the_position_before])
def test_the_comparison_catches_a_hidden_state_that_is_off_by_one(tiny, tmp_path, monkeypatch, name, inject_fault):
    target = tiny(**upstream.TARGET)
    reference = DRAFTER_FORMATS[name](tmp_path, target)
    inject_fault(monkeypatch)
    with pytest.raises(AssertionError, match="not close"):
        assert_logits_match(monkeypatch, target, tmp_path, reference)
