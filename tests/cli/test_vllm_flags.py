"""`raydec serve` takes the command line of `vllm serve`."""

import os
import shlex
from dataclasses import asdict
from unittest import mock

import pytest
from typer.testing import CliRunner

from raydec import SetupError
from raydec.cli.main import app
from raydec.core.setting_spec import setting_specs
from raydec.core.settings import ServeSettings


def serve(command_line):
    """Returns the settings that differ from the defaults, and what was printed."""
    with mock.patch("raydec.cli.serve.run_server") as run_server, mock.patch.dict(os.environ):
        result = CliRunner().invoke(app, ["serve", *shlex.split(command_line)], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    defaults = asdict(ServeSettings(model="M"))
    settings = asdict(run_server.call_args.args[0])
    return {name: value for name, value in settings.items() if value != defaults[name]}, result.output


def test_a_typical_command_line_works_and_needless_flags_are_noted():
    settings, output = serve(
        "--trust-remote-code M --tensor-parallel-size 8 -ep --max_num_seqs=8 --max-model-len 32k --dtype auto"
        " --served-model-name a b --enable-auto-tool-choice --tool-call-parser kimi_k2 --kv-cache-dtype fp8_e4m3"
        " --gpu-memory-utilization 0.9 --no-enable-prefix-caching --compilation-config.cudagraph_mode FULL"
        """ --speculative-config '{"method": "eagle3", "model": "D", "num_speculative_tokens": 3, "parallel": 1}'"""
    )
    assert settings == {
        "tp": 8,
        "expert_parallel": True,
        "max_running": 8,
        "max_model_len": 32000,
        "served_model_name": "a,b",
        "kv_cache_dtype": "fp8",
        "prefix_cache": False,
        "drafter": "D",
        "max_depth": 3,
    }
    for words in (
        "Not needed: --trust-remote-code",
        "--enable-auto-tool-choice, --tool-call-parser",
        "config: parallel",
    ):
        assert words in output


@pytest.mark.parametrize(
    ("command_line", "settings"),
    [
        ("--model M -tp 2 -dp 3 -dcp 2", {"tp": 2, "min_replicas": 3, "decode_context_parallel": True}),
        ("--served-model-name a M --max-model-len 32K", {"served_model_name": "a", "max_model_len": 32768}),
        ("M --max-model-len -1 --api-key -x --enforce-eager", {"api_key": "-x", "disable_fast_paths": "cuda_graphs"}),
        ("M -sc.method qwen3_next_mtp --spec-tokens 2", {"drafter": "mtp", "max_depth": 2}),
        ("""M --allowed-origins '["https://a.example"]'""", {"cors_origins": "https://a.example"}),
        ("--tp 4 --tensor-parallel-size 2 -- M", {"tp": 4}),
    ],
)
def test_equivalents(command_line, settings):
    assert serve(command_line)[0] == settings


def test_a_config_file_may_have_vllms_names(tmp_path):
    (tmp_path / "a.yaml").write_text(
        "model: M\ntensor-parallel-size: 2\ntrust-remote-code: true\nmax-model-len: auto\n"
    )
    assert serve(f"--config {tmp_path}/a.yaml")[0] == {"tp": 2}


@pytest.mark.parametrize(
    ("command_line", "message"),
    [
        (
            "M --enable-lora --lora-modules a=b c=d --tp 2 --enable-eplb --max-runing 3",
            r"^not supported: --enable-lora \(.*LoRA.*\), --lora-modules .*, --enable-eplb, --max-runing .*max-running",
        ),
        ("M --speculative-config {", "--speculative-config can't be"),
        ("M --spec-method eagle3", "needs a model"),
        ("M --api-key a b", "^--api-key takes one key"),
        ("M --max-model-len 0.0015k", "must be an integer"),
        ("M -tp", "-tp needs a value"),
    ],
)
def test_what_cannot_work_is_named_in_one_message(command_line, message):
    with pytest.raises(SetupError, match=message):
        serve(command_line)


def test_help_has_every_flag_whole_at_80_columns():
    words = CliRunner().invoke(app, ["serve", "--help"], env={"COLUMNS": "80"}).output.split()
    assert {f"--{name.replace('_', '-')}" for name in setting_specs(ServeSettings)} - set(words) == {"--model"}
