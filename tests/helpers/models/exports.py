"""Seeded PyTorch models, exported to ONNX in the ways that users export them.

`python tests/helpers/models/exports.py 500 50` checks that many with the older exporter and with the newer, and counts.
"""

import collections
import io
import random
import sys
import warnings
from typing import NamedTuple

import numpy as np
import onnx
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import rnnl
from helpers.models.stacks import assert_close, leaves, module, noise

SPREADS = {
    "expand": lambda h, rows, n: h.expand(rows, n, h.shape[2]).contiguous(),
    "expand -1": lambda h, rows, n: h.expand(rows, n, -1).contiguous(),
    "repeat": lambda h, rows, n: h.repeat(rows // len(h), n, 1),
    "tanh": lambda h, rows, n: h.repeat(rows // len(h), n, 1).tanh(),
    "add": lambda h, rows, n: torch.zeros(rows, n, h.shape[2]) + h,
    "cat": lambda h, rows, n: torch.cat([h.expand(-1, n, -1)] * (rows // len(h))),
}


class Case(NamedTuple):
    seed: int
    dynamo: bool
    kind: str
    layers: int
    bidirectional: bool
    batch_first: bool
    bias: bool
    state: str  # none, zeros, given, "learned once" for all layers, or "learned each"
    spread: str
    packed: str  # no, sorted or unsorted
    front: bool  # a Linear comes first
    axes: str  # those of T and N that are dynamic
    folded: bool
    opset: int | None


def case_of(seed, dynamo):
    pick = random.Random(seed).choice
    flag = (False, True)
    case = Case(
        seed,
        dynamo,
        pick(["LSTM", "GRU", "LSTM", "GRU", "RNN"]),
        pick([1, 2, 2, 3]),
        pick(flag),
        pick(flag),
        pick([True, True, False]),
        pick(["none", "zeros", "given", "learned once", "learned once", "learned each"]),
        pick(list(SPREADS)),
        "no" if dynamo else pick(["no", "no", "sorted", "unsorted"]),  # the newer exporter cannot pack
        pick(flag),
        pick(["", "N", "T", "TN", "TN"]),
        pick([True, True, False]),
        None if dynamo else pick([None, 9, 10, 11, 12, 13, 14, 17]),
    )
    return case._replace(opset=10) if (case.opset, case.packed) == (9, "unsorted") else case  # PyTorch needs it to sort


class Net(nn.Module):
    def __init__(self, case):
        super().__init__()
        options = {name: getattr(case, name) for name in ("bidirectional", "batch_first", "bias")}
        self.case, self.rnn = case, module(case.kind, 4, 6, case.layers, seed=case.seed, **options)
        self.front = nn.Linear(4, 4) if case.front else nn.Identity()
        self.rows, self.parts = case.layers * (1 + case.bidirectional), 1 + (case.kind == "LSTM")
        self.starts = nn.ParameterList(
            torch.randn(1 if case.state == "learned once" else self.rows, 1, 6) for _ in range(self.parts)
        )

    def forward(self, x, *rest):
        case, n = self.case, x.shape[0 if self.case.batch_first else 1]
        state = rest[: self.parts] if case.state == "given" else None
        if case.state == "zeros":
            state = [x.new_zeros(self.rows, n, 6)] * self.parts
        elif case.state.startswith("learned"):
            state = [SPREADS[case.spread](h, self.rows, n) for h in self.starts]
        x = self.front(x)
        if case.packed != "no":
            x = pack_padded_sequence(x, rest[-1], case.batch_first, enforce_sorted=case.packed == "sorted")
        y, last = self.rnn(x, state and (tuple(state) if self.parts == 2 else state[0]))
        return y if case.packed == "no" else pad_packed_sequence(y, case.batch_first)[0], last

    def arguments(self, steps, batch):
        """x, a state and lengths, each perhaps None."""
        case = self.case
        x = noise(*((batch, steps) if case.batch_first else (steps, batch)), 4, seed=case.seed)
        state = [noise(self.rows, batch, 6, seed=part) for part in range(self.parts)]
        lengths = np.arange(steps, steps - batch, -1)
        lengths = {"no": None, "sorted": lengths, "unsorted": np.roll(lengths, 1)}[case.packed]
        return x, state if case.state == "given" else None, lengths


def _tensors(arguments):
    return tuple(map(torch.tensor, leaves([it for it in arguments if it is not None])))


def export(net):
    case, tensors = net.case, _tensors(net.arguments(7, 2))
    x_axes = [axis for axis, name in enumerate("NT" if case.batch_first else "TN") if name in case.axes]
    axes = [x_axes, *([it.dim() // 2] * ("N" in case.axes) for it in tensors[1:])]
    with warnings.catch_warnings(action="ignore"):
        if case.dynamo:
            for operator in (torch.ops.aten.lstm.input, torch.ops.aten.gru.input):
                operator._dispatch_cache.clear()  # or only the first export of a process keeps T dynamic
            first, *rest = (dict.fromkeys(it, torch.export.Dim.AUTO) for it in axes)
            shapes = {"x": first} | ({"rest": tuple(rest)} if rest else {})
            options = {"dynamic_shapes": shapes if case.axes else None, "optimize": case.folded, "verbose": False}
            return torch.onnx.export(net, tensors, dynamo=True, **options).model_proto
        file, names = io.BytesIO(), [f"input{position}" for position in range(len(tensors))]
        options = {"input_names": names, "dynamic_axes": dict(zip(names, axes)), "opset_version": case.opset}
        torch.onnx.export(net, tensors, file, dynamo=False, do_constant_folding=case.folded, **options)
        return onnx.load_from_string(file.getvalue())


def check(case):
    """Asserts that the import is PyTorch's model, also at other sizes than the export's. Returns a refusal, if any."""
    net = Net(case).eval()
    source = export(net)
    try:
        model = rnnl.from_onnx(source)
    except rnnl.Error as error:
        return str(error)
    assert model.required == (("batch_first",) if case.batch_first else ())
    for sizes in ((7, 2), (6, 5)):
        x, state, lengths = arguments = net.arguments(*sizes)
        with torch.no_grad():
            want, x = net(*_tensors(arguments)), net.front(torch.tensor(x)).numpy()
        state = state and (state if net.parts == 2 else state[0])
        assert_close(model(x, state, lengths=lengths, batch_first=case.batch_first), want)
    return None


if __name__ == "__main__":
    torch.set_num_threads(1)
    for dynamo, count in enumerate(map(int, sys.argv[1:])):
        counts = collections.Counter()
        for case in (case_of(seed, bool(dynamo)) for seed in range(count)):
            try:
                outcome = "refused: " + refusal if (refusal := check(case)) else "right"
            except Exception as error:  # PyTorch's own failures too
                outcome = f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"
            if outcome != "right":
                print(case, outcome, flush=True)
            counts[outcome[:60]] += 1
        print(f"dynamo={bool(dynamo)}: {dict(counts)}", flush=True)
