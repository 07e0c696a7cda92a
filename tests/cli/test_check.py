"""`raydec check` passes what works, and says what is wrong with what doesn't."""

import re

import pytest
from typer.testing import CliRunner

from raydec.cli.main import app
from tests.chat_formats import CHAT_FORMATS
from tests.checkpoints import TEMPLATE, edit_config, save_model
from tests.drafters import upstream
from tests.hub import small_model


def check(*arguments):
    """Returns the exit status, and each subject's verdict and detail."""
    result = CliRunner().invoke(app, ["check", *map(str, arguments)], catch_exceptions=False)
    lines = re.findall(r"^(\w+) +([\w ]+): (.*)$", result.stdout, re.MULTILINE)
    return result.exit_code, {subject: (verdict, detail) for verdict, subject, detail in lines}


def test_a_wrong_tensor_is_named_and_nothing_is_loaded(tmp_path):
    save_model(tmp_path, "llama")
    edit_config(tmp_path, intermediate_size=60)
    status, found = check(tmp_path)
    assert (status, found["tensors"][0], found["tokenizer"][0], "perplexity" in found) == (1, "failed", "ok", False)
    assert "gate_proj.weight has shape" in found["tensors"][1]


@pytest.mark.parametrize(
    ("template", "verdict"),
    [(CHAT_FORMATS["qwen3.5"].template, "failed"), (TEMPLATE, "ok"), (TEMPLATE.replace("<|end|>", " END"), "failed")],
    ids=["calls without their newlines", "plain", "no end of turn"],
)
def test_a_template_that_is_not_parsed_back_fails(tiny, template, verdict):
    assert check(tiny(), "--no-load", "--chat-template", template)[1]["template"][0] == verdict


@pytest.mark.slow
def test_random_weights_fail_and_the_drafters_other_conventions_are_tried(tiny, tmp_path):
    target = tiny(**upstream.TARGET)
    upstream.DRAFTER_FORMATS["dflash"](tmp_path, target)
    status, found = check(target, "--drafter", tmp_path)
    assert (status, found["drafter default"][0], found["perplexity"][0]) == (1, "ok", "failed")
    assert re.findall(r"with ([^;]+)", found["acceptance"][1]) == [
        "--draft-first-row anchor",
        "--draft-last-tap before_norm",
        "--draft-last-tap before_norm --draft-first-row anchor",
    ]


@pytest.mark.slow
def test_a_real_model_passes_with_itself_as_the_drafter(tmp_path):
    (tmp_path / "prompts.txt").write_text("The capital of France is Paris, and the capital of Italy is Rome.")
    status, found = check(small_model(), "--drafter", small_model(), "--prompts", tmp_path / "prompts.txt")
    assert (status, {verdict for verdict, _ in found.values()}, len(found)) == (0, {"ok"}, 7)
