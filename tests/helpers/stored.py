"""One of everything that users can pickle. Its ``write`` made tests/data/pickles.

It uses only the API of release 0.1.0, so the tests can build the same objects today.
"""

import pickle
import sys
from pathlib import Path

import numpy as np
import pytest

import rnnl
from helpers import formats, harness
from helpers.problems import make
from rnnl.frontends import tf

FOLDER = Path(__file__).parents[1] / "data" / "pickles"
MODELS = FOLDER.parent / "models"
X = np.random.default_rng(0).normal(size=(4, 2, 3)).astype(np.float32)

PROBLEMS = {
    "lstm": make("projection", "bidirectional_sum", validity="mask", repeat=True, cell_clip=2.0, hidden=5, input=3),
    "relu": make("relu", hidden=5, input=3),
    "augru": make("lbr_augru", gate_activation="hard_sigmoid", hidden=5, input=3),
    "gru": make("gru", hidden=5, input=3),
    "u8": make("projection", data_type="u8", hidden=5, input=3),
    "rows": make("gru", data_type="rows", hidden=5, input=3),
}


def raised(function, *args):
    with pytest.raises(rnnl.Error) as caught:
        function(*args)
    return caught.value


def public_names(package):
    return {name: getattr(package, name) for name in package.__all__}


def packed(engine):
    """The descriptor of weights_iter for each problem."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("RNNL_MAX_CPU_ISA", "generic")  # whose layouts every machine has
        return {
            name: rnnl.PrimitiveDesc(harness.describe(each), engine, formats.attributes(each)).arg_desc("weights_iter")
            for name, each in PROBLEMS.items()
        }


def with_packed_weights(engine):
    """A GRU's descriptor with the layouts that a primitive descriptor chose."""
    pd = rnnl.PrimitiveDesc(harness.describe(PROBLEMS["gru"]), engine)
    return harness.describe(PROBLEMS["gru"], **{name: pd.arg_desc(name) for name in ("weights_layer", "weights_iter")})


def values():
    """Those that compare by value."""
    plain, setup = rnnl.PrimitiveAttr(), harness.Setup("any", layout="mixed")
    plain.set_fpmath_mode("bf16")
    plain.set_scratchpad_mode("user")
    plain.set_checkpoint_interval(3)
    attrs = {name: formats.attributes(problem) for name, problem in PROBLEMS.items()}
    enums = [kind for kind in public_names(rnnl).values() if hasattr(kind, "__members__")]
    return {
        "members": {kind.__name__: next(iter(kind)) for kind in enums},
        "memory_descs": [
            rnnl.MemoryDesc(),
            rnnl.MemoryDesc((2, 3), "s8"),
            rnnl.MemoryDesc((rnnl.RUNTIME_DIM, rnnl.RUNTIME_DIM, 3), "bf16", "ntc"),
            rnnl.MemoryDesc((2, 1, 3), "f32", strides=(9, 7, 2)),
        ],
        "descs": {name: harness.describe(problem) for name, problem in PROBLEMS.items()},
        "backward": harness.describe(PROBLEMS["lstm"], "backward", setup),
        "options": harness.describe(PROBLEMS["relu"]).options,
        "attrs": attrs | {"plain": plain},
        "qparams": [attrs["u8"].get_rnn_data_qparams(), attrs["u8"].get_rnn_weights_qparams()],
        "engine": rnnl.Engine("cpu", threads=3),
    }


def core():
    engine = rnnl.Engine("cpu", threads=2)
    models = {name: rnnl.load(MODELS / f"v1_{name}.safetensors", engine=engine) for name in ("f32", "int8")}
    return {
        "names": public_names(rnnl),
        "values": values(),
        "packed": packed(engine),
        "with_packed_weights": with_packed_weights(engine),
        "stream": rnnl.Stream(engine),
        "errors": [
            rnnl.Error("plain"),
            raised(rnnl.Engine, "tpu"),
            rnnl.Unimplemented("later"),
            raised(rnnl.Memory, rnnl.MemoryDesc((2**60,), "u8", "x"), engine),
            raised(sys.modules["rnnl.frontends.shared.packages"].require, "no_such_package", "this"),
        ],
        "models": models,
        "layer": models["int8"].layers[0],
        "report": models["int8"].report,
    }


