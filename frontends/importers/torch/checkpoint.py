"""Reads a checkpoint with PyTorch's ``weights_only`` loader, passing over all but tensors and containers."""

from __future__ import annotations

import contextlib
import io
import pickle
import re
import shutil
import uuid
import warnings
import zipfile
from pathlib import Path
from typing import IO, Any

from rnnl.base.errors import InvalidArguments, Unimplemented
from rnnl.frontends.importers.torch.pickles import Rewriter, StandIn
from rnnl.frontends.model import files
from rnnl.frontends.shared.packages import require, require_release

_OLD_FORMAT_PICKLES = 5  # a magic number, a version, the machine, the object and its storages' names; then their data
_TENSOR_PARTS = re.compile(
    r"collections\.OrderedDict|torch\.Size|torch\.(cuda\.|storage\.)?[A-Z]\w+Storage|torch\._utils\._rebuild_"
    r"(tensor(_v[23])?|qtensor|parameter(_with_state)?|device_tensor_from_cpu_tensor)"
)


def read(path: Path, *, mapped: bool = False) -> tuple[Any, list[str]]:
    """What the file holds, and the names of the classes and functions that stand-ins have replaced.

    With ``mapped``, a tensor takes no memory until it is used, if the file's format allows that.
    """
    files.expect_format(path, files.CHECKPOINT, files.SAFETENSORS, files.UNKNOWN)  # others need no PyTorch to be named
    torch = require("torch", f"reading {path}, which is not a safetensors file,")
    files.expect_format(path, files.CHECKPOINT, files.SAFETENSORS)
    # Before that, a crafted file could run code in spite of weights_only (CVE-2025-32434 and CVE-2026-24747).
    require_release(torch, (2, 10), f"reading {path} safely", "; if you trust the file, pass torch.load(path)")

    def load(file: IO[bytes] | Path) -> Any:
        with warnings.catch_warnings(action="ignore"):
            return torch.load(file, map_location="cpu", weights_only=True, mmap=isinstance(file, Path))

    def keeps(name: str) -> bool:
        member = vars(torch).get(name.removeprefix("torch.")) if name.startswith("torch.") else None
        return isinstance(member, torch.dtype | torch.qscheme) or bool(_TENSOR_PARTS.fullmatch(name))

    name = f"rnnl.stand_in_{uuid.uuid4().hex}"  # of this call alone, so that no other thread withdraws or meets it
    with path.open("rb") as file:
        try:
            with contextlib.suppress(pickle.UnpicklingError):  # most files need no copy
                return load(path if mapped and _can_be_mapped(path) else file), []
            rewriter = Rewriter(name, keeps)
            with torch.serialization.safe_globals([(StandIn, name)]):
                return load(_rewritten(file, rewriter)), list(rewriter.replaced)
        except Exception as error:  # the unpickler raises whatever the bytes lead it to
            if "TorchScript" in str(error):
                cause = "is TorchScript, which is code; if you trust it, pass torch.jit.load(path)"
            elif isinstance(error, Unimplemented):
                cause = f"needs {error}, which cannot be read safely; save the state_dict() alone, in protocol 2"
            else:
                cause = "is truncated, or is a damaged PyTorch checkpoint"
            raise InvalidArguments(f"{path} {cause}") from error


def _can_be_mapped(path: Path) -> bool:
    """PyTorch would take the bytes of a compressed member for its values."""
    if path.suffix == ".safetensors" or not zipfile.is_zipfile(path):  # PyTorch goes by that suffix of a path
        return False
    with zipfile.ZipFile(path) as archive:
        return all(member.compress_type == zipfile.ZIP_STORED for member in archive.infolist())


def _rewritten(file: IO[bytes], rewriter: Rewriter) -> io.BytesIO:
    copy = io.BytesIO()
    file.seek(0)
    if file.read(2) == b"PK":
        with zipfile.ZipFile(file) as source, zipfile.ZipFile(copy, "w") as target:
            for name in source.namelist():
                with source.open(name) as old, target.open(name, "w", force_zip64=True) as new:
                    if name.partition("/")[2] == "data.pkl":
                        new.write(rewriter.rewrite(io.BytesIO(old.read())))
                    else:
                        shutil.copyfileobj(old, new)
    else:
        file.seek(0)
        for _ in range(_OLD_FORMAT_PICKLES):
            copy.write(rewriter.rewrite(file))
        shutil.copyfileobj(file, copy)
    copy.seek(0)
    return copy
