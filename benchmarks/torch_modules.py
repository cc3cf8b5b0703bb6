"""Times the drop-in modules, frozen and not, beside torch.nn's on the race's shapes, and checks that they agree.

All take turns in one process with PyTorch's default threads, as in a user's program. torch.nn has no GRU that resets
before the product, so those shapes run with its own.

With --forecaster it times whole training steps of a many-to-one model instead: one LSTM layer and a linear head, whose
input needs no gradient. To time another release, put that on PYTHONPATH.
"""

from __future__ import annotations

import argparse
import copy
import dataclasses
import functools
import itertools
import sys
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from race import TOLERANCE, read_cases
from racing import contenders
from racing.contenders import Case
from torch import Tensor, nn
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


class Forecaster(nn.Module):
    """Predicts one number from a window. It reads the last h either from the output or from the final state."""

    def __init__(self, inputs: int, units: int, reads: str) -> None:
        super().__init__()
        self.lstm = nn.LSTM(inputs, units, batch_first=True)
        self.head = nn.Linear(units, 1)
        self.reads = reads

    def forward(self, x: Tensor) -> Tensor:
        out, (h_n, _) = self.lstm(x)
        prediction: Tensor = self.head(out[:, -1] if self.reads == "out" else h_n[-1])
        return prediction


def trainer(model: Forecaster, x: Tensor) -> Callable[[], Tensor]:
    """A step of Adam, which returns the loss."""
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-4)
    target = x[:, -3:].mean((1, 2))[:, None]

    def step() -> Tensor:
        optimizer.zero_grad()
        loss = nn.functional.mse_loss(model(x), target)
        torch.autograd.backward(loss)
        optimizer.step()
        return loss.detach()

    return step


def race_forecasters(rounds: int) -> dict[str, float]:
    """Prints a row for each forecaster, and gives the speed-ups."""
    print(f"{'forecaster, microseconds':<24}{'torch.nn':>11}{'live':>12}")
    ratios = {}
    for units, is_wide, reads in itertools.product((64, 128, 256), (False, True), ("out", "h_n")):
        torch.manual_seed(0)
        inputs = units if is_wide else 8
        name = f"{inputs} -> {units}, {reads}"
        model, x = Forecaster(inputs, units, reads), torch.randn(32, 96, inputs)
        steps = {"live": trainer(convert(copy.deepcopy(model)), x), "torch": trainer(model, x)}
        for _ in range(2):  # the second loss depends on the first gradients
            if not torch.isclose(steps["live"](), steps["torch"](), rtol=TOLERANCE["train"]):
                sys.exit(f"{name}: the loss is not torch.nn's")
        times = take_turns(steps, rounds)
        ratios[name] = times["torch"] / times["live"]
        print(f"{name:<24}{times['torch'] * 1e6:>11.1f}{times['live'] * 1e6:>12.1f}{ratios[name]:>7.2f}x", flush=True)
    return ratios


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="*", help="case names or groups; all by default")
    parser.add_argument("--race", choices=MODES, action="append", help="both by default")
    parser.add_argument("--forecaster", action="store_true", help="train many-to-one models, in place of the cases")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--mean", type=float, default=0, help="fail below this geometric mean of the speed-ups")
    parser.add_argument("--floor", type=float, default=0, help="fail if any one speed-up is below this")
    options, verdicts = parser.parse_args(), []
    if options.forecaster:
        sys.exit(not verdict("forecaster", race_forecasters(options.rounds), options.mean, options.floor))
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
