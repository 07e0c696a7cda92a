"""Checks the Dockerfile without Docker: lints it, compares it with the chart, and runs its install steps."""

import os
import re
import shutil
import sys
from importlib.metadata import version

import pytest
import yaml

from tests.deploy.chart import CHART, KIMI, render
from tests.deploy.tools import ROOT, run, tool

DOCKERFILE = ROOT / "deploy" / "Dockerfile"

pytestmark = pytest.mark.slow


def instructions(target):
    """Yields each instruction of the base stage and of the `target` stage, with its arguments."""
    stage = None
    for line in DOCKERFILE.read_text().replace("\\\n", "").splitlines():
        instruction, *words = line.split() or ["#"]
        stage = words[-1] if instruction == "FROM" else stage
        if instruction != "#" and stage in ("base", target):
            yield instruction, words


def test_the_dockerfile_passes_hadolint():
    run(tool("hadolint"), DOCKERFILE)


@pytest.mark.parametrize(("target", "profile"), [("cpu", "cpu-small"), ("cuda", KIMI)])
def test_the_image_has_the_tag_user_and_versions_that_the_chart_expects(target, profile):
    release = render(profile)
    last = dict(instructions(target))  # the last instruction of each kind
    assert release.container("worker")["image"] == f"raydec:{version('raydec')}-{target}"
    assert last["RUN"] == ["/opt/raydec/deploy/install.sh", target]
    assert last["USER"] == [str(release.pods["worker"]["spec"]["securityContext"]["runAsUser"])]
    pins = dict(re.findall(r"^(\w+)==(\S+)", (ROOT / "deploy" / "constraints.txt").read_text(), re.MULTILINE))
    assert pins == {"ray": release.cluster["rayVersion"], "torch": version("torch").partition("+")[0]}
    assert yaml.safe_load((CHART / "Chart.yaml").read_text())["version"] == version("raydec")


def _files(folder):
    return {path.relative_to(folder) for path in folder.rglob("*") if path.is_file() and path.suffix != ".pyc"}


def _copy(words, image_root):
    *names, image_path = words
    destination = image_root / image_path.lstrip("/")
    destination.mkdir(parents=True, exist_ok=True)
    for name in names:
        assert name in re.findall(r"^!(.*)", (ROOT / ".dockerignore").read_text(), re.MULTILINE)
        if (ROOT / name).is_dir():
            shutil.copytree(ROOT / name, destination, dirs_exist_ok=True, ignore=shutil.ignore_patterns("__pycache__"))
        else:
            shutil.copy(ROOT / name, destination)


def test_the_install_steps_give_a_complete_working_raydec_and_the_source_comes_last(tiny, tmp_path):
    prefix = tmp_path / "python"
    run(sys.executable, "-m", "venv", prefix)
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("PYTHON", "TRITON"))}
    # pip's variable is inverted: 0 skips compiling bytecode, which would take most of the time.
    environment |= {"PATH": f"{prefix}/bin:{os.defpath}", "PIP_NO_COMPILE": "0"}
    try:
        for instruction, words in instructions("cpu"):
            if instruction == "COPY":
                _copy(words, tmp_path)
            elif instruction == "RUN" and words[0].endswith("install.sh"):
                output = run(tmp_path / words[0].lstrip("/"), *words[1:], env=environment)
        assert re.findall("Successfully installed (.*)", output) == [f"raydec-{version('raydec')}"]
        packages = {"raydec": _files(ROOT / "raydec"), "raydec_kernels": _files(ROOT / "kernels" / "raydec_kernels")}
        packages = {
            name: {path for path in paths if "__pycache__" not in path.parts} for name, paths in packages.items()
        }
        (installed,) = prefix.glob("lib/*/site-packages")
        assert {name: _files(installed / name) for name in packages} == packages
        module = render().serve_config["applications"][0]["import_path"].partition(":")[0]
        imports = f"import {module}, ray.autoscaler._private.kuberay.run_autoscaler, ray.dashboard.optional_deps"
        command = f"{imports}, raydec.cli.main; raydec.cli.main.main()"
        words = "generate", tiny(), "Hello", "--max-tokens=4", "--temperature=0"
        assert run(prefix / "bin" / "python", "-c", command, *words, env=environment, cwd=tmp_path).strip()
        assert (prefix / "bin" / "raydec").exists()
    finally:
        shutil.rmtree(prefix)  # it is large, and pytest keeps the folders of its last few runs
