"""The Keras forecaster and the manual's page, as a user runs them."""

import os
import re
import subprocess
import sys

import pytest
from helpers.paths import ROOT
from keras_runs import environment


def python(*args, folder):
    variables = os.environ | environment("jax", folder)
    done = subprocess.run(
        [sys.executable, *args], cwd=folder, env=variables, capture_output=True, text=True, timeout=180
    )
    assert done.returncode == 0, done.stderr
    return done


def test_the_forecaster_learns_the_same_under_rnnl_exec(tmp_path):
    program = ROOT / "examples/keras_forecaster.py", "--epochs", "3"
    stock = python(*program, folder=tmp_path)
    ours = python("-m", "rnnl", "exec", "--report", *program, folder=tmp_path)
    (error, naive), (our_error, _) = (map(float, re.findall(r"error .*: (.*)", run.stdout)) for run in (stock, ours))
    assert error < naive
    assert our_error == pytest.approx(error, abs=2e-3)
    assert re.search(r"^keras +LSTM 1 -> 64 +\d+ +yes$", ours.stderr, re.MULTILINE)
    assert " no: " not in ours.stderr


def test_the_manual_shows_what_its_first_example_prints(tmp_path):
    page = (ROOT / "docs/keras.md").read_text("utf-8")
    code, printed = (re.search(rf"```{kind}\n(.*?)```", page, re.DOTALL)[1] for kind in ("python", "text"))
    assert python("-c", code, folder=tmp_path).stdout == printed
