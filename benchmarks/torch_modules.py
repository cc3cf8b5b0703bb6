"""Times the drop-in modules, frozen and not, beside torch.nn's on the race's shapes, and checks that they agree.

All take turns in one process with PyTorch's default threads, as in a user's program. torch.nn has no GRU that resets
before the product, so those shapes run with its own.
"""

from __future__ import annotations

import argparse
import dataclasses
import functools
import sys
from pathlib import Path

import contenders
import numpy as np
import torch
from contenders import Case
from race import TOLERANCE, read_cases
from turns import take_turns, verdict

from rnnl.frontends.torch import convert

MODES = {"inference": "f32", "train": "train"}
SUBJECTS = {"live": convert, "frozen": functools.partial(convert, freeze=True)}


def race(case: Case, mode: str, rounds: int) -> dict[str, float]:
    case, threads = (
        dataclasses.replace(case, cell="lbr_gru" if case.cell == "gru" else case.cell),
        torch.get_num_threads(),
    )
    prepared = {"torch": contenders.torch(case, mode, threads)}
    prepared |= {name: contenders.torch(case, mode, threads, adapt) for name, adapt in SUBJECTS.items()}
    wanted = prepared["torch"].results()
    for subject in SUBJECTS:
        for name, got in prepared[subject].results().items():
            if not (error := np.linalg.norm(got - wanted[name]) / np.linalg.norm(wanted[name])) < TOLERANCE[mode]:
                sys.exit(f"{case.name} {mode}: {name} of the {subject} module is {error:.2g} away from torch.nn's")
    return take_turns({name: each.run for name, each in prepared.items()}, rounds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="*", help="case names or groups; all by default")
    parser.add_argument("--race", choices=MODES, action="append", help="both by default")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--mean", type=float, default=0, help="fail below this geometric mean of the speed-ups")
    parser.add_argument("--floor", type=float, default=0, help="fail if any one speed-up is below this")
    options, verdicts = parser.parse_args(), []
    if not (cases := read_cases(Path(__file__).with_name("shapes.csv"), options.only)):
        parser.error(f"no case or group is named {' or '.join(options.only)}")
    for title in options.race or MODES:
        print(f"{title + ', microseconds':<24}{'torch.nn':>11}", *(f"{subject:>19}" for subject in SUBJECTS))
        ratios: dict[str, dict[str, float]] = {subject: {} for subject in SUBJECTS}
        for case in cases:
            times = race(case, MODES[title], options.rounds)
            for subject in SUBJECTS:
                ratios[subject][case.name] = times["torch"] / times[subject]
            cells = [f"{times[subject] * 1e6:>11.1f}{ratios[subject][case.name]:>7.2f}x" for subject in SUBJECTS]
            print(f"{case.name:<24}{times['torch'] * 1e6:>11.1f}", *cells, flush=True)
        verdicts += [verdict(f"{title}, {name}", found, options.mean, options.floor) for name, found in ratios.items()]
    sys.exit(not all(verdicts))


if __name__ == "__main__":
    main()
