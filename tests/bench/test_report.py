"""The benchmark's rounds and report, and forced acceptance."""

import json

import pytest
from typer.testing import CliRunner

from raydec.bench.report import summarize
from raydec.bench.rounds import Measurement, RequestTiming, run_rounds
from raydec.cli.main import app


def test_a_cell_summarises_its_requests():
    timings = [
        RequestTiming(
            sent_at=0, first_token_at=1, last_token_at=3, prompt_tokens=5, output_tokens=21, accepted_tokens=10
        ),
        RequestTiming(
            sent_at=0, first_token_at=2, last_token_at=8, prompt_tokens=5, output_tokens=61, accepted_tokens=30
        ),
    ]
    (cell,) = summarize([Measurement("a", "chat", 2, timings)])
    assert cell.stream_tokens_per_second == 10
    assert cell.total_tokens_per_second == 82 / 8
    assert cell.acceptance_length == 2
    assert cell.first_token_seconds["p50"] == pytest.approx(1.5)
    assert cell.seconds_per_token["p99"] == pytest.approx(0.1)


def test_rounds_alternate_and_give_every_contender_the_same_new_prompts():
    class Echo:
        """A contender that returns its prompts in place of timings."""

        def __init__(self, name):
            self.name = name

        def run(self, chats, streams, max_tokens):
            return chats

    measurements = run_rounds([Echo("a"), Echo("b")], {"chat": [1, 2, 3]}, [2], rounds=2, max_tokens=8)
    order = [(measurement.contender, measurement.timings) for measurement in measurements]
    assert order == [("a", [1, 2]), ("b", [1, 2]), ("b", [3, 1]), ("a", [3, 1])]


def test_forced_acceptance_gives_the_requested_length_and_is_labelled_as_forced(tiny, tmp_path):
    report = tmp_path / "report.json"
    chart = tmp_path / "chart.png"
    flags = "--forced-acceptance 1 --forced-acceptance 3 --workload chat --concurrency 8 --max-tokens 200"
    result = CliRunner().invoke(
        app, ["bench", "--model", tiny(), *flags.split(), f"--json={report}", f"--chart={chart}"]
    )
    written = json.loads(report.read_text())
    assert "FORCED ACCEPTANCE" in result.stdout
    assert "FORCED ACCEPTANCE" in written["method"]
    assert [cell["acceptance_length"] for cell in written["cells"]] == pytest.approx([1, 1, 3], rel=0.1)
    assert len({cell["tokens"] for cell in written["cells"]}) == 1
    assert chart.read_bytes().startswith(b"\x89PNG")
