"""The documentation's links, commands and metric names are valid, and the generated files are up to date."""

import re
import shlex

import pytest
import typer

from deploy.generate import generated_files
from raydec.cli.main import app
from tests.deploy.tools import ROOT

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]
CODE_BLOCK = re.compile(r"^```.*?^```", re.DOTALL | re.MULTILINE)
for_each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def prose(page):
    return CODE_BLOCK.sub("", page.read_text("utf-8"))


def anchors(page):
    """Returns the anchors that GitHub gives a page's headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def resolves(page, link):
    name, _, anchor = link.partition("#")
    destination = page.parent / name if name else page
    return destination.exists() and (not anchor or anchor in anchors(destination))


def test_the_generated_files_are_up_to_date():
    stale = [path.name for path, text in generated_files().items() if not path.exists() or path.read_text() != text]
    assert not stale, "run ./run python deploy/generate.py"


@for_each_page
def test_every_relative_link_and_anchor_resolves(page):
    links = [link for link in re.findall(r"\]\(([^)\s]+)\)", prose(page)) if "://" not in link]
    assert [link for link in links if not resolves(page, link)] == []


def test_the_link_check_catches_a_missing_file_and_a_missing_heading():
    readme = ROOT / "README.md"
    assert resolves(readme, "docs/gpu.md#raydec-selftest")
    assert not resolves(readme, "docs/no-such-page.md")
    assert not resolves(readme, "docs/gpu.md#no-such-heading")


def test_every_example_command_uses_flags_that_exist():
    commands = typer.main.get_command(app).commands
    text = "\n".join(page.read_text("utf-8") for page in PAGES).replace("\\\n", " ")
    examples = re.findall(r"^(?:\./run |python -m )?raydec (.*)", "\n".join(CODE_BLOCK.findall(text)), re.MULTILINE)
    assert examples
    for example in examples:
        name, *words = shlex.split(example, comments=True)
        command = commands[name].commands[words[0]] if hasattr(commands[name], "commands") else commands[name]
        flags = {flag for parameter in command.params for flag in (*parameter.opts, *parameter.secondary_opts)}
        assert {word for word in words if word.startswith("--")} <= flags, example


def test_the_docs_define_every_metric_and_name_no_others():
    def metric_names(text):
        return {re.sub(r"_(bucket|count|sum)$", "", name) for name in re.findall(r"raydec:[a-z]\w+", text)}

    public_surface = (ROOT / "tests" / "compatibility" / "surface.txt").read_text("utf-8")
    served = metric_names(public_surface)
    assert metric_names((ROOT / "docs" / "telemetry.md").read_text("utf-8")) == served
    assert metric_names("\n".join(page.read_text("utf-8") for page in PAGES)) == served
