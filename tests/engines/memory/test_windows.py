"""Windows: their descriptors, their Memory objects, and primitives that run on them."""

import copy
import gc
import pickle
import weakref

import numpy as np
import pytest
from helpers import harness

import rnnl
from rnnl import InvalidArguments, Memory, MemoryDesc

CPU = rnnl.Engine("cpu", threads=3)
WHOLE = MemoryDesc((4, 5, 6), "f32", "tnc")
OUTER = WHOLE.submemory_desc((3, 4, 4), (1, 0, 2))
INNER = OUTER.submemory_desc((2, 2, 3), (1, 2, 1))
INNER_INDEX = np.s_[2:4, 2:4, 3:6]


def numbers():
    return np.arange(120, dtype=np.float32).reshape(WHOLE.dims)


@pytest.fixture(params=["cpu", "gpu"])
def either_engine(request):
    return CPU if request.param == "cpu" else request.getfixturevalue("gpu_engine")


def test_a_window_has_its_parents_strides_and_its_own_place():
    assert (INNER.dims, INNER.strides, INNER.size) == ((2, 2, 3), WHOLE.strides, (30 + 6 + 3) * 4)
    direct = WHOLE.submemory_desc((2, 2, 3), (2, 2, 3))
    assert (direct, hash(direct)) == (INNER, hash(INNER))
    assert WHOLE.submemory_desc((2, 2, 3), (2, 2, 2)) != INNER
    assert WHOLE.submemory_desc(WHOLE.dims, (0, 0, 0)) == WHOLE


@pytest.mark.parametrize(
    "twin", [copy.deepcopy, lambda desc: pickle.loads(pickle.dumps(desc)), lambda d: eval(repr(d))]
)
def test_a_copy_of_a_window_knows_all_its_parents(twin):
    window, array = twin(INNER), numbers()
    assert window == INNER
    for parent in (array, array[1:, :4, 2:]):
        np.testing.assert_array_equal(Memory(window, CPU, parent).numpy(), array[INNER_INDEX])


@pytest.mark.parametrize(
    ("parent", "dims", "offsets"),
    [
        (WHOLE, (4, 5, 6), (0, 0, 1)),
        (WHOLE, (1, 1, 1), (0, -1, 0)),
        (WHOLE, (1, 1), (0, 0)),
        (WHOLE, (1, 1, 1), (0, 0.5, 0)),
        (WHOLE, (rnnl.RUNTIME_DIM, 1, 1), (0, 0, 0)),
        (WHOLE, (1, 1, 1), (rnnl.RUNTIME_DIM, 0, 0)),
        (OUTER, (1, 5, 1), (0, 0, 0)),
        (MemoryDesc(), (), ()),
        (MemoryDesc((4, 5, 6), "f32"), (1, 1, 1), (0, 0, 0)),
        (MemoryDesc((4, rnnl.RUNTIME_DIM, 6), "f32", "tnc"), (1, 1, 1), (0, 0, 0)),
    ],
)
def test_bad_windows_are_refused(parent, dims, offsets):
    with pytest.raises(InvalidArguments, match=r"dims|offsets|parent"):
        parent.submemory_desc(dims, offsets)


@pytest.mark.parametrize("wrong", [np.s_[2:4, 2:4, 3:6], np.s_[:3], np.s_[0, 0]])
def test_only_a_parent_will_do(wrong):
    with pytest.raises(InvalidArguments, match="parent"):
        Memory(INNER, CPU, numbers()[wrong])


def test_a_window_keeps_its_parent_alive_and_moves_to_another():
    array = numbers().copy()
    window, alive = Memory(INNER, CPU, array), weakref.ref(array)
    del array
    gc.collect()
    assert alive() is not None
    window.set_data_handle((numbers() + 1).ravel())
    np.testing.assert_array_equal(window.numpy(), numbers()[INNER_INDEX] + 1)


