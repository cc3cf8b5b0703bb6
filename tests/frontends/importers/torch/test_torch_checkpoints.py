"""from_torch on checkpoints that hold more than tensors, and on those of PyTorch's dynamic quantization."""

import argparse
import collections
import copyreg
import datetime
import enum
import functools
import os
import pathlib
import pickle
import subprocess
import sys
import zipfile

import numpy as np
import pytest
import torch
from helpers.models.stacks import assert_close, assert_same_bits, module, noise, torch_results
from helpers.optional import needs_release

import rnnl
from rnnl.frontends.importers.torch import checkpoint

X = noise(6, 3, 5)
pytestmark = pytest.mark.filterwarnings("ignore:.* deprecated")
Point = collections.namedtuple("Point", "x y")


class Stage(enum.Enum):
    TRAIN = 1


class Trap:
    def __reduce__(self):
        return os.mkdir, ("sprung",)


class Settings:
    def __init__(self):
        self.trap, self.itself = Trap(), self

    def __setstate__(self, state):
        os.mkdir("sprung")


class Keywords:
    def __getnewargs_ex__(self):
        return (), {"size": 3}


class Options(dict):
    class Nested(list):
        pass


class Labelled(torch.Tensor):
    pass


def extras():
    numbers = [np.float64(0.5), np.arange(3), np.random.get_state(), 1 << 4000, 2j, range(3), b"\xff", bytearray(2)]
    containers = [{1, 2}, frozenset("a"), collections.deque([1, 2]), collections.Counter("aab"), {Stage.TRAIN: 1}]
    objects = [argparse.Namespace(rate=0.1), Settings(), Keywords(), Point(1, 2), pathlib.Path("é"), "long" * 99]
    objects += [datetime.date(2020, 1, 1), functools.partial(eval, "1"), Settings, os.system, Options.Nested([1])]
    torchs = [torch.nn.Linear(2, 2), torch.ones(2).as_subclass(Labelled), torch.eye(2).to_sparse(), torch.device("cpu")]
    return [numbers, containers, objects, torchs, collections.defaultdict(list, a=[1], b=[2])]


@pytest.mark.parametrize(("protocol", "is_zip"), [(2, True), (2, False), (3, True), (4, False), (5, True)])
def test_other_objects_are_passed_over_and_none_of_their_code_runs(tmp_path, monkeypatch, protocol, is_zip):
    monkeypatch.chdir(tmp_path)
    rnn, allowed = module("GRU", 5, 7, 2).bfloat16(), set(torch.serialization.get_safe_globals())
    contents = Options(before=extras(), model=Options(rnn.named_parameters()), after=extras())
    torch.save(contents, "file", pickle_protocol=protocol, _use_new_zipfile_serialization=is_zip)
    assert_close(rnnl.from_torch("file", prefix="model")(X), torch_results(rnn.float(), X))
    assert os.listdir() == ["file"]
    assert set(torch.serialization.get_safe_globals()) == allowed


def test_a_weight_that_only_code_would_make(tmp_path):
    torch.save(module().state_dict() | {"weight_ih_l0": noise(28, 5)}, tmp_path / "file")
    with pytest.raises(rnnl.InvalidArguments, match=r"weight_ih_l0: expected a tensor, .*numpy"):
        rnnl.from_torch(tmp_path / "file")


def test_a_tuple_that_holds_itself(tmp_path):
    ring = ([],)
    ring[0].append(ring)
    torch.save([module().state_dict(), ring], tmp_path / "file")
    assert_close(rnnl.from_torch(tmp_path / "file")(X), torch_results(module(), X))


def test_a_whole_file_that_cannot_be_read_is_not_called_truncated(tmp_path):
    """Pickle takes a registered extension from a cache of real objects."""
    copyreg.add_extension(os.mkdir.__module__, "mkdir", 240)
    try:
        pickle.loads(pickle.dumps(os.mkdir, 2))
        torch.save([module().state_dict(), os.mkdir], tmp_path / "file")
        with pytest.raises(rnnl.InvalidArguments, match="needs pickle's instruction EXT1"):
            rnnl.from_torch(tmp_path / "file")
    finally:
        copyreg.remove_extension(os.mkdir.__module__, "mkdir", 240)


