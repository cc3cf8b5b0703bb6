"""Bytes that another library owns, and may move, or may not hold as they seem."""

import gc
import mmap
import weakref

import numpy as np
import pytest

import rnnl
from rnnl import InvalidArguments, Memory, MemoryDesc

DIMS = (4, 3, 2)
DESC = MemoryDesc(DIMS, "f32", "tnc")
CPU = rnnl.Engine("cpu")

MOVES = {
    "data": lambda x: setattr(x, "data", x.clone()),
    "set": lambda x: x.set_(x.clone()),
    "share_memory": lambda x: x.share_memory_(),
    "resize": lambda x: x.resize_(1000, *x.shape[1:]),
    "freed": lambda x: x.untyped_storage().resize_(0),
    "freed_and_smaller": lambda x: x.untyped_storage().resize_(0).resize_(x.nbytes - 4),
    "resize_of_a_view": lambda x: x[1].resize_(1000),
    "share_memory_of_a_view": lambda x: x[1].share_memory_(),
}


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


def summing(x, engine=CPU):
    """A primitive that gives tanh of the sum of the channels, its stream and its arguments."""
    shapes = {"weights_layer": (1, 1, 2, 1, 1), "weights_iter": (1, 1, 1, 1, 1), "dst_layer": (*DIMS[:2], 1)}
    descs = {name: MemoryDesc(dims, "f32", "tnc" if len(dims) == 3 else "ldigo") for name, dims in shapes.items()}
    desc = rnnl.vanilla_rnn_forward_desc("forward_inference", "tanh", "left2right", src_layer=DESC, **descs)
    args = {name: Memory(each, engine) for name, each in descs.items()}
    rnnl.reorder(np.ones(shapes["weights_layer"]), args["weights_layer"])
    return rnnl.Primitive(rnnl.PrimitiveDesc(desc, engine)), rnnl.Stream(engine), args | {"src_layer": x}


def uses(x, engine=CPU):
    """Each way to read ``x`` later, with the name that it has there."""
    primitive, stream, args = summing(x, engine)
    return [
        ("src_layer", lambda: primitive.execute(stream, args)),
        ("src_layer", lambda: primitive.bind(stream, args)),
        ("src", lambda: rnnl.dropout(x, Memory(DESC, engine), 0.5, seed=1)),
        ("data", lambda: Memory(DESC, engine, x)),
    ]


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize("move", MOVES)
def test_a_tensor_whose_storage_has_moved_is_refused_by_name(torch, move, device):
    if device == "cuda" and ("share" in move or not (torch.cuda.is_available() and rnnl.Engine.count("gpu"))):
        pytest.skip("needs a GPU, where sharing moves nothing")
    x, engine = torch.ones(DIMS, device=device), CPU if device == "cpu" else rnnl.Engine("gpu")
    memory = Memory(DESC, engine, x)
    primitive, stream, args = summing(x, engine)
    bound = [primitive.bind(stream, args | {"src_layer": each}) for each in (x, memory)]
    for run in bound:
        x *= 0.5
        run()
        np.testing.assert_allclose(args["dst_layer"].numpy(), np.tanh(2 * float(x[0, 0, 0])), atol=1e-5)
    MOVES[move](x)
    for name, use in [
        *(("src_layer", run) for run in bound),
        *uses(memory, engine),
        ("src", lambda: rnnl.reorder(memory, Memory(DESC, engine))),
        ("dst", lambda: rnnl.reorder(np.ones(DIMS), memory)),
        ("dst", lambda: rnnl.dropout(Memory(DESC, engine), memory, 0.5, seed=1)),
        ("data", memory.numpy),
        ("data", memory.__dlpack__),
    ]:
        with pytest.raises(InvalidArguments, match=f"^{name}: .*storage has moved"):
            use()


