"""The benchmarks run, and find that both libraries agree."""

import re
import runpy
import sys

import pytest
import torch
from helpers.paths import ROOT

FOLDER = ROOT / "benchmarks"


@pytest.mark.parametrize(
    ("command", "verdicts"),
    [("torch_modules.py vad-step", 4), ("programs.py episodes-in-one-call --units 8", 1), ("loops.py classifier", 1)],
)
def test_one_case(command, verdicts, monkeypatch, capsys):
    script, *arguments = command.split()
    monkeypatch.syspath_prepend(FOLDER)
    monkeypatch.setattr(sys, "argv", [script, *arguments, "--rounds", "1"])
    with torch.enable_grad(), pytest.raises(SystemExit) as stop:  # which puts the mode back afterwards
        runpy.run_path(str(FOLDER / script), run_name="__main__")
    assert not stop.value.code
    assert len(re.findall(r"mean [\d.]+x of 1;", capsys.readouterr().out)) == verdicts