def test_a_checkpoint_needs_no_pytorch(tmp_path):
    torch.save(module().bfloat16().state_dict(), tmp_path / "file")
    code = "import sys; sys.modules['torch'] = None; import rnnl; rnnl.from_torch(sys.argv[1])"
    subprocess.run([sys.executable, "-c", code, tmp_path / "file"], check=True)


@pytest.mark.parametrize("is_zip", [True, False])
def test_tensors_have_the_values_that_pytorch_gives_them(tmp_path, is_zip):
    base = torch.tensor(noise(6, 8))
    labelled = base.clone()
    labelled.note = "an attribute"
    views = [base, base.T, base[2:, 1::3], base[0].expand(3, 8), base[1, 2], base[:0], base._neg_view(), labelled]
    types = [base.to(dtype) for dtype in (torch.float64, torch.float16, torch.bfloat16, torch.int64)]
    types += [base.to(torch.float8_e4m3fn), base.to(torch.float8_e5m2)]
    scales = torch.linspace(0.01, 0.1, 8, dtype=torch.float64)
    integers = [
        torch.quantize_per_tensor(base, 0.03, 100, torch.quint8),
        torch.quantize_per_channel(base, scales, torch.arange(8), 1, torch.qint8),
    ]
    torch.save([*views, *types, *integers], tmp_path / "file", _use_new_zipfile_serialization=is_zip)
    stored, _ = checkpoint.read(tmp_path / "file")
    for ours, theirs in zip(stored, [*views, *types, *map(torch.dequantize, integers)], strict=True):
        np.testing.assert_array_equal(ours.read("tensor"), theirs.float().numpy(force=True))


class View:
    """Pickles as a tensor of any geometry on a storage of 140 floats."""

    def __init__(self, *geometry):
        self.geometry = geometry

    def __reduce__(self):
        rebuild, (storage, _, _, _, *rest) = torch.ones(140).__reduce_ex__(2)
        return rebuild, (storage, *self.geometry, *rest)


@pytest.mark.parametrize("is_zip", [True, False])
def test_a_tensor_stays_within_its_storage(tmp_path, is_zip):
    def load(*geometry):
        weights = module().state_dict() | {"weight_ih_l0": View(*geometry)}
        torch.save(weights, tmp_path / "file", _use_new_zipfile_serialization=is_zip)
        return rnnl.from_torch(tmp_path / "file")

    load(0, (28, 5), (5, 1))
    for offset, strides in [(1, (5, 1)), (-1, (5, 1)), (0, (6, 1)), (139, (-5, -1)), (0, (2**62, 1)), (0, (5,))]:
        with pytest.raises(rnnl.InvalidArguments, match="damaged"):
            load(offset, (28, 5), strides)


def rewrite(path, change):
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(path, "w") as archive:
        for name, data in members.items():
            archive.writestr(name, change(name, data))


@pytest.mark.parametrize(
    ("member", "data"), [("data/0", bytes(8)), ("data.pkl", b"\x80\x02Nr\xff\xff\xff\x00.")], ids=["short", "memo"]
)
def test_a_damaged_member(tmp_path, member, data):
    torch.save(module().state_dict(), tmp_path / "file")
    rewrite(tmp_path / "file", lambda name, old: data if name.endswith(member) else old)
    with pytest.raises(rnnl.InvalidArguments, match="damaged"):
        rnnl.from_torch(tmp_path / "file")


def test_a_file_from_a_big_endian_machine(tmp_path):
    def swapped(name, data):
        if name.endswith("byteorder"):
            return b"big"
        return np.frombuffer(data, "<f4").astype(">f4").tobytes() if "/data/" in name else data

    torch.save(module().state_dict(), tmp_path / "file")
    rewrite(tmp_path / "file", swapped)
    assert_close(rnnl.from_torch(tmp_path / "file")(X), torch_results(module(), X))


