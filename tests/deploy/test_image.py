"""The Dockerfile without Docker: its lint, its versions, and its install steps in an empty environment."""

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


def steps(target):
    """Each instruction of the base stage and of the target, with its words."""
    stage = None
    for line in DOCKERFILE.read_text().replace("\\\n", "").splitlines():
        instruction, *words = line.split() or ["#"]
        stage = words[-1] if instruction == "FROM" else stage
        if instruction != "#" and stage in ("base", target):
            yield instruction, words


def test_it_passes_hadolint():
    run(tool("hadolint"), DOCKERFILE)


@pytest.mark.parametrize(("target", "profile"), [("cpu", "cpu-small"), ("cuda", KIMI)])
def test_it_is_the_image_that_the_chart_expects(target, profile):
    release, last = render(profile), dict(steps(target))
    assert release.container("worker")["image"] == f"raydec:{version('raydec')}-{target}"
    assert last["RUN"] == ["/opt/raydec/deploy/install.sh", target]
    assert last["USER"] == [str(release.pods["worker"]["spec"]["securityContext"]["runAsUser"])]
    pins = dict(re.findall(r"^(\w+)==(\S+)", (ROOT / "deploy" / "constraints.txt").read_text(), re.MULTILINE))
    assert pins == {"ray": release.cluster["rayVersion"], "torch": version("torch").partition("+")[0]}
    assert yaml.safe_load((CHART / "Chart.yaml").read_text())["version"] == version("raydec")


def _files(folder):
    return {path.relative_to(folder) for path in folder.rglob("*") if path.is_file() and path.suffix != ".pyc"}


def test_its_install_steps_give_a_whole_raydec(tiny, tmp_path):
    sent = re.findall(r"^!(.*)", (ROOT / ".dockerignore").read_text(), re.MULTILINE)
    source = tmp_path / "opt" / "raydec"
    for *names, place in (words for instruction, words in steps("cpu") if instruction == "COPY"):
        (place := tmp_path / place.lstrip("/")).mkdir(parents=True, exist_ok=True)
        for name in names:
            assert name in sent
            if (ROOT / name).is_dir():
                shutil.copytree(ROOT / name, place, dirs_exist_ok=True, ignore=shutil.ignore_patterns("__pycache__"))
            else:
                shutil.copy(ROOT / name, place)
    packages = {"raydec": _files(source / "raydec"), "raydec_kernels": _files(source / "kernels" / "raydec_kernels")}

    run(sys.executable, "-m", "venv", prefix := tmp_path / "python")
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("PYTHON", "TRITON"))}
    # pip's variable is inverted: 0 skips compiling bytecode, which would take most of the time.
    environment |= {"PATH": f"{prefix}/bin:{os.defpath}", "PIP_NO_COMPILE": "0"}
    script, device = dict(steps("cpu"))["RUN"]
    try:
        run(tmp_path / script.lstrip("/"), device, env=environment)
        (installed,) = prefix.glob("lib/*/site-packages")
        assert {name: _files(installed / name) for name in packages} == packages
        module = render().serve_config["applications"][0]["import_path"].partition(":")[0]
        imports = f"import {module}, ray.autoscaler._private.kuberay.run_autoscaler, ray.dashboard.optional_deps"
        command = f"{imports}, raydec.cli.main; raydec.cli.main.main()"
        words = "generate", tiny(), "Hello", "--max-tokens=4", "--temperature=0"
        assert run(prefix / "bin" / "python", "-c", command, *words, env=environment, cwd=tmp_path).strip()
        assert (prefix / "bin" / "raydec").exists()
    finally:
        shutil.rmtree(prefix)  # it is large, and pytest keeps its last runs
