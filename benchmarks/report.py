"""Turns the runs that ``race.py --record`` kept into a Markdown table and a chart. Each figure is their median."""

from __future__ import annotations

import argparse
import json
from collections import defaultdict
from pathlib import Path
from statistics import geometric_mean, median
from typing import NamedTuple


class Result(NamedTuple):
    group: str
    seconds: float
    speedup: float
    of_limit: float
    peers: frozenset[str]


def read(path: Path, only: str | None) -> dict[str, dict[str, Result]]:
    """By mode and case, against all peers or `only` those."""
    runs: dict[tuple[str, str, str], list[tuple[float, float, float]]] = defaultdict(list)
    peers: dict[str, set[str]] = defaultdict(set)
    for row in map(json.loads, path.read_text().splitlines()):
        ours = row["times"].pop("rnnl")
        theirs = {peer: time for peer, time in row["times"].items() if not only or peer in only.split(",")}
        peers[row["mode"]].update(theirs)
        if theirs:
            figures = (ours, min(theirs.values()) / ours, row["limit"] / ours)
            runs[row["mode"], row["case"], row["group"]].append(figures)
    results: dict[str, dict[str, Result]] = defaultdict(dict)
    for (mode, case, group), rows in runs.items():
        results[mode][case] = Result(group, *map(median, zip(*rows)), frozenset(peers[mode]))
    return results


def print_table(results: dict[str, dict[str, Result]]) -> None:
    def line(*cells: str) -> None:
        print("|", " | ".join(cells), "|")

    line("case", *results)
    line("---", *["---:"] * len(results))
    for case in dict.fromkeys(case for cases in results.values() for case in cases):
        found = (cases.get(case) for cases in results.values())
        line(
            f"`{case}`",
            *(f"{r.speedup:.2f}x, {r.seconds * 1e6:,.0f} µs, {r.of_limit:.0%}" if r else "-" for r in found),
        )
    for title, group in (("all", None), ("batch", "batch")):
        chosen = [[r.speedup for r in cases.values() if group in (None, r.group)] for cases in results.values()]
        if all(chosen):
            line(f"**geometric mean, {title}**", *(f"**{geometric_mean(speedups):.2f}x**" for speedups in chosen))
    line("**lowest**", *(f"**{min(r.speedup for r in cases.values()):.2f}x**" for cases in results.values()))


def draw(results: dict[str, dict[str, Result]], path: Path) -> None:
    from matplotlib.figure import Figure

    names = list(dict.fromkeys(case for cases in results.values() for case in cases))
    figure = Figure(figsize=(2.2 + 2 * len(results), 0.24 * len(names) + 1.1), layout="constrained")
    for axes, (mode, cases) in zip(figure.subplots(1, len(results), sharey=True, squeeze=False)[0], results.items()):
        speedups = [result.speedup for result in cases.values()]
        bars = axes.barh([names.index(case) for case in cases], speedups, color="#3572a5")
        axes.bar_label(bars, fmt="%.2f", fontsize=7, padding=2)
        axes.axvline(1, color="#c44", linewidth=1)
        axes.set(title=f"{mode}: {geometric_mean(speedups):.2f}x", xlim=(0, 1.2 * max(speedups)), ylim=(len(names), -1))
        axes.set_yticks(range(len(names)), names, fontsize=8)
        axes.set_xlabel(", ".join(sorted(next(iter(cases.values())).peers)), fontsize=7)
        axes.spines[["top", "right"]].set_visible(False)
    figure.supxlabel("speed-up over the fastest of the peers named", fontsize=9)
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("record", type=Path)
    parser.add_argument("--chart", type=Path, help="draw it into this image; needs matplotlib")
    parser.add_argument("--peers", help="compare with these alone; with all that were recorded by default")
    options = parser.parse_args()
    results = read(options.record, options.peers)
    print_table(results)
    if options.chart:
        draw(results, options.chart)


if __name__ == "__main__":
    main()
