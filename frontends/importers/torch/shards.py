"""The files of a checkpoint that is cut into shards, in Hugging Face's layout: a JSON index lies beside them."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Iterator
from pathlib import Path, PureWindowsPath
from typing import Any, NamedTuple

from rnnl.base.errors import InvalidArguments
from rnnl.frontends.model import files

# A variant such as "fp16" may stand in several places of these names.
_INDEX_NAME = re.compile(r"[^.].*\.index(\..+)?\.json", re.IGNORECASE)
_WHOLE_NAME = re.compile(r"(\w+_)?model(\.\w+)?\.(safetensors|bin)")
_SHARD_NUMBER = re.compile(r"(?<!\d)(\d{5})-of-(\d{5})(?!\d)")  # "epoch-010-of-050.pt" is a whole checkpoint


class Index(NamedTuple):
    path: Path
    paths: dict[str, Path]  # of the shard of each tensor
    metadata: dict[str, Any]

    @property
    def shards(self) -> list[Path]:
        return sorted(set(self.paths.values()))


def locate(name: str, source: Any) -> Index | Path:
    """The index for a folder, an index or a shard, or else the one file of the checkpoint. All its shards exist.

    ``name`` is that of the argument, for errors.
    """
    if isinstance(source, str | os.PathLike) and os.path.isdir(source):
        source = _checkpoint_in(Path(source))
    path = files.regular_file(name, source)
    index = _index_at(path) if _is_index(path) else _index_listing(path)
    if index is None:
        return path
    _check_complete(index)
    return index


def _checkpoint_in(folder: Path) -> Path:
    indexes = _indexes_in(folder)
    shards = {shard for index in indexes for shard in _parsed(index).shards}
    others = sorted(set(folder.iterdir()) - shards)
    found = indexes + [path for path in others if _WHOLE_NAME.fullmatch(path.name)]
    if len(found) > 1:
        names = ", ".join(path.name for path in found)
        raise InvalidArguments(
            f"the folder {folder} is ambiguous, as it holds several checkpoints: pass one of {names}"
        )
    if found:
        return found[0]
    for path in others:
        _check_not_a_shard(path)
    raise InvalidArguments(
        f"{folder} is a folder with no index of shards, model.safetensors or pytorch_model.bin: pass a regular file"
    )


def _indexes_in(folder: Path) -> list[Path]:
    return sorted(path for path in folder.glob("*") if _INDEX_NAME.fullmatch(path.name))


def _is_index(path: Path) -> bool:
    found = files.identify(path)
    is_model = found in (files.SAFETENSORS, files.CHECKPOINT, files.ONNX)
    return found is files.JSON or (path.suffix.lower() == ".json" and not is_model)


def _names_of(path: Path) -> Iterator[Path]:
    """The path of an existing file, each one that its links lead through, and those that a hub's cache has for it."""
    yield path
    while path.is_symlink():
        path = path.parent / path.readlink()
        yield path
    folder = path.parent.resolve()
    if folder.name == "blobs":
        links = sorted((folder.parent / "snapshots").rglob("*"))
        yield from (link for link in links if link.exists() and link.samefile(path))


def _index_at(path: Path) -> Index:
    """The index in a file, whose shards lie beside that file or beside a link to it."""
    first = _parsed(path)
    readings = map(_parsed, _names_of(path))
    return next((index for index in readings if any(shard.exists() for shard in index.shards)), first)


def _index_listing(path: Path) -> Index | None:
    """The index that lists a file as a shard, or None if the file is no shard."""
    names = list(_names_of(path))
    for name in names:
        found = list(_listing(name))
        if any(index.paths != found[0].paths for index in found):
            indexes = ", ".join(index.path.name for index in found)
            raise InvalidArguments(f"{path} is ambiguous, as it is a shard in several indexes: pass one of {indexes}")
        if found:
            return found[0]
    for name in names:
        _check_not_a_shard(name)
    return None


def _listing(shard: Path) -> Iterator[Index]:
    """The indexes beside a file that list it. A damaged one is an error only if it may be among them."""
    for path in filter(Path.is_file, _indexes_in(shard.parent)):
        try:
            index = _parsed(path)
        except InvalidArguments:
            if _SHARD_NUMBER.search(shard.name) or os.fsencode(f'"{shard.name}"') in path.read_bytes():
                raise
            continue
        if shard in index.shards:
            yield index


def _check_not_a_shard(path: Path) -> None:
    numbers = _SHARD_NUMBER.search(path.name)
    if numbers and int(numbers[2]) > 1:
        raise InvalidArguments(
            f"{path} is shard {int(numbers[1])} of {int(numbers[2])}, but no index beside it lists it: "
            "fetch the checkpoint's .index.json file too"
        )


def _parsed(path: Path) -> Index:
    try:
        contents = json.loads(files.regular_file("index", path).read_bytes())
    except (ValueError, RecursionError) as error:
        what = files.identify(path)
        raise InvalidArguments(f"{path} cannot be read as an index of shards ({error}); it is {what}") from None
    names = contents.get("weight_map") if isinstance(contents, dict) else None
    if not names or not isinstance(names, dict):
        raise InvalidArguments(f"{path} is a JSON text, but no index of shards: it has no weight_map with tensors")
    paths = {tensor: _shard_named(name, path) for tensor, name in names.items()}
    metadata = contents.get("metadata")
    return Index(path, paths, metadata if isinstance(metadata, dict) else {})


def _shard_named(name: Any, index: Path) -> Path:
    """The path of a shard. Only its name must stay in the folder: a hub's cache links to files elsewhere."""
    if not isinstance(name, str) or not name or not name.isprintable():
        raise InvalidArguments(f"{index} is damaged: its weight_map has {name!r} in place of a shard's name")
    spelled = PureWindowsPath(name)  # which knows both kinds of slash, and drives
    if spelled.anchor or ".." in spelled.parts:
        raise InvalidArguments(f"{index} names the shard {name}, which lies outside the index's folder")
    return index.parent.joinpath(*spelled.parts)


def _check_complete(index: Index) -> None:
    shards = index.shards
    for shard in shards:
        if not os.path.exists(shard):
            raise InvalidArguments(f"the shard {shard} is missing, which {index.path.name} lists")
        files.regular_file("shard", shard)
        numbers = _SHARD_NUMBER.search(shard.name)
        if numbers and int(numbers[2]) > len(shards):
            raise InvalidArguments(f"{index.path} is incomplete: it lists {len(shards)} of {int(numbers[2])} shards")
