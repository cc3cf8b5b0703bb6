"""save and load."""

import json
import os
from functools import reduce
from operator import getitem, setitem

import numpy as np
import pytest
import safetensors.numpy
from helpers.models.stacks import assert_same_bits, distance, module, noise
from helpers.paths import DATA
from helpers.processes import needs_posix

import rnnl
from rnnl.frontends.model import storage

KEPT = DATA / "models"
X = noise(6, 3, 5)


@pytest.fixture
def model():
    return rnnl.from_torch(module("LSTM", 5, 7, 2, bidirectional=True, proj_size=4))


@pytest.fixture
def path(model, tmp_path):
    model.save(tmp_path / "model")
    return tmp_path / "model"


def rewrite(path, change):
    with safetensors.safe_open(path, "np") as file:
        description = json.loads(file.metadata()["rnnl"])
    arrays = safetensors.numpy.load(path.read_bytes())
    change(description, arrays)
    description["crc32"] = storage._checksum(arrays)
    safetensors.numpy.save_file(arrays, path, {"rnnl": json.dumps(description)})


@pytest.mark.parametrize("precision", ["f32", "bf16", "f16", "int8"])
def test_a_loaded_model_gives_the_same_bits_and_the_same_file(model, path, precision, tmp_path):
    model = rnnl.quantize(model, [X]) if precision == "int8" else model.astype(precision)
    model.save(path)
    loaded = rnnl.load(str(path))
    loaded.save(tmp_path / "again")
    assert path.read_bytes() == (tmp_path / "again").read_bytes()
    os.truncate(path, 0)  # nothing is read later
    assert_same_bits(loaded(X), model(X))
    assert (repr(loaded), loaded.report) == (repr(model), model.report)


@pytest.mark.parametrize("version", range(1, storage.VERSION + 1))
@pytest.mark.parametrize(("precision", "tolerance"), [("f32", 1e-5), ("bf16", 2e-2), ("int8", 2e-2)])
def test_a_file_of_every_version_opens_on_every_instruction_set(version, precision, tolerance, isa):
    with np.load(KEPT / "pytorch.npz") as kept:
        y, _ = rnnl.load(KEPT / f"v{version}_{precision}.safetensors")(kept["x"])
        assert distance(y, kept["y"]) < tolerance


def test_a_file_cut_anywhere_is_called_truncated(path):
    size = path.stat().st_size
    for length in (size - 1, size // 2, 200, 9, 8, 3, 0):
        os.truncate(path, length)
        with pytest.raises(rnnl.Error, match=f"truncated: it has {length} bytes"):
            rnnl.load(path)


@needs_posix
def test_foreign_newer_and_altered_files(path, tmp_path):
    safetensors.numpy.save_file({"w": X}, tmp_path / "other")
    (tmp_path / "flipped").write_bytes(path.read_bytes()[:-1] + b"\x7f")
    (tmp_path / "garbled").write_bytes(path.read_bytes().replace(b'"shape"', b'"shape:'))
    rewrite(path, lambda description, _: description.update(version=3, layers=None))
    (tmp_path / "model.H5").write_bytes(b"\x89HDF\r\n\x1a\n" + bytes(100))
    np.savez(tmp_path / "arrays.npz", x=X)
    os.mkfifo(tmp_path / "pipe")
    for file, message in [
        (tmp_path / "other", "not an rnnl model, but a safetensors file of another program"),
        (__file__, "not an rnnl model, but not a safetensors file .* a text file"),
        (tmp_path / "model.H5", "HDF5.*load_model"),
        (tmp_path / "arrays.npz", "NumPy .npz"),
        (path, "newer format, version 3"),
        (tmp_path / "flipped", "damaged: .* checksum"),
        (tmp_path / "garbled", "damaged: .* header"),
        (tmp_path / "pipe", "a regular file"),
        (tmp_path, "a regular file"),
        (3, "a path"),
    ]:
        with pytest.raises(rnnl.Error, match=message):
            rnnl.load(file)
    with pytest.raises(FileNotFoundError):
        rnnl.load(tmp_path / "absent")


@pytest.mark.parametrize(
    "change",
    [
        lambda description, _: description.pop("layers"),
        lambda description, _: description["layers"].pop(),
        lambda description, _: description.update(finish="twist"),
        lambda description, _: description.update(version="1"),
        lambda description, _: description.update(required=["luck"]),
        lambda description, _: description.update(required=[["state"]]),
        lambda description, _: description.pop("required"),
        lambda description, _: description.update(version=0),
        lambda description, _: description["layers"][0].update(cell="gru"),
        lambda description, _: description["layers"][0].update(options=[{"bias": None}] * 2),
        lambda description, _: description["layers"][1].update(direction="left2right"),
        lambda description, _: description["layers"][0].update(options=[{"clip": -1}] * 2),
        lambda description, _: description["layers"][0].update(options=[]),
        lambda _, arrays: arrays.pop("1.weights.weights_iter"),
        lambda _, arrays: arrays.update({"0.weights.bias": X}),
        lambda _, arrays: arrays.update({"0.initial.src_iter": X}),
        lambda _, arrays: arrays.update({"0.scales.weights_iter": X}),
    ],
)
def test_a_file_that_contradicts_itself_is_called_damaged(path, change):
    rewrite(path, change)
    with pytest.raises(rnnl.InvalidArguments, match="damaged"):
        rnnl.load(path)


def fields(value, way=()):
    """The way to each part of a JSON value, and the part."""
    for key, part in value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ():
        yield (*way, key), part
        yield from fields(part, (*way, key))


def test_a_field_of_another_kind_or_an_untrue_report_is_called_damaged(model, path):
    rnnl.quantize(model, [X]).save(path)
    whole, edits = path.read_bytes(), []
    rewrite(path, lambda description, _: edits.extend(fields(description)))
    edits = [
        (way, other)
        for way, value in edits
        for other in ("small", "", True, [], {}, None)
        if type(other) is not type(value) and way != ("crc32",) and (way, other) != (("report",), None)
    ]
    edits += [(("report", "error"), value) for value in (-1, np.nan, 10**400, 0.5)]
    edits += [(("report", "int8_share"), 2), (("report", "layers"), []), (("report",), {})]
    edits += [(("report", "layers", 0, "precision", "weights_iter"), "f32")]
    for way, other in edits:
        path.write_bytes(whole)
        rewrite(path, lambda it, _, way=way, other=other: setitem(reduce(getitem, way[:-1], it), way[-1], other))
        with pytest.raises(rnnl.InvalidArguments, match="damaged"):
            rnnl.load(path)


def test_a_failed_save_leaves_the_old_file_and_nothing_else(model, path, monkeypatch):
    def full(descriptor):
        raise OSError(28, "No space left on device")

    old = path.read_bytes()
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match=r"No space left.*model"):
        model.astype("f16").save(path)
    assert path.read_bytes() == old
    assert os.listdir(path.parent) == ["model"]


@needs_posix
def test_saving_keeps_links_modes_and_pipes(model, path, tmp_path):
    path.chmod(0o600)
    (tmp_path / "link").symlink_to(path)
    model.astype("f16").save(tmp_path / "link")
    assert (rnnl.load(path).data_type, path.stat().st_mode & 0o777) == ("f16", 0o600)
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(rnnl.InvalidArguments, match="a regular file"):
        model.save(tmp_path / "pipe")
