"""Times rnnl.Model beside ONNX Runtime and PyTorch on the recurrent parts of three pretrained models.

Each library is called as a user would call it, so its wrapper is timed too. The rules are those of race.py: a process
for each library, turns, a peer's better thread count, and results that must agree. The weights are the models' own,
from the packages that scripts/setup installs; the inputs are random.
"""

from __future__ import annotations

import argparse
import os
import statistics
import sys
from collections.abc import Callable
from importlib import metadata
from typing import Any

import numpy as np
from race import Worker, race
from racing.contenders import Case, Prepared, Tensors

CASES = [
    Case("silero-step", "silero-vad", "lstm", "left2right", 1, 1, 1, 128, 128, 0),
    Case("silero-16s", "silero-vad", "lstm", "left2right", 1, 512, 1, 128, 128, 0),
    Case("resemblyzer-b1", "resemblyzer", "lstm", "left2right", 3, 160, 1, 40, 256, 0),
    Case("resemblyzer-b16", "resemblyzer", "lstm", "left2right", 3, 160, 16, 40, 256, 0),
    Case("g2p-encode-b1", "g2p-en", "lbr_gru", "left2right", 1, 9, 1, 256, 256, 0),
    Case("g2p-encode-b64", "g2p-en", "lbr_gru", "left2right", 1, 16, 64, 256, 256, 1),
    Case("g2p-decode-b1", "g2p-en", "lbr_gru", "left2right", 1, 1, 1, 256, 256, 0),
    Case("g2p-decode-b64", "g2p-en", "lbr_gru", "left2right", 1, 1, 64, 256, 256, 0),
]
FILES = {
    "silero-vad": "silero_vad/data/silero_vad_16k.safetensors",
    "resemblyzer": "resemblyzer/pretrained.pt",
    "g2p-en": "g2p_en/checkpoint20.npz",
}
NAMES = ("weight_ih", "weight_hh", "bias_ih", "bias_hh")


def state_dict(case: Case) -> Tensors:
    """The weights as arrays, under the names of torch.nn.LSTM."""
    path = str(metadata.distribution(case.group).locate_file(FILES[case.group]))
    if case.group == "silero-vad":
        from safetensors.numpy import load_file

        return {f"{name}_l0": load_file(path)[f"lstm_cell.{name}"] for name in NAMES}
    if case.group == "g2p-en":
        with np.load(path) as arrays:
            return {f"{name}_l0": arrays[f"{case.name[4:7]}_{name[0]}_{name[-2:]}"] for name in NAMES}
    import torch as lib

    saved = lib.load(path, map_location="cpu", weights_only=True)["model_state"]
    return {name.removeprefix("lstm."): value.numpy() for name, value in saved.items() if name.startswith("lstm.")}


def inputs(case: Case) -> tuple[Any, list[Any]]:
    """x, and h with an LSTM's c."""
    t = case.tensors()
    return t["src_layer"], [t[name][:, 0].copy() for name in ("src_iter", "src_iter_c") if name in t]


def feeder(x: Any) -> Callable[[Any], object]:
    """Makes the input positive, like mel power: on negative values resemblyzer amplifies rounding errors."""
    return lambda new: np.copyto(x, 1 + new)


def rnnl(case: Case, mode: str, threads: int) -> Prepared:
    import rnnl as lib

    model = lib.from_torch(state_dict(case), engine=lib.Engine("cpu", threads=threads))
    (x, states), lengths = inputs(case), case.lengths() if case.ragged else None
    state = tuple(states) if case.cell == "lstm" else states[0]

    def results() -> Tensors:
        y, last = model(x, state, lengths=lengths)
        return {"y": y, "state": np.reshape(last, (len(states), *states[0].shape))}

    return Prepared(lambda: model(x, state, lengths=lengths), feeder(x), results)


def torch(case: Case, mode: str, threads: int) -> Prepared:
    import torch as lib
    from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

    lib.set_num_threads(threads)
    lib.set_grad_enabled(False)
    (x, states), one_step = inputs(case), case.steps == 1  # for which PyTorch's cells are the faster form
    kind = getattr(lib.nn, ("LSTM" if case.cell == "lstm" else "GRU") + "Cell" * one_step)
    module = kind(case.input, case.hidden, *[case.layers] * (not one_step)).eval()
    module.load_state_dict({k.removesuffix("_l0" * one_step): lib.tensor(v) for k, v in state_dict(case).items()})
    source, *start = (lib.from_numpy(array[0] if one_step else array) for array in (x, *states))
    state, lengths = tuple(start) if case.cell == "lstm" else start[0], lib.from_numpy(case.lengths()).long()

    def run() -> Any:
        if not case.ragged:
            return module(source, state)
        y, last = module(pack_padded_sequence(source, lengths, enforce_sorted=False), state)
        return pad_packed_sequence(y)[0], last

    def results() -> Tensors:
        y, last = (None, run()) if one_step else run()
        final = np.reshape([it.numpy() for it in (last if case.cell == "lstm" else [last])], (-1, *states[0].shape))
        return {"y": final[0] if y is None else y.numpy(), "state": final}

    return Prepared(run, feeder(x), results)


