import json

import pytest
from typer.testing import CliRunner

from raydec.bench.report import summarize
from raydec.bench.rounds import Sample, Turn, run_rounds
from raydec.cli.main import app


def test_figures():
    (cell,) = summarize([Turn("a", "chat", 2, [Sample(0, 1, 3, 5, 21, 10), Sample(0, 2, 8, 5, 61, 30)])])
    assert (cell.stream_tokens_per_second, cell.total_tokens_per_second, cell.acceptance_length) == (10, 82 / 8, 2)
    assert (cell.first_token_seconds["p50"], cell.seconds_per_token["p99"]) == pytest.approx((1.5, 0.1))


def test_rounds_alternate_and_give_everyone_the_same_new_prompts():
    class Echo:
        def __init__(self, name):
            self.name = name

        def run(self, chats, streams, max_tokens):
            return chats

    turns = run_rounds([Echo("a"), Echo("b")], {"chat": [1, 2, 3]}, [2], 2, 8)
    assert [(t.contender, t.samples) for t in turns] == [("a", [1, 2]), ("b", [1, 2]), ("b", [3, 1]), ("a", [3, 1])]


def test_forced_acceptance_gives_the_length_asked_for_and_says_that_it_is_forced(tiny, tmp_path):
    report, chart = tmp_path / "report.json", tmp_path / "chart.png"
    flags = "--forced-acceptance 1 --forced-acceptance 3 --workload chat --concurrency 8 --max-tokens 200"
    done = CliRunner().invoke(app, ["bench", "--model", tiny(), *flags.split(), f"--json={report}", f"--chart={chart}"])
    written = json.loads(report.read_text())
    assert "FORCED ACCEPTANCE" in done.stdout
    assert "FORCED ACCEPTANCE" in written["method"]
    assert [cell["acceptance_length"] for cell in written["cells"]] == pytest.approx([1, 1, 3], rel=0.1)
    assert len({cell["tokens"] for cell in written["cells"]}) == 1
    assert chart.read_bytes().startswith(b"\x89PNG")
