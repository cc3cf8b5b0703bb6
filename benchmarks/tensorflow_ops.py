"""Times the TensorFlow front end beside a bare primitive on plain weights, and checks that the two agree.

The bare primitive is bound once, to buffers that exist, with ldigo weights and all the layers in one call. The front
end checks its arguments and allocates its results on every call. The two take turns, and a time is the lowest of the
rounds' medians. cuDNN has no plain GRU, so both sides of that row run the linear-before-reset one.
"""

from __future__ import annotations

import argparse
import csv
import sys
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from race import median_call
from racing.contenders import Case

import rnnl
from rnnl.frontends import tf

Run = Callable[[], list[Any]]  # gives the output, then in training the input's gradient
CUDNN_MODES = {"vanilla_rnn": "rnn_tanh", "lstm": "lstm", "lbr_gru": "gru"}


def bare(case: Case, training: bool) -> Run:
    arrays, engine = case.tensors(), rnnl.Engine("cpu")
    arrays |= {name.replace("src", "dst"): np.zeros_like(a) for name, a in arrays.items() if "src_iter" in name}
    arrays["dst_layer"] = np.zeros(case.output_shape(), np.float32)
    gradients = {f"diff_{name}": np.ones_like(array) for name, array in arrays.items()}
    options = {"direction": case.direction} | ({"activation": "tanh"} if case.cell == "vanilla_rnn" else {})

    def memories(named: dict[str, Any]) -> dict[str, rnnl.Memory]:
        tags = {3: "tnc", 4: "ldnc", 5: "ldigo"}
        descs = {name: rnnl.MemoryDesc(array.shape, "f32", tags[array.ndim]) for name, array in named.items()}
        return {name: rnnl.reorder(named[name], rnnl.Memory(desc, engine)) for name, desc in descs.items()}

    def described(side: str, prop: str, **flags: str) -> rnnl.RnnDesc:
        descs = {name: memory.desc for name, memory in args.items() if name != "workspace"}
        return getattr(rnnl, f"{case.cell}_{side}_desc")(prop, **options, **descs, **flags)

    args, stream = memories(arrays), rnnl.Stream(engine)
    pd = rnnl.PrimitiveDesc(described("forward", "forward_training" if training else "forward_inference"), engine)
    args |= {"workspace": rnnl.Memory(pd.arg_desc("workspace"), engine)} if training else {}
    passes = [rnnl.Primitive(pd).bind(stream, args)]
    if training:
        args |= memories(gradients)
        back = rnnl.PrimitiveDesc(described("backward", "backward", flags="diff_weights_overwrite"), engine, hint=pd)
        passes.append(rnnl.Primitive(back).bind(stream, args))
    results = [args[name].numpy() for name in ("dst_layer", "diff_src_layer") if name in args]

    def run() -> list[Any]:
        for bound in passes:
            bound()
        return results

    return run


def cudnn(case: Case, training: bool) -> Run:
    t, weights, biases = case.tensors(), [], []
    order = [1, 0, 2] if case.cell == "lbr_gru" else range(t["bias"].shape[2])
    for index in np.ndindex(case.layers, case.directions):
        weights += [t[name][index][:, gate].T for name in ("weights_layer", "weights_iter") for gate in order]
        recurrent = np.zeros((len(order), case.hidden), np.float32)
        recurrent[2:] = t["bias"][index][3] if case.cell == "lbr_gru" else 0
        biases += [*t["bias"][index][order], *recurrent]
    modes = {"rnn_mode": CUDNN_MODES[case.cell], "direction": ("uni", "bi")[case.directions - 1] + "directional"}
    params = tf.cudnn_rnn_canonical_to_params(case.layers, case.hidden, case.input, weights, biases, **modes)
    h, c = (t.get(name, t["src_iter"]).reshape(-1, case.batch, case.hidden) for name in ("src_iter", "src_iter_c"))
    inputs = t["src_layer"], h, c, params, case.lengths()
    seeds = np.ones(case.output_shape(), np.float32), np.ones_like(h), np.ones_like(c)

    def run() -> list[Any]:
        out = tf.cudnn_rnn_v3(*inputs, is_training=training, **modes)
        return (
            [out[0], tf.cudnn_rnn_backprop_v3(*inputs, *out[:3], *seeds, *out[3:], **modes)[0]]
            if training
            else [out[0]]
        )

    return run