@pytest.mark.parametrize("index", [INNER_INDEX, np.s_[1:3, 0:5, 0:6], np.s_[4:4, 0:5, 0:6]])
def test_reorders_touch_only_the_window(either_engine, index):
    expected = numbers()
    whole = rnnl.reorder(expected, Memory(WHOLE, either_engine))
    desc = WHOLE.submemory_desc(expected[index].shape, [part.start for part in index])
    window = Memory(desc, either_engine, whole)
    apart = rnnl.reorder(window, Memory(desc, either_engine))
    np.testing.assert_array_equal(apart.numpy(), expected[index])
    expected[index] *= -1
    rnnl.reorder(expected[index], window)
    np.testing.assert_array_equal(whole.numpy(), expected)


def test_a_window_of_a_window_takes_either_parent(either_engine):
    whole = rnnl.reorder(numbers(), Memory(WHOLE, either_engine))
    for parent in (whole, Memory(OUTER, either_engine, whole)):
        np.testing.assert_array_equal(Memory(INNER, either_engine, parent).numpy(), numbers()[INNER_INDEX])


class Decoder:
    """One step of an LSTM whose final h is a window of a wider initial one, as in oneDNN's translation example."""

    def __init__(self, engine, layers=2, batch=3, units=8, spare=5, offset=2, direction="left2right", **descs):
        rng, ways = np.random.default_rng(0), 1 + direction.startswith("bi")
        rows, self.engine, self.part = (layers, ways, batch), engine, np.s_[..., offset : offset + units]
        self.wide = MemoryDesc((*rows, units + spare), "f32", "ldnc")
        self.descs = {
            "src_layer": MemoryDesc((1, batch, units), "f32", "tnc"),
            "src_iter": self.wide,
            "weights_layer": MemoryDesc((layers, ways, units, 4, units), "f32", "ldigo"),
            "weights_iter": MemoryDesc((layers, ways, units + spare, 4, units), "f32", "ldigo"),
            "dst_iter": self.wide.submemory_desc((*rows, units), (0, 0, 0, offset)),
        } | descs
        self.data = {name: rng.normal(size=desc.dims) / 4 for name, desc in self.descs.items() if "src" in name}
        self.data |= {
            name: rng.normal(size=desc.dims) / units**0.5 for name, desc in self.descs.items() if "wei" in name
        }
        self.pd = rnnl.PrimitiveDesc(rnnl.lstm_forward_desc("forward_inference", direction, **self.descs), engine)

    def args(self):
        args = {name: rnnl.reorder(array, Memory(self.descs[name], self.engine)) for name, array in self.data.items()}
        return args | {"dst_iter": Memory(self.pd.arg_desc("dst_iter"), self.engine, args["src_iter"])}

    def expected(self):
        state = self.data["src_iter"].copy()
        for way in range(state.shape[1]):
            x = self.data["src_layer"][0]
            for layer, h in enumerate(state[:, way]):
                w, u = (self.data[name][layer, way] for name in ("weights_layer", "weights_iter"))
                i, _, g, o = np.moveaxis(np.tensordot(x, w, 1) + np.tensordot(h, u, 1), 1, 0)
                x = h[self.part] = np.tanh(np.tanh(g) / (1 + np.exp(-i))) / (1 + np.exp(-o))
        return state

    def check(self, args, pd=None):
        stream = rnnl.Stream(self.engine)
        rnnl.reorder(self.data["src_iter"], args["src_iter"])
        rnnl.Primitive(pd or self.pd).execute(stream, args)
        stream.wait()
        np.testing.assert_allclose(args["src_iter"].numpy(), self.expected(), atol=1e-5)


@pytest.mark.parametrize("sizes", [(1, 1, 8, 5, 0), (3, 4, 20, 7, 7), (2, 5, 8, 5, 2, "bidirectional_sum")])
def test_a_final_state_goes_into_part_of_the_initial_one(either_engine, sizes):
    decoder = Decoder(either_engine, *sizes)
    candidates = list(harness.candidates(decoder.pd))
    for pd in (candidates[0], candidates[-1]):  # on the CPU, the last is the reference
        decoder.check(decoder.args(), pd)