def test_a_tensor_is_watched_through_a_memory_or_an_array_over_it(torch):
    x = torch.ones(DIMS)
    memories = [Memory(DESC, CPU, Memory(DESC, CPU, x)), Memory(DESC, CPU, x.numpy()[:])]
    x.share_memory_()
    for memory in memories:
        with pytest.raises(InvalidArguments, match="storage has moved"):
            memory.numpy()


@pytest.mark.parametrize("shared", [False, True])
@pytest.mark.parametrize("move", MOVES)
def test_a_view_outlives_a_move_of_its_tensor(torch, move, shared):
    if "share" in move and not shared and not hasattr(torch.UntypedStorage, "_swap_data_ptr_"):
        pytest.skip("this PyTorch frees the bytes under any view then, even that of tensor.numpy()")
    x = torch.ones(40, 512, 512)  # so large that freeing it unmaps it
    x = x.share_memory_() if shared else x
    views = [export(Memory(MemoryDesc(x.shape, "f32", "tnc"), CPU, x))[-1] for export in (Memory.numpy, np.from_dlpack)]
    x[-1] = 2
    try:
        MOVES[move](x)
    except RuntimeError as error:
        assert "resiz" in str(error)
    assert x.is_shared() or not shared or move in ("data", "set")
    del x
    assert all((view == 2).all() for view in views)


def test_the_bytes_under_a_view_are_freed_with_their_last_user(torch):
    owner = np.ones(DIMS, np.float32)
    x, gone = torch.from_numpy(owner), weakref.ref(owner)
    for _ in range(2):
        view = Memory(DESC, CPU, x).numpy()
    del owner, x
    assert gone() is not None and view.all()
    del view
    assert gone() is None


@pytest.mark.parametrize("holder", ["memory", "view", "bound"])
@pytest.mark.parametrize("kind", ["array", "bytearray", "mmap"])
def test_other_owners_refuse_to_move_until_they_are_let_go(kind, holder):
    owner, move = {
        "array": (np.zeros(DESC.size, np.uint8), lambda: owner.resize(10**6, refcheck=False)),
        "bytearray": (bytearray(DESC.size), lambda: owner.extend(bytes(10**6))),
        "mmap": (mmap.mmap(-1, DESC.size), lambda: owner.close()),
    }[kind]
    primitive, stream, args = summing(np.ndarray(DIMS, np.float32, owner))
    held = primitive.bind(stream, args) if holder == "bound" else Memory(DESC, CPU, args["src_layer"])
    held = held.numpy()[1:] if holder == "view" else held
    with pytest.raises((BufferError, ValueError), match="cannot"):
        move()
    del held, args
    gc.collect()
    move()


@pytest.mark.parametrize("kind", ["negative", "ZeroTensor", "freed"])
def test_a_tensor_that_does_not_hold_its_values_is_read_right_or_refused(torch, kind):
    x, value = {
        "negative": (torch.ones(DIMS)._neg_view(), -1),
        "ZeroTensor": (torch._efficientzerotensor(DIMS), 0),
        "freed": (torch.ones(2, *DIMS)[1], None),
    }[kind]
    filled = Memory(DESC, CPU, np.full(DIMS, 7, np.float32))
    refusals = uses(x)
    if kind == "freed":
        x.untyped_storage().resize_(0)
        refusals.append(("src", lambda: rnnl.reorder(x, filled)))
    else:
        assert (rnnl.reorder(x, filled).numpy() == value).all()
        weights = {"weight_ih_l0": np.ones((1, 2), "f4"), "weight_hh_l0": np.ones((1, 1), "f4")}
        model = rnnl.from_torch(weights, nonlinearity="tanh")
        refusals.append(("x", lambda: model(x)))
    for name, use in refusals:
        with pytest.raises(InvalidArguments, match=f"^{name}: .*{kind}"):
            use()


def test_a_gpu_engine_refuses_a_negative_view(torch, gpu_engine):
    with pytest.raises(InvalidArguments, match=r"^data: .*negative"):
        Memory(DESC, gpu_engine, torch.ones(DIMS)._neg_view())
