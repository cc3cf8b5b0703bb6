"""Reading and writing files: what a file is, safetensors, and a write that is all or nothing."""

from __future__ import annotations

import json
import os
import re
import stat
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from rnnl.base.errors import InvalidArguments, mismatch
from rnnl.descriptors.enums import DataType
from rnnl.engines.memory.buffers import Array, dtype_of
from rnnl.engines.system import forks

_LENGTH_BYTES = 8
_MAX_HEADER_BYTES = 100_000_000  # safetensors' own limit
_HEAD_BYTES = 512


class Format(NamedTuple):
    """A kind of file. It prints as the end of a sentence that starts "the file is"."""

    what: str
    advice: str = ""

    def __str__(self) -> str:
        return ": ".join(filter(None, self))


SAFETENSORS = Format("a safetensors file", "open it with rnnl.load or from_torch")
CHECKPOINT = Format("a PyTorch checkpoint", "import it with from_torch")
ONNX = Format("an ONNX model", "import it with from_onnx")
NPY = Format("a NumPy .npy array")
NPZ = Format("a NumPy .npz archive", "if it holds a state dict, give dict(numpy.load(path)) to from_torch")
JSON = Format("a JSON text")
UNKNOWN = Format("a file of an unknown format")
_TEXT = Format("a text file")
_EMPTY = Format("empty", "if it held a model, that was truncated: it has 0 bytes")
_KERAS = Format("a Keras file", "load it with Keras (keras.models.load_model), and give a layer to rnnl.from_keras")
# Patterns of a file's first bytes. The first that matches counts.
_SIGNATURES = {
    rb"\Z": _EMPTY,
    rb".{4}\0{4}\{": SAFETENSORS,  # its length may start like anything else
    rb"(\x80.{1,10}\x8a\nl\xfc\x9cF\xf9 j\xa8P\x19|L119547037146038801333356L)": CHECKPOINT,  # torch's magic number
    rb"\x80[\x02-\x05][^\0]": Format("a plain pickle", "if you trust it, unpickle it and pass what it holds"),
    rb"\x08\x01\x12": Format("a TensorFlow SavedModel", "give a layer of the Keras model to rnnl.from_keras"),
    rb"\x08[\x02-\x1f][\x12\x1a\x22\x28\x32\x3a\x42]": ONNX,  # the IR version, and the tag of a later field
    rb"\x89HDF\r\n": _KERAS._replace(what="an HDF5 file, as Keras writes"),
    rb"\x93NUMPY": NPY,
    rb"version https://git-lfs": Format("a Git LFS pointer", "fetch the real file with `git lfs pull`"),
    rb"(?i)(\xef\xbb\xbf)?\s*<(!doctype|!--|\?xml|html|head|body)": Format(
        "an HTML or XML page", "if it was downloaded, use the address of the file itself"
    ),
    rb".{4}TFL3": Format("a TensorFlow Lite model", "give a layer of the Keras model to rnnl.from_keras"),
    rb".{4}ORTM": Format("a model in ONNX Runtime's own format", "import the .onnx file that it was made from"),
    rb"\s*[\[{]\s*[\"\[{][^\0]*\Z": JSON,
    rb"[^\0-\x08\x0e-\x1f]+\Z": _TEXT,
    rb"(.{1,3}|.{4}\0{0,4})\Z": SAFETENSORS,  # cut within its length
}


def regular_file(name: str, path: Any, must_exist: bool = True) -> Path:
    """``path``, unless it is a folder, or a pipe or device, which could block a reader and must not be replaced."""
    if not isinstance(path, str | os.PathLike) or "\0" in str(path):
        raise mismatch(name, "a path", repr(path) if isinstance(path, str) else type(path).__name__)
    file = Path(path)
    if (must_exist or file.exists()) and not stat.S_ISREG(file.stat().st_mode):
        raise mismatch(name, "a regular file", repr(str(path)))
    return file