def gpu():
    engine = rnnl.Engine("gpu", threads=1)
    return {"engine": engine, "packed": packed(engine)}


class UsersCell(tf.GRUCell):
    def __init__(self, units, note, **options):
        super().__init__(units, **options)
        self.note = note


def tensorflow():
    rng = np.random.default_rng(1)
    cells = {
        "rnn": tf.BasicRNNCell(3, "relu"),
        "gru": tf.GRUCell(3, bias_initializer=np.ones),
        "lstm": tf.LSTMCell(4, use_peepholes=True, cell_clip=0.5, num_proj=2, proj_clip=0.2, forget_bias=0.5),
        "basic": tf.BasicLSTMCell(3, state_is_tuple=False, activation=np.tanh),
        "users": UsersCell(2, "mine", activation="sigmoid"),
    }
    cells["stack"] = tf.MultiRNNCell([cells["gru"], cells["lstm"]])
    results = {name: tf.dynamic_rnn(cell, X, dtype=np.float32) for name, cell in cells.items()}

    array = tf.TensorArray(np.float32, 3, dynamic_size=True, element_shape=[None], identical_element_shapes=True)
    array.write(0, [1, 2]).write(1, [3, 4]).read(0)
    tf.tensor_array_grad(array.handle, array.flow, "a")[0].write(1, [5, 6])

    params = rng.normal(size=tf.cudnn_rnn_params_size(1, 2, 3)).astype(np.float32)
    arguments = X, *np.zeros((2, 1, 2, 2), np.float32), params, np.int32([4, 3])
    outputs = tf.cudnn_rnn_v3(*arguments)
    gradients = tf.cudnn_rnn_backprop_v3(*arguments, *outputs[:3], *outputs)
    return {
        "names": public_names(tf),
        "cells": cells,
        "results": results,
        "unbuilt": tf.GRUCell(2, kernel_initializer=np.zeros, bias_initializer=np.ones),
        "array": array,
        "cudnn": (outputs._replace(reserve_space=None), gradients, tf.cudnn_rnn_params_to_canonical(1, 2, 3, params)),
    }


def pytorch():
    import torch

    from rnnl.frontends import torch as front_end

    torch.manual_seed(0)
    modules = {
        "lstm": front_end.LSTM(3, 4, 2, bidirectional=True, proj_size=2),
        "frozen": front_end.GRU(3, 4, batch_first=True).freeze(),
        "converted": front_end.convert(torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.RNN(3, 4))),
    }
    with torch.no_grad():
        for _ in range(20):  # so that they hold all that they ever do
            results = {name: module(torch.from_numpy(X))[0] for name, module in modules.items()}
    error = raised(modules["lstm"], torch.from_numpy(X).half())
    return {"names": public_names(front_end), "modules": modules, "results": results, "error": error}


def load_pickle(path, again=False):
    """The objects in a file; with ``again``, after they have also been through today's pickling."""
    if path.suffix == ".pt":
        objects = pytest.importorskip("torch").load(path, weights_only=False)
    else:
        objects = pickle.loads(path.read_bytes())
    return pickle.loads(pickle.dumps(objects)) if again else objects


def assert_same_names(old, package):
    assert old and all(value is getattr(package, name) for name, value in old.items())


def assert_same_nests(old, new, tolerance=1e-5):
    assert type(old) is type(new)
    if isinstance(new, tuple | list):
        for pair in zip(old, new, strict=True):
            assert_same_nests(*pair, tolerance)
    elif new is not None:
        np.testing.assert_allclose(old, new, atol=tolerance)


def write(folder):
    import torch

    from helpers.gpu import InterpretedDevice, install

    for name, objects, protocol in [("core", core(), 4), ("values", values(), 0), ("tensorflow", tensorflow(), 4)]:
        (folder / f"{name}.pkl").write_bytes(pickle.dumps(objects, protocol))
    torch.save(pytorch(), folder / "pytorch.pt")
    with pytest.MonkeyPatch.context() as patch:
        install(patch, InterpretedDevice())
        (folder / "gpu.pkl").write_bytes(pickle.dumps(gpu(), 5))
