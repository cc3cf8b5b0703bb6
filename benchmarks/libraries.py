"""Times the training of other people's libraries under `python` and under `rnnl exec`, with no edit.

The programs are in unchanged/, and need `pip install sb3-contrib pytorch-forecasting`. Each runs in two processes that
take turns. Their first gradients must agree, and the report must have every recurrent layer on rnnl.
"""

import argparse
import contextlib
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import torch
from turns import take_turns, verdict

PROGRAMS = {
    "ppo": "recurrent_ppo.py",
    "ppo-loaded": "recurrent_ppo.py --load",
    "deepar-10": "deepar.py --units 10",
    "deepar-30": "deepar.py",
    "deepar-128": "deepar.py --units 128",
    "deepar-30-loader": "deepar.py --loader",
}
LAUNCHERS = {"torch": [], "rnnl": ["-m", "rnnl", "exec", "--report"]}


class Trainer:
    """A program that has trained once, and does so again when it is called."""

    def __init__(self, process: subprocess.Popen[str], log: Path, gradients: Path) -> None:
        self.process, self.log = process, log
        self._wait()
        self.gradients = torch.load(gradients)

    def __call__(self) -> None:
        print(file=self.process.stdin, flush=True)
        self._wait()

    def _wait(self) -> None:
        if "trained\n" not in (self.process.stdout or ()):
            sys.exit(self.log.read_text())


@contextlib.contextmanager
def started(launcher: list[str], program: str, stem: Path) -> Iterator[Trainer]:
    script, *options = program.split()
    log, gradients = stem.with_suffix(".log"), stem.with_suffix(".pt")
    command = [sys.executable, *launcher, str(Path(__file__).parent / "unchanged" / script), str(gradients), *options]
    with (
        log.open("w") as errors,
        subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=errors, text=True) as process,
    ):
        yield Trainer(process, log, gradients)


def race(program: str, rounds: int, folder: Path) -> dict[str, float]:
    with contextlib.ExitStack() as stack:
        runs = {who: stack.enter_context(started(how, program, folder / who)) for who, how in LAUNCHERS.items()}
        for want, got in zip(runs["torch"].gradients, runs["rnnl"].gradients, strict=True):
            if not (got - want).norm() <= 1e-3 * want.norm() + 1e-8:
                sys.exit(f"a gradient differs by {(got - want).norm() / want.norm():.2g}")
        times = take_turns(runs, rounds) if rounds else {}
    rows = [line for line in runs["rnnl"].log.read_text().splitlines() if line.startswith("torch  ")]
    if not rows or not all(row.endswith("yes") for row in rows):
        sys.exit("\n".join(["not all layers ran on rnnl", *rows]))
    return times


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="*", help=", ".join(PROGRAMS))
    parser.add_argument("--rounds", type=int, default=3, help="with 0, it only checks")
    parser.add_argument("--floor", type=float, default=0, help="fail if any one speed-up is below this")
    args, ratios = parser.parse_args(), {}
    for name in args.only or PROGRAMS:
        with tempfile.TemporaryDirectory() as folder:
            times = race(PROGRAMS[name], args.rounds, Path(folder))
        if not times:
            print(f"{name:22}on rnnl, with the stock gradients", flush=True)
            continue
        ratios[name] = times["torch"] / times["rnnl"]
        row = "".join(f"{who:>8}{seconds * 1e3:9.0f} ms" for who, seconds in times.items())
        print(f"{name:22}{row}{ratios[name]:7.2f}x", flush=True)
    sys.exit(bool(ratios) and not verdict("libraries", ratios, 0, args.floor))


if __name__ == "__main__":
    main()