@pytest.mark.parametrize("batch", [1, 40])
def test_in_place_among_threads_that_divide_the_units(batch):
    decoder = Decoder(CPU, 2, batch, 384, 200, 100)
    args = decoder.args()
    for _ in range(5):
        decoder.check(args)


def test_a_window_argument_is_a_view_or_a_parent():
    decoder = Decoder(CPU)
    args, window = decoder.args(), decoder.descs["dst_iter"]
    parent = args["src_iter"]
    view = parent.numpy()[decoder.part]
    strided = Memory(MemoryDesc(window.dims, "f32", strides=window.strides), CPU, view)
    for given in (view, strided, parent, parent.numpy(), parent.numpy().ravel()):
        decoder.check(args | {"dst_iter": given})


def test_other_overlaps_are_refused():
    def refused(decoder, start):
        buffer = np.zeros(1000, np.float32)
        states = {"src_iter": Memory(decoder.descs["src_iter"], CPU, buffer)}
        final = decoder.descs["dst_iter"]
        states["dst_iter"] = Memory(MemoryDesc(final.dims, "f32", strides=final.strides), CPU, buffer[start:])
        args = {name: Memory(desc, CPU) for name, desc in decoder.descs.items()}
        primitive, stream = rnnl.Primitive(decoder.pd), rnnl.Stream(CPU)
        primitive.execute(stream, args)  # so that the quick check is asked too
        with pytest.raises(InvalidArguments, match=r"dst_iter.*overlaps src_iter"):
            primitive.execute(stream, args | states)

    refused(Decoder(CPU), 6)  # past the end of the row
    refused(Decoder(CPU), 13)  # in the next row
    refused(Decoder(CPU, dst_iter=MemoryDesc((2, 1, 3, 8), "f32", "ldnc")), 0)
    crowded = {"strides": (24, 24, 8, 1)}  # the initial rows overlap each other
    initial, final = MemoryDesc((2, 1, 3, 13), "f32", **crowded), MemoryDesc((2, 1, 3, 8), "f32", **crowded)
    refused(Decoder(CPU, src_iter=initial, dst_iter=final), 0)


def test_training_on_windows_equals_that_on_dense_tensors(either_engine):
    matrix, sequence = (1, 1, 4, 3, 4), (3, 2, 4)
    dims = {"src_layer": sequence, "weights_layer": matrix, "weights_iter": matrix, "dst_layer": sequence}
    gradients = {f"diff_{name}": each for name, each in dims.items()}

    def results(margin):
        def window(shape):
            whole = MemoryDesc([dim + margin for dim in shape], "f32", "ldigo" if shape == matrix else "tnc")
            return whole.submemory_desc(shape, [margin] * len(shape)), whole

        rng, stream, args = np.random.default_rng(0), rnnl.Stream(either_engine), {}
        for name, shape in (dims | gradients).items():
            desc, whole = window(shape)
            args[name] = rnnl.reorder(rng.normal(size=shape), Memory(desc, either_engine, Memory(whole, either_engine)))
        descs = {name: memory.desc for name, memory in args.items()}
        desc = rnnl.gru_forward_desc("forward_training", "left2right", **{name: descs[name] for name in dims})
        forward = rnnl.PrimitiveDesc(desc, either_engine)
        backward = rnnl.PrimitiveDesc(
            rnnl.gru_backward_desc("backward", "left2right", **descs), either_engine, hint=forward
        )
        args["workspace"] = Memory(forward.arg_desc("workspace"), either_engine)
        for pd in (forward, backward):
            rnnl.Primitive(pd).execute(stream, {name: args[name] for name in pd.args})
        stream.wait()
        return [args[name].numpy() for name in descs]

    for got, expected in zip(results(1), results(0)):
        np.testing.assert_allclose(got, expected, atol=1e-5)
