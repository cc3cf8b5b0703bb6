"""The manual's examples run, its links lead somewhere, and the files that it names exist."""

import re
import shlex
import subprocess
import sys

import pytest
from helpers.paths import ROOT
from helpers.processes import REPLACES_NODES

from rnnl.frontends.command.parser import execute

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
ROOMS = "api|base|benchmarks|cells|descriptors|engines|examples|frontends|hosts|primitives|scripts|tests"


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / "docs" / page).read_text("utf-8"), re.DOTALL)


def run(codes):
    names = {"__name__": "manual"}
    for code in codes:
        exec(code, names)
    return names


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:Exporting a model")
@pytest.mark.parametrize("page", ["start.md", "unchanged.md", "pytorch.md", "onnx-runtime.md"])
def test_all_the_examples_of_a_page_run_in_turn(page):
    pytest.importorskip("torch")
    pytest.importorskip("onnxruntime")
    if not REPLACES_NODES and page in ("start.md", "onnx-runtime.md"):
        pytest.skip("the page quantizes a session, which on this system is ONNX Runtime's own")
    assert len(run(blocks(page, "python"))) > 2


@pytest.mark.parametrize("page", ["api", "models", "onednn", "own-cells", "precision", "programming-model", "training"])
def test_the_first_example_of_a_page_runs(page):
    first, *_ = blocks(f"{page}.md", "python")
    if "torch" in first:
        pytest.importorskip("torch")
    assert "rnnl" in run([first])


def test_the_first_example_for_a_gpu_runs(request):
    request.getfixturevalue("gpu_engine")
    assert run(blocks("gpu.md", "python")[:1])["y"].shape == (5, 2, 8)


def test_the_first_commands_run(capsys):
    for line in blocks("command-line.md", "sh")[0].splitlines():
        assert not execute(shlex.split(line, comments=True)[1:], "0")
    assert "time:" in capsys.readouterr().out


def test_the_architecture_shows_what_is_made_of_a_gru():
    printed = subprocess.check_output([sys.executable, ROOT / "scripts/explain-cell"], text=True)
    assert "\n".join(blocks("architecture.md", "text")[-3:]).strip() == printed.strip()


def anchors(page):
    titles = re.findall(r"^#+ (.*)$", re.sub(r"```.*?```", "", page.read_text("utf-8"), flags=re.DOTALL), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-") for title in titles}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_paths_lead_somewhere(page):
    text = page.read_text("utf-8")
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / file if file else page
        assert target.exists() and (not anchor or anchor in anchors(target)), f"{file}#{anchor}"
    paths = re.findall(rf"`((?:{ROOMS})/[\w/.-]*)`", text)
    assert [path for path in paths if not (ROOT / path).exists()] == []
