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
