"""The tests' own float64 equations for every cell, and their gradients by way of the tape."""

import numpy as np

from helpers.formats import Format
from helpers.problems import VALIDITY
from helpers.tape import Var, assemble, backpropagate, dot, logistic, tanh, value_of, where


def _clamp(z, low, high):
    return where(value_of(z) < low, low, where(value_of(z) > high, high, z))


def _clip(z, limit):
    return _clamp(z, -limit, limit) if limit else z


def _apply(p, name, z):
    if name == "relu":
        return where(value_of(z) > 0, z, p.alpha * z)
    if name.startswith("hard_sigmoid"):
        return _clamp(z * (0.2 if name == "hard_sigmoid" else 1 / 6) + 0.5, 0.0, 1.0)
    return {"tanh": tanh, "logistic": logistic, "identity": lambda z: z}[name](z)


def _gate(p, z):
    return _apply(p, p.gate_activation or "logistic", _clip(z, p.clip))


def _candidate(p, z):
    return _apply(p, p.activation or "tanh", _clip(z, p.clip))


def _vanilla(p, w, x, h, c, a):
    return _candidate(p, w.sum(0, x, h)), c


def _lstm(p, w, x, h, c, a):
    def peep(row, seen):
        return w.peephole[row] * seen if p.peephole else 0.0

    i = _gate(p, w.sum(0, x, h) + peep(0, c))
    f = 1 - i if p.input_forget else _gate(p, w.sum(1, x, h) + peep(1, c))
    c = _clip(f * c + i * _candidate(p, w.sum(2, x, h)), p.cell_clip)
    h = _gate(p, w.sum(3, x, h) + peep(2, c)) * _apply(p, p.output_activation or p.activation or "tanh", c)
    return _clip(w.dot(w.format.kept(h), "weights_projection", w.projection), p.proj_clip) if p.projection else h, c


def _gru(p, w, x, h, c, a):
    u, r = _gate(p, w.sum(0, x, h)), _gate(p, w.sum(1, x, h))
    if p.cell.startswith("lbr"):
        recurrent = w.dot(h, "weights_iter", w.iter[2]) + w.bias[3]
        n = _candidate(p, w.dot(x, "weights_layer", w.layer[2]) + w.bias[2] + r * recurrent)
    else:
        n = _candidate(p, w.sum(2, x, w.format.kept(r * h)))
    if p.cell.endswith("augru"):
        u = (1 - a) * u
    return u * h + (1 - u) * n, c


class _Weights:
    """Those of one layer and direction, gate by gate."""

    def __init__(self, p, tensors, layer, d):
        self.format = Format(p)
        self.layer = [tensors["weights_layer"][layer, d, :, gate] for gate in range(p.gates)]
        self.iter = [tensors["weights_iter"][layer, d, :, gate] for gate in range(p.gates)]
        self.bias = [tensors["bias"][layer, d, row] if p.bias else 0.0 for row in range(p.bias_rows)]
        self.peephole = tensors["weights_peephole"][layer, d] if p.peephole else None
        self.projection = tensors["weights_projection"][layer, d] if p.projection else None

    def dot(self, rows, name, matrix):
        return dot(self.format.operand(name, rows), matrix)

    def sum(self, gate, x, h):
        inputs = self.dot(x, "weights_layer", self.layer[gate])
        return inputs + self.dot(h, "weights_iter", self.iter[gate]) + self.bias[gate]


def _network(p, tensors, valid, cuts):
    step = {"vanilla_rnn": _vanilla, "lstm": _lstm}.get(p.cell, _gru)
    dims, valid = p.dims(), valid[..., None]
    kept = Format(p).kept
    zero = kept(0.0)
    source = where(valid, tensors["src_layer"], 0.0)
    attention = where(valid, tensors.get("attention", np.zeros(valid.shape)), 0.0)
    pieces = {"dst_layer": [], "dst_iter": [], "dst_iter_c": []}
    for d in range(p.directions):
        backwards = d == 1 or p.direction == "right2left"
        times = range(p.steps)[:: -1 if backwards else 1]
        fresh = (np.concatenate([cuts[1:], np.zeros_like(cuts[:1])]) if backwards else cuts)[..., None]
        sequence = {t: source[t] for t in times}
        for layer in range(p.layers):
            w = _Weights(p, tensors, layer, d)
            h = tensors["src_iter"][layer, d] if p.src_iter else np.full((p.batch, p.initial or p.state), zero)
            c = tensors["src_iter_c"][layer, d] if "src_iter_c" in tensors else np.zeros((p.batch, p.hidden))
            for t in times:
                if p.resets:
                    h, c = (where(fresh[t], np.full(value_of(s).shape, z), s) for s, z in ((h, zero), (c, 0.0)))
                new_h, new_c = step(p, w, sequence[t], h, c, attention[t])
                new_h = kept(new_h)
                h, c = where(valid[t], new_h, h), where(valid[t], new_c, c)
                sequence[t] = where(valid[t], new_h, zero)
            pieces["dst_iter"].append(((layer, d), h))
            pieces["dst_iter_c"].append(((layer, d), c))
        first = d * p.state if p.direction == "bidirectional_concat" else 0
        y = zero
        for t in times:
            y = where(valid[t], sequence[t], where(fresh[t], zero, y)) if p.repeat else sequence[t]
            pieces["dst_layer"].append((np.s_[t, :, first : first + p.state], y))
    outputs = {name: assemble(dims[name], parts) for name, parts in pieces.items() if name in dims}
    return {name: Format(p).result(name, value) for name, value in outputs.items()}


def _float64(problem, data):
    stored = Format(problem).stored
    return {name: stored(name, data[name]) for name in problem.inputs() if name not in VALIDITY}


def forward(problem, data):
    """The outputs that the problem has, by name."""
    with np.errstate(all="ignore"):
        return _network(problem, _float64(problem, data), problem.valid(data), problem.cuts(data))


def train(problem, data):
    """The outputs, and ``diff_<input>``: the gradient of the sum of ``output * diff_<output>``."""
    stored = Format(problem).stored
    inputs = {name: Var(value) for name, value in _float64(problem, data).items()}
    with np.errstate(all="ignore"):
        outputs = _network(problem, inputs, problem.valid(data), problem.cuts(data))
        backpropagate([(value, stored(f"diff_{name}", data[f"diff_{name}"])) for name, value in outputs.items()])
    results = {name: value_of(value) for name, value in outputs.items()}
    for name, var in inputs.items():
        results[f"diff_{name}"] = np.zeros(var.value.shape) if var.grad is None else var.grad
    return results


def slope(problem, data, name, direction, step=1e-6):
    """The derivative of the same sum as input ``name`` moves along ``direction``, by central differences."""

    def loss(distance):
        outputs = forward(problem, data | {name: data[name].astype(np.float64) + distance * direction})
        return sum(np.nansum(value * data[f"diff_{output}"]) for output, value in outputs.items())

    return (loss(step) - loss(-step)) / (2 * step)