def dynamic(case: Case, training: bool) -> Run:
    t = case.tensors()

    def cell_and_state(index: tuple[int, int]) -> tuple[Any, Any]:
        parts = {
            "kernel": np.concatenate([t["weights_layer"][index], t["weights_iter"][index]]),
            "bias": t["bias"][index],
        }

        def variables(prefix: str, *gates: int) -> dict[str, Any]:
            return {prefix + name: np.hstack([part[..., gate, :] for gate in gates]) for name, part in parts.items()}

        h = t["src_iter"][index]
        if case.cell == "lstm":
            cell = tf.BasicLSTMCell(case.hidden, 0.0, weights=variables("", 0, 2, 1, 3))
            return cell, tf.LSTMStateTuple(t["src_iter_c"][index], h)
        if case.cell == "gru":
            return tf.GRUCell(case.hidden, weights=variables("gates/", 1, 0) | variables("candidate/", 2)), h
        return tf.BasicRNNCell(case.hidden, weights=variables("", 0)), h

    def side(d: int) -> tuple[Any, Any]:
        cells, states = zip(*(cell_and_state((layer, d)) for layer in range(case.layers)))
        return (tf.MultiRNNCell(cells), states) if case.layers > 1 else (cells[0], states[0])

    def ones(value: Any) -> Any:
        return tuple(map(ones, value)) if isinstance(value, tuple) else np.ones(value.shape, value.dtype)

    cells, states = zip(*map(side, range(case.directions)))
    loop = tf.dynamic_rnn if case.directions == 1 else tf.bidirectional_dynamic_rnn
    arguments = *cells, t["src_layer"], case.lengths(), *states
    seeds = ones(loop(*arguments, time_major=True))

    def run() -> list[Any]:
        if not training:
            return [loop(*arguments, time_major=True)[0]]
        result, pullback = tf.vjp(loop, *arguments, time_major=True)
        return [result[0], pullback(seeds)["inputs"]]

    return run


def compare(face: Callable[[Case, bool], Run], case: Case, training: bool, rounds: int) -> tuple[float, float]:
    """The seconds of the bare primitive and of the front end."""
    runs = bare(case, training), face(case, training)
    for want, got in zip(*(run() for run in runs), strict=True):
        got = np.concatenate(got, axis=2) if isinstance(got, tuple) else got
        if not np.linalg.norm(got - want) <= 1e-4 * np.linalg.norm(want):
            sys.exit(f"{case.name}: {face.__name__} disagrees with the primitive")
    base, ours = np.min([[median_call(run) for run in runs] for _ in range(rounds)], axis=0)
    return base, ours


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help="names from the group 'batch' of shapes.csv; all of them by default")
    parser.add_argument("--mode", choices=["f32", "train", "both"], default="both")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--bound", type=float, default=np.inf, help="fail if any ratio is above this")
    options = parser.parse_args()
    with Path(__file__).with_name("shapes.csv").open() as file:
        rows = [row for row in csv.reader(file) if row[1] == "batch"]
    cases = {row[0]: Case(*row[:4], *map(int, row[4:])) for row in rows}
    if unknown := set(options.cases) - cases.keys():
        parser.error(f"no case {', '.join(unknown)}; choose from {', '.join(cases)}")

    print(f"{'case':<20} {'operation':<9} {'mode':<5} {'bare, ms':>9} {'ours, ms':>9} {'ratio':>6}")
    worst = 0.0
    for case in map(cases.get, options.cases or cases):
        for face, problem in ((cudnn, replace(case, cell="lbr_gru") if case.cell == "gru" else case), (dynamic, case)):
            for mode in ("f32", "train") if options.mode == "both" else [options.mode]:
                base, ours = compare(face, problem, mode == "train", max(options.rounds, 1))
                worst = max(worst, ours / base)
                times = f"{base * 1e3:9.2f} {ours * 1e3:9.2f} {ours / base:6.2f}"
                print(f"{case.name:<20} {face.__name__:<9} {mode:<5} {times}", flush=True)
    print(f"worst ratio: {worst:.2f}")
    if worst > options.bound:
        sys.exit(f"that is above the bound of {options.bound}")


if __name__ == "__main__":
    main()
