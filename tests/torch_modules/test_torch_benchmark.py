"""The benchmark runs, and finds that both libraries agree."""

import re
import subprocess
import sys
from pathlib import Path

SCRIPT = Path(__file__).parents[2] / "benchmarks" / "torch_modules.py"


def test_a_race_on_one_shape():
    command = [sys.executable, SCRIPT, "vad-step", "--race", "frozen", "--rounds", "1"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stderr
    assert re.search(r"mean [\d.]+x of 1 ", result.stdout)
