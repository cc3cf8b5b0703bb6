"""What a file is, as every reader says it."""

import bz2
import gzip
import io
import lzma
import pickle
import tarfile
import zipfile

import numpy as np
import pytest
import safetensors.numpy
import torch
from helpers.models.stacks import module, noise

import rnnl
from rnnl.frontends.model import files

WEIGHTS = {name: tensor.numpy() for name, tensor in module().state_dict().items()}


def written(write):
    file = io.BytesIO()
    write(file)
    return file.getvalue()


def zipped(*names):
    def write(file):
        with zipfile.ZipFile(file, "w") as archive:
            for name in names:
                archive.writestr(name, "{}")

    return written(write)


def tarred(file):
    with tarfile.open(fileobj=file, mode="w") as archive:
        archive.addfile(tarfile.TarInfo("model.onnx"))


FOREIGN = {
    "Git LFS pointer": f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 12\n".encode(),
    ".npz": written(lambda file: np.savez_compressed(file, **WEIGHTS)),
    ".npy": written(lambda file: np.save(file, noise(3))),
    "HDF5": b"\x89HDF\r\n\x1a\n" + bytes(90),
    "Keras": zipped("metadata.json", "config.json", "model.weights.h5"),
    "HTML": b"\xef\xbb\xbf\n<!DOCTYPE html><title>Sign in</title>",
    "JSON": b'{\n "error": "not found"}',
    "text": b"404",
    "plain pickle": pickle.dumps(WEIGHTS),
    "zip archive": zipped("folder/model.pt"),
    "TensorFlow Lite": b"\x1c\0\0\0TFL3" + bytes(20),
    "unknown format": noise(100).tobytes(),
}

ARCHIVES = [written(tarred), gzip.compress(b"model"), bz2.compress(b"model"), lzma.compress(b"model")]
UNNAMED = [("unknown format", archive) for archive in ARCHIVES] + [("text", b"/annex/objects/SHA256E-s12--00.onnx\n")]


@pytest.mark.parametrize("read", [rnnl.from_onnx, rnnl.from_torch, rnnl.load])
def test_a_whole_file_is_called_what_it_is(tmp_path, read):
    for what, contents in [*FOREIGN.items(), *UNNAMED]:
        (tmp_path / "model").write_bytes(contents)
        with pytest.raises(rnnl.InvalidArguments) as caught:
            read(tmp_path / "model")
        message = str(caught.value).replace(str(tmp_path), "")
        assert what in message
        assert "truncated" not in message


@pytest.mark.parametrize("protocol", [1, 2, 4])
@pytest.mark.parametrize("as_zip", [False, True])
def test_every_checkpoint_is_known_as_one(tmp_path, protocol, as_zip):
    torch.save(module().state_dict(), tmp_path / "m", pickle_protocol=protocol, _use_new_zipfile_serialization=as_zip)
    with pytest.raises(rnnl.InvalidArguments, match="a PyTorch checkpoint, not an ONNX model: import it with from_t"):
        rnnl.from_onnx(tmp_path / "m")


def test_the_length_of_a_safetensors_header_is_no_signature(tmp_path):
    """Some of these start as a pickle or an ONNX model does."""
    starts = set()
    for length in range(0, 1024, 8):
        safetensors.numpy.save_file({"w": noise(1)}, tmp_path / "m.H5", {"note": "x" * length})
        assert files.identify(tmp_path / "m.H5") is files.SAFETENSORS
        starts.add((tmp_path / "m.H5").read_bytes()[:2])
    assert {b"\x80\x02", b"\x08\x03"} <= starts


def test_empty_and_cut_files(tmp_path):
    for contents, message in ((b"", "is empty"), (FOREIGN[".npz"][:-30], "truncated or damaged zip archive")):
        (tmp_path / "m").write_bytes(contents)
        with pytest.raises(rnnl.InvalidArguments, match=message):
            rnnl.from_onnx(tmp_path / "m")
