"""One of everything that release 10cc525 added to what users can store. Its ``write`` made tests/data/pickles/10cc525.

It uses only the API of that release. The pickles name the classes and the steps of this module: leave them here.
"""

import pickle

import numpy as np

import rnnl
from helpers import stored
from helpers.stored import X
from rnnl import ops
from rnnl.frontends import tf

FOLDER = stored.FOLDER / "10cc525"
STATE = np.random.default_rng(2).normal(size=(2, 3)).astype(np.float32)
WEIGHTS = {"u": np.random.default_rng(3).normal(size=(3, 3)).astype(np.float32)}
RESETS = np.array([[0, 0], [0, 1], [1, 0], [0, 0]], bool)


def plain_step(x, h, weights):
    h = ops.sigmoid(x + h @ weights["u"])
    return h, h


@rnnl.Cell
def decorated_step(x, h, weights):
    h = np.tanh(x + h @ weights["u"])
    return h, h


def halved_sum(inputs, outputs):
    return (inputs + outputs) / 2


class RestoringWrapper(tf.DropoutWrapper):
    """With a ``__setstate__`` of its own, a subclass is pickled with its private attributes."""

    def __setstate__(self, state):
        vars(self).update(state)


class RestoringCell(tf.LSTMCell):
    def __setstate__(self, state):
        vars(self).update(state)


def cell_descs(cell):
    tensors = {
        "src_layer": rnnl.MemoryDesc(X.shape, "f32", "tnc"),
        "src_iter": rnnl.MemoryDesc(STATE.shape, "f32", strides=(3, 1)),
        "weights": {"u": rnnl.MemoryDesc((3, 3), "f32", strides=(3, 1))},
    }
    return {
        "forward": cell.forward_desc("forward_inference", "left2right", **tensors),
        "backward": cell.backward_desc("backward", "right2left", **tensors),
    }


def own_cells():
    cells = {"plain": rnnl.Cell(plain_step), "decorated": decorated_step}
    return {
        "names": stored.public_names(ops),
        "cells": cells,
        "results": {name: cell.scan(X, STATE, WEIGHTS) for name, cell in cells.items()},
        "descs": {name: cell_descs(cell) for name, cell in cells.items()},
    }


def wrappers():
    """Each has run once. Its result is that of the next run, which goes on with the same generators."""
    variational = {"variational_recurrent": True, "input_size": 3, "dtype": np.float32}
    cells = {
        "dropout": tf.DropoutWrapper(tf.GRUCell(3), 0.5, 0.75, seed=1),
        "variational": tf.DropoutWrapper(tf.LSTMCell(3), 0.5, 0.5, 0.5, seed=2, **variational),
        "residual": tf.DeviceWrapper(tf.ResidualWrapper(tf.GRUCell(3)), "/cpu:0"),
        "residual_fn": tf.ResidualWrapper(tf.GRUCell(3), halved_sum),
        "restoring": RestoringWrapper(RestoringCell(3), 0.5, seed=3),
    }
    for cell in cells.values():
        cell(X[0], cell.zero_state(2, np.float32))
    copies = pickle.loads(pickle.dumps(cells))
    return {"cells": cells, "results": {name: wrapper_results(cell) for name, cell in copies.items()}}


def wrapper_results(cell):
    return cell(X[0], cell.zero_state(2, np.float32)), tf.dynamic_rnn(cell, X, dtype=np.float32)


def models():
    import torch

    torch.manual_seed(0)
    f32 = rnnl.from_torch(torch.nn.GRU(3, 4, 2, batch_first=True), engine=rnnl.Engine("cpu", threads=1))
    int8 = rnnl.quantize(f32, [np.tile(X, (1, 100, 1))], batch_first=True)
    made = {"f32": f32, "int8": int8}
    return {"models": made, "results": {name: model(X, batch_first=True) for name, model in made.items()}}


def float_modules(seed):
    import torch

    from rnnl.frontends import torch as front_end

    torch.manual_seed(seed)
    return {
        "rnn_cell": front_end.RNNCell(3, 3, nonlinearity="relu"),
        "lstm_cell": front_end.LSTMCell(3, 3),
        "gru_cell": front_end.GRUCell(3, 3, bias=False),
        "frozen_cell": front_end.LSTMCell(3, 3).freeze(),
        "frozen": front_end.LSTM(3, 4, proj_size=2).freeze(),
        "converted_cell": front_end.convert(torch.nn.GRUCell(3, 3)),
        "scan": front_end.Scan(torch.nn.GRUCell(3, 3)),
    }


def int8_modules(seed):
    import torch

    from rnnl.frontends import torch as front_end

    torch.manual_seed(seed)
    x = torch.from_numpy(X)
    return {
        "int8": front_end.quantize(torch.nn.LSTM(3, 4, 2, bidirectional=True), [x]),
        "int8_cell": front_end.quantize(torch.nn.GRUCell(3, 3), [x[0]]),
    }


def module_result(name, module):
    import torch

    x = torch.from_numpy(X)
    if name == "scan":
        return module(x, torch.from_numpy(STATE), resets=torch.from_numpy(RESETS))
    return module(x[0] if name.endswith("cell") else x)


def modules():
    import torch

    made = float_modules(0) | int8_modules(0)
    with torch.no_grad():
        for _ in range(20):  # so that they hold all that they ever do
            results = {name: module_result(name, module) for name, module in made.items()}
    return {"modules": made, "results": results}


def write(folder):
    import torch

    stored.write(folder)
    saved_models, saved_modules = models(), modules()
    for name, objects in [("own_cells", own_cells()), ("wrappers", wrappers()), ("models", saved_models)]:
        (folder / f"{name}.pkl").write_bytes(pickle.dumps(objects, 4))
    for name, model in saved_models["models"].items():
        model.save(folder / f"{name}.safetensors")
    torch.save(saved_modules, folder / "modules.pt")
    states = {name: module.state_dict() for name, module in saved_modules["modules"].items()}
    torch.save(states, folder / "state_dicts.pt")
