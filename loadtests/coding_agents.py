"""Runs Codex and opencode, unmodified and with the settings in docs/clients.md, against a raydec server.

Install them first: `npm install --prefix FOLDER @openai/codex opencode-ai`. Everything runs in a network namespace
of its own, which has only loopback.
"""

import itertools
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import typer

from loadtests import scripted_agent
from loadtests.models import GRANITE
from loadtests.report import LoadTestReport
from loadtests.server import Server
from loadtests.variants import launcher
from raydec.models.weights.source import locate_model

_DOCS = Path(__file__).parents[1] / "docs" / "clients.md"
_DOCUMENTED_URL = "http://127.0.0.1:8000"
_CONTEXT_TOKENS = 32768  # as in the docs
_NOTE_LINES = 250  # about 4,000 tokens, so that the notes overfill the context
_TASK = f"Read the notes, and then fix the spelling in {scripted_agent.EDITED_FILE}."
_QUESTION = "Use no tool. In one sentence, what is the capital of France?"
_TIMEOUT_SECONDS = 900
_IN_NAMESPACE = "RAYDEC_LOADTEST_IN_NAMESPACE"


def _documented_settings(heading: str, server: Server, context: int) -> str:
    found = re.search(rf"## {heading}\n.*?```\w+\n(.*?)```", _DOCS.read_text("utf-8"), re.DOTALL)
    assert found, f"{_DOCS} has no settings for {heading}"
    return found[1].replace(_DOCUMENTED_URL, server.url).replace("MODEL", server.model).replace("32768", str(context))


def _run(agent: str, bin_folder: Path, server: Server, folder: Path, message: str, context: int) -> str:
    """Returns what the agent printed on standard output, which is its last answer."""
    may_edit = message == _TASK
    home = folder / "home"
    (home / ".codex").mkdir(parents=True)
    environment = {"PATH": os.environ["PATH"], "HOME": str(home), "RAYDEC_API_KEY": server.api_key or ""}
    if agent == "Codex":
        telemetry_off = "\n[analytics]\nenabled = false\n[feedback]\nenabled = false\n"
        (home / ".codex" / "config.toml").write_text(_documented_settings(agent, server, context) + telemetry_off)
        command = [
            "codex",
            "exec",
            "--skip-git-repo-check",
            "--sandbox",
            "workspace-write" if may_edit else "read-only",
        ]
    else:
        settings = json.loads(_documented_settings(agent, server, context)) | {"autoupdate": False, "share": "disabled"}
        settings |= {} if may_edit else {"permission": {"*": "ask"}}
        environment |= {"OPENCODE_CONFIG_CONTENT": json.dumps(settings), "OPENCODE_DISABLE_MODELS_FETCH": "1"}
        command = ["opencode", "run", "--pure", "--title", "A task"]
    result = subprocess.run(
        [str(bin_folder / command[0]), *command[1:], message],
        cwd=folder / "project",
        env=environment,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=_TIMEOUT_SECONDS,
    )
    if result.returncode:
        print(result.stderr[-2000:], file=sys.stderr)
    return result.stdout.strip()


def _requests_since(server: Server, num_characters: int) -> list[dict[str, Any]]:
    lines = server.log()[num_characters:].splitlines()
    return [json.loads(line) for line in lines if re.search(r'"event": "request(_refused)?"', line)]


def _do_task(report: LoadTestReport, agent: str, bin_folder: Path, server: Server, folder: Path, context: int) -> None:
    """`context` is the length that the agent is told."""
    for number in range(1, scripted_agent.NUM_NOTES + 1):
        (folder / "project" / f"notes{number}.txt").write_text(scripted_agent.note_text(number, _NOTE_LINES))
    edited = folder / "project" / scripted_agent.EDITED_FILE
    edited.write_text("Helo\n")
    log_size = len(server.log())
    answer = _run(agent, bin_folder, server, folder, _TASK, context)
    agent += f", told of a context of {context},"
    time.sleep(1)  # Ray forwards log lines in batches
    sizes = [each.get("prompt_tokens", each.get("error")) for each in _requests_since(server, log_size)]
    served = [size for size in sizes if isinstance(size, int)]
    has_shrunk = any(later < earlier - _CONTEXT_TOKENS // 8 for earlier, later in itertools.pairwise(served))
    report.check(f"{agent} edits the file", edited.read_text(), edited.read_text() == "Hello\n")
    report.check(f"{agent} ends with the model's answer", answer[-80:], answer.endswith(scripted_agent.LAST_ANSWER))
    report.check(f"{agent} compacts: each prompt's tokens, or its error", sizes, has_shrunk)


def _ask(report: LoadTestReport, agent: str, bin_folder: Path, server: Server, folder: Path, context: int) -> None:
    log_size = len(server.log())
    answer = _run(agent, bin_folder, server, folder, _QUESTION, context)
    time.sleep(1)
    requests = _requests_since(server, log_size)
    fields = ("prompt_tokens", "output_tokens", "first_token_seconds", "error")
    report.note(f"{agent} on granite: requests", [{key: each.get(key) for key in fields} for each in requests])
    report.check(
        f"{agent} on granite: answer", answer[:200], bool(answer) and all("error" not in it for it in requests)
    )


def main(bin_folder: Path, scripted: bool = True, real: bool = True) -> None:
    """BIN_FOLDER is npm's node_modules/.bin. --no-real leaves out the turn on granite, which takes minutes."""
    if _IN_NAMESPACE not in os.environ:
        locate_model(GRANITE).weight_files()
        isolated = ["unshare", "--map-root-user", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
        command = [*isolated, sys.executable, "-m", "loadtests.coding_agents", *sys.argv[1:]]
        os.execvpe(command[0], command, os.environ | {_IN_NAMESPACE: "1", "HF_HUB_OFFLINE": "1"})
    report = LoadTestReport("coding-agents", "run with a scripted model behind the real server, and on granite")
    options: dict[str, Any] = {"environment": {"RAYDEC_API_KEY": "a-key"}, "max_model_len": _CONTEXT_TOKENS}
    scripted_server = Server(GRANITE, launcher=launcher("agent"), drafter="none", no_prefix_cache=True, **options)
    parts = [(scripted_server, _do_task)] * scripted + [(Server(GRANITE, **options), _ask)] * real
    for server, check in parts:
        with server:
            runs = [("Codex", _CONTEXT_TOKENS), ("opencode", _CONTEXT_TOKENS)]
            if check is _do_task:  # told too much, opencode learns of a full context only from the server's error
                runs.append(("opencode", 4 * _CONTEXT_TOKENS))
            for agent, context in runs:
                with tempfile.TemporaryDirectory() as folder:
                    Path(folder, "project").mkdir()
                    check(report, agent, bin_folder.absolute(), server, Path(folder), context)
    report.finish()


if __name__ == "__main__":
    typer.run(main)