def onnxruntime(case: Case, mode: str, threads: int) -> Prepared:
    """The leanest graph: a node for each layer, with states of its own, and a Squeeze between."""
    import onnxruntime as lib
    from onnx import TensorProto, helper, numpy_helper

    weights, (x, states) = state_dict(case), inputs(case)
    op, order, extra = (
        ("LSTM", [0, 3, 1, 2], {}) if case.cell == "lstm" else ("GRU", [1, 0, 2], {"linear_before_reset": 1})
    )
    feeds = {"x0": x} | ({"lengths": case.lengths()} if case.ragged else {})
    constants, nodes, finals = {"axis": np.array([1])}, [], []
    for i in range(case.layers):
        blocks = (np.split(weights[f"{name}_l{i}"], len(order)) for name in NAMES)
        w, r, *biases = (np.concatenate([gates[g] for g in order])[None] for gates in blocks)
        constants |= {f"w{i}": w, f"r{i}": r, f"b{i}": np.hstack(biases)}
        own = {f"{name}{i}": state[i : i + 1] for name, state in zip("hc", states)}
        feeds |= own
        finals += [f"last_{name}" for name in own]
        given = [f"x{i}", f"w{i}", f"r{i}", f"b{i}", "lengths" * case.ragged, *own]
        nodes.append(helper.make_node(op, given, [f"y{i}", *finals[-len(own) :]], hidden_size=case.hidden, **extra))
        nodes += [helper.make_node("Squeeze", [f"y{i}", "axis"], [f"x{i + 1}"])] * (i + 1 < case.layers)
    ins = [
        helper.make_tensor_value_info(n, TensorProto.INT32 if a.ndim == 1 else TensorProto.FLOAT, a.shape)
        for n, a in feeds.items()
    ]
    outs = [helper.make_tensor_value_info(n, TensorProto.FLOAT, None) for n in (f"y{case.layers - 1}", *finals)]
    graph = helper.make_graph(
        nodes, case.name, ins, outs, [numpy_helper.from_array(a, n) for n, a in constants.items()]
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 14)], ir_version=8)
    options = lib.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    session = lib.InferenceSession(model.SerializeToString(), options)

    def results() -> Tensors:
        y, *last = session.run(None, feeds)
        return {"y": y[:, 0], "state": np.reshape(last, (case.layers, len(states), case.batch, -1)).swapaxes(0, 1)}

    return Prepared(lambda: session.run(None, feeds), feeder(x), results)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="*", help="case or model names; all by default")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--mean", type=float, default=0, help="fail below this geometric mean of the speed-ups")
    options = parser.parse_args()
    cases = [case for case in CASES if not options.only or {case.name, case.group} & set(options.only)]
    if not cases:
        parser.error(f"the cases are {', '.join(case.name for case in CASES)}")

    cores, peers = len(os.sched_getaffinity(0)), ["models:onnxruntime", "models:torch"]
    workers = [Worker(peer, threads) for peer in peers for threads in sorted({1, cores})]
    workers.append(Worker("models:rnnl", cores))
    speedups: dict[str, list[float]] = {}
    print(f"{'microseconds':<18}", *(f"{name:>12}" for name in ("onnxruntime", "torch", "rnnl", "speed-up")))
    try:
        for case in cases:
            *theirs, ours = race(workers, case, "f32", options.rounds).values()
            speedups.setdefault(case.group, []).append(min(theirs) / ours)
            cells = (f"{seconds * 1e6:>12.1f}" for seconds in (*theirs, ours))
            print(f"{case.name:<18}", *cells, f"{min(theirs) / ours:>11.2f}x", flush=True)
    finally:
        for worker in workers:
            worker.close()
    means = {group: statistics.geometric_mean(values) for group, values in speedups.items()}
    mean = statistics.geometric_mean(means.values())  # each model counts once
    print(f"mean {mean:.2f}x ({', '.join(f'{group} {value:.2f}' for group, value in means.items())})")
    sys.exit(mean < options.mean)


if __name__ == "__main__":
    main()