@needs_release("torch", (2, 6))
def test_a_file_without_checksums(tmp_path):
    torch.serialization.set_crc32_options(False)
    try:
        torch.save(module().state_dict(), tmp_path / "file")
    finally:
        torch.serialization.set_crc32_options(True)
    assert_close(rnnl.from_torch(tmp_path / "file")(X), torch_results(module(), X))


def test_a_file_that_is_replaced_before_its_tensors_are_read(tmp_path):
    torch.save(torch.ones(3), tmp_path / "file")
    tensor, _ = checkpoint.read(tmp_path / "file")
    torch.save(torch.ones(300), tmp_path / "file")
    with pytest.raises(rnnl.InvalidArguments, match="has changed"):
        tensor.read("tensor")


@pytest.mark.parametrize("is_zip", [True, False])
def test_a_cut_file_with_other_objects(tmp_path, is_zip):
    torch.save([Point(1, 2), module().state_dict()], tmp_path / "file", _use_new_zipfile_serialization=is_zip)
    for size in (os.path.getsize(tmp_path / "file") - 100, 300):
        os.truncate(tmp_path / "file", size)
        with pytest.raises(rnnl.InvalidArguments, match="truncated"):
            rnnl.from_torch(tmp_path / "file")


def quantized(rnn, dtype=torch.qint8):
    return torch.ao.quantization.quantize_dynamic(torch.nn.Sequential(rnn), dtype=dtype)


@pytest.mark.parametrize(
    ("kind", "sizes", "options", "dtype"),
    [
        ("LSTM", (5, 7, 2), {}, torch.qint8),
        ("GRU", (5, 7), {"bidirectional": True}, torch.qint8),
        ("GRU", (5, 5, 6), {"bidirectional": True}, torch.float16),
        ("LSTM", (5, 5, 3), {}, torch.float16),
    ],
)
def test_dynamically_quantized_modules(tmp_path, kind, sizes, options, dtype):
    small = quantized(module(kind, *sizes, **options), dtype)
    torch.save(small.state_dict(), tmp_path / "file")
    got = rnnl.from_torch(small)(X)
    assert_close(got, torch_results(small[0], X), 0.03 if dtype == torch.qint8 else 1e-5)
    for source in (small.state_dict(), tmp_path / "file", torch.jit.trace(small, torch.tensor(X))):
        assert_same_bits(rnnl.from_torch(source)(X), got)


@pytest.mark.parametrize(("kind", "options"), [("GRUCell", {}), ("RNNCell", {"nonlinearity": "relu"})])
def test_dynamically_quantized_cells(tmp_path, kind, options):
    small = quantized(module(kind, **options))
    torch.save(small.state_dict(), tmp_path / "file")
    for model in (rnnl.from_torch(small), rnnl.from_torch(tmp_path / "file", **options)):
        assert_close(model(X[:2])[0][1], small[0](torch.tensor(X[1]), small(torch.tensor(X[0]))), 0.03)


def test_a_quantized_state_dict_that_has_two_readings():
    small = quantized(module("GRU", 5, 5, bidirectional=True))
    assert_close(rnnl.from_torch(small)(X), torch_results(small[0], X), 0.03)
    with pytest.raises(rnnl.Unimplemented, match="two layers or two directions"):
        rnnl.from_torch(small.state_dict())


def test_a_small_change_by_a_hook_on_a_quantized_module():
    small = quantized(module("GRU"))
    small[0].register_forward_hook(lambda *_: None)
    assert_close(rnnl.from_torch(small)(X), torch_results(small[0], X), 0.03)
    small[0].register_forward_hook(lambda _, args, result: (result[0] * 1.01, result[1]))
    with pytest.raises(rnnl.Unimplemented, match="forward hook"):
        rnnl.from_torch(small)