def identify(path: Path) -> Format:
    """What a regular file is, by its contents. One of SAFETENSORS, CHECKPOINT and ONNX may yet be cut short."""
    with path.open("rb") as file:
        head = file.read(_HEAD_BYTES)
    found = next((kind for pattern, kind in _SIGNATURES.items() if re.match(pattern, head, re.DOTALL)), UNKNOWN)
    if found is not SAFETENSORS and head.startswith((b"PK\x03\x04", b"PK\x05\x06")):
        return _identify_zip(path, head)
    return _KERAS if found in (UNKNOWN, _TEXT) and path.suffix.lower() in (".keras", ".h5", ".hdf5") else found


def _identify_zip(path: Path, head: bytes) -> Format:
    try:
        with zipfile.ZipFile(path) as archive:
            names = {name.rpartition("/")[2] for name in archive.namelist()}
    except (zipfile.BadZipFile, ValueError, NotImplementedError):
        return CHECKPOINT if b"/data.pkl" in head else Format("a truncated or damaged zip archive")
    if "archive_format" in names:
        return Format("a program of torch.export", "if you trust it, pass torch.export.load(path).state_dict")
    if "data.pkl" in names:
        return CHECKPOINT
    if {"config.json", "metadata.json"} <= names:
        return _KERAS
    if names and all(name.endswith(".npy") for name in names):
        return NPZ
    return Format("a zip archive", "unpack it first")


def expect_format(path: Path, *formats: Format) -> Format:
    """The file's format if it is among ``formats``. Otherwise the error says what it is, and what to do with it."""
    if (found := identify(path)) in formats:
        return found
    wanted = " or ".join(kind.what for kind in formats if kind is not UNKNOWN)
    raise InvalidArguments(f"{path} is {found._replace(what=f'{found.what}, not {wanted}')}")


def write_atomically(path: Any, data: bytes) -> None:
    target = Path(os.path.realpath(regular_file("path", path, must_exist=False)))
    temporary = target.with_name(f".rnnl-{os.urandom(8).hex()}")
    try:
        with temporary.open("xb") as file:
            if target.exists():
                os.chmod(temporary, stat.S_IMODE(target.stat().st_mode))
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(target)
    except OSError as error:
        raise type(error)(error.errno, error.strerror, str(path)) from None  # which names the user's path
    finally:
        if temporary.exists():
            temporary.chmod(stat.S_IWRITE)  # Windows deletes no read-only file
            temporary.unlink()


def safetensors_metadata(path: Path) -> dict[str, str] | None:
    """The metadata, or None for a file of another format. Unlike the library, it says if a file was cut short."""
    if identify(path) not in (SAFETENSORS, _EMPTY):
        return None
    size = path.stat().st_size
    with path.open("rb") as file:
        length = int.from_bytes(file.read(_LENGTH_BYTES), "little")
        if length > _MAX_HEADER_BYTES:
            return None
        needed = _LENGTH_BYTES + max(length, 2)
        metadata = {}
        if size >= needed:
            try:
                header = json.loads(file.read(length))
                metadata = dict(header.pop("__metadata__", None) or {})
                needed += max([entry["data_offsets"][1] for entry in header.values()], default=0)
            except (ValueError, TypeError, LookupError, RecursionError):
                raise InvalidArguments(f"{path} is damaged: its safetensors header cannot be read") from None
    if size < needed:
        raise InvalidArguments(f"{path} is truncated: it has {size} bytes, and needs at least {needed}")
    return metadata


def safetensors_names(path: Path) -> list[str]:
    names: list[str] = []
    read_safetensors(path, names.append)  # which wants none of the tensors
    return names


def read_safetensors(path: Path, wanted: Callable[[str], object]) -> dict[str, Array]:
    safetensors = forks.imported("safetensors")
    try:
        with safetensors.safe_open(path, "np") as file:
            names = list(filter(wanted, file.keys()))
            if any(file.get_slice(name).get_dtype() == "BF16" for name in names):
                dtype_of(DataType.bf16)  # which teaches NumPy the type's name, by a slow import
            return {name: file.get_tensor(name) for name in names}
    except (safetensors.SafetensorError, TypeError, AttributeError) as error:
        raise InvalidArguments(f"{path} is damaged, or holds a type that NumPy lacks: {error}") from None
