"""Times the drop-in modules beside torch.nn's on the race's shapes, wrappers included, and checks that they agree.

Three races (see race.py): inference, inference after freeze(), and a training step. torch.nn has no GRU that resets
before the product, so those shapes run with its own. Other arguments, such as case names or --rounds, go to race.py.
"""

from __future__ import annotations

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

import contenders
from contenders import Case, Prepared

RACES = {"inference": ("f32", "live"), "frozen": ("f32", "frozen"), "train": ("train", "live")}


def live(case: Case, mode: str, threads: int) -> Prepared:
    from rnnl.frontends.torch import convert

    return contenders.torch(case, mode, threads, convert)


def frozen(case: Case, mode: str, threads: int) -> Prepared:
    from rnnl.frontends.torch import convert

    return contenders.torch(case, mode, threads, lambda module: convert(module).freeze())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--race", choices=RACES, action="append", help="all three by default")
    options, rest = parser.parse_known_args()
    here, failed = Path(__file__), False
    with tempfile.TemporaryDirectory() as folder:
        shapes = Path(folder, "shapes.csv")
        shapes.write_text(here.with_name("shapes.csv").read_text().replace(",gru,", ",lbr_gru,"))
        for name in options.race or RACES:
            print(f"== {name}", flush=True)
            mode, subject = RACES[name]
            race = ["--shapes", str(shapes), "--mode", mode, "--peers", "torch", "--subject", f"{here.stem}:{subject}"]
            failed |= subprocess.run([sys.executable, here.with_name("race.py"), *race, *rest]).returncode != 0
    sys.exit(failed)


if __name__ == "__main__":
    main()
