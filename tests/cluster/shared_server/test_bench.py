"""`raydec bench` against a real server."""

import json

from typer.testing import CliRunner

from raydec.cli.main import app


def test_bench_compares_depth_caps_on_a_users_prompts(server, tmp_path):
    (tmp_path / "mine.txt").write_text("one\ntwo\nthree\n")
    command = ["bench", "--url", f"ours={server.url}/v1/", "--prompts", str(tmp_path / "mine.txt"), "--max-depth", "0"]
    command += ["--concurrency", "2", "--max-tokens", "21", "--body", '{"ignore_eos": true}']
    assert "answered 401" in str(CliRunner().invoke(app, command).exception)
    done = CliRunner().invoke(app, [*command, "--api-key", server.api_key, "--json", str(tmp_path / "report.json")])
    assert done.exit_code == 0, done.exception
    cells = json.loads((tmp_path / "report.json").read_text())["cells"]
    assert [(cell["contender"], cell["requests"], cell["tokens"], cell["acceptance_length"]) for cell in cells] == [
        ("ours", 4, 84, 5),
        ("ours depth<=0", 4, 84, 1),
    ]


def test_open_loop_arrivals_count_refusals_and_the_requests_within_a_goal(server, tmp_path):
    def bench(*flags):
        command = ["bench", "--url", server.url, "--api-key", server.api_key, "--workload", "maths", "--rounds", "1"]
        command += ["--seconds", "1", "--body", '{"ignore_eos": true}', "--json", str(tmp_path / "report.json")]
        done = CliRunner().invoke(app, [*command, *flags])
        assert done.exit_code == 0, done.exception
        (cell,) = json.loads((tmp_path / "report.json").read_text())["cells"]
        return cell

    calm = bench("--rate", "3", "--max-tokens", "8", "--goal-ttft-ms", "60000")
    assert (calm["rate"], calm["requests"], calm["refused"]) == (3, 3, 0)
    assert 0 < calm["goodput"] == calm["requests_per_second"] <= 3
    flood = bench("--rate", "100", "--max-tokens", "200", "--goal-ttft-ms", "1")
    assert flood["requests"] + flood["refused"] == 100
    assert flood["refused"] > 0
    assert flood["goodput"] == 0
    assert 0 < flood["gap_seconds"]["p50"] <= flood["gap_seconds"]["max"]
