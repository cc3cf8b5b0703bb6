"""What PyTorch's files hold: a checkpoint or a safetensors file, whole or in shards."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any

from rnnl.base.errors import InvalidArguments
from rnnl.frontends.importers.torch import checkpoint, shards
from rnnl.frontends.model import files

Selection = Callable[[Collection[str]], list[str]]  # from the names of all the tensors to those that are needed


def read(source: Any, select: Selection) -> tuple[Any, list[str]]:
    """The contents, and the names of the pickled classes and functions that were passed over.

    Of shards and of safetensors, the contents are only the selected tensors.
    """
    found = shards.locate("source", source)
    if isinstance(found, Path) and files.safetensors_metadata(found) is None:
        return checkpoint.read(found)
    contents = _TensorFiles()
    if isinstance(found, Path):
        contents.open(found)
    else:
        contents.open_shards(found, select)
    return contents.tensors(select), contents.passed_over


class _TensorFiles:
    """The tensors of some files, by name."""

    def __init__(self) -> None:
        self.passed_over: list[str] = []
        self._paths: dict[str, Path] = {}  # the file of each tensor
        self._metadata: dict[str, Any] = {}
        self._state_dicts: dict[Path, Mapping[str, Any]] = {}  # of the shards that are checkpoints

    def open(self, path: Path) -> set[str]:
        """Returns the names of the tensors that the file stores."""
        metadata = files.safetensors_metadata(path)
        if metadata is None:
            names = self._open_checkpoint(path)
        else:
            names = files.safetensors_names(path)
            self._metadata |= metadata
        for name in names:
            self._paths.setdefault(name, path)
        return set(names)

    def open_shards(self, index: shards.Index, select: Selection) -> None:
        self._paths |= index.paths
        self._metadata |= index.metadata
        # The header of a safetensors file costs little, and may be alone in naming a tied tensor.
        stored = {shard: self.open(shard) for shard in index.shards if files.identify(shard) is not files.CHECKPOINT}
        for name in self._needed(select).values():
            shard = self._paths[name]
            if shard not in stored:
                stored[shard] = self.open(shard)
            if name not in stored[shard]:
                raise InvalidArguments(f"the shard {shard} lacks {name}, which the index {index.path.name} puts there")

    def tensors(self, select: Selection) -> dict[str, Any]:
        needed = self._needed(select)
        stored: dict[str, Any] = {}
        for path in {self._paths[name] for name in needed.values()}:
            names = {name for name in needed.values() if self._paths[name] == path}
            if path in self._state_dicts:
                stored |= {name: self._state_dicts[path][name] for name in names}
            else:
                stored |= files.read_safetensors(path, names.__contains__)
        return {name: stored[stored_name] for name, stored_name in needed.items()}

    def _open_checkpoint(self, path: Path) -> list[str]:
        state_dict, passed_over = checkpoint.read(path)
        if not isinstance(state_dict, Mapping):
            raise InvalidArguments(f"the shard {path} holds no state dict")
        self._state_dicts[path] = state_dict
        self.passed_over += passed_over
        return [name for name in state_dict if isinstance(name, str)]

    def _needed(self, select: Selection) -> dict[str, str]:
        """From each selected name to that under which its tensor is stored.

        Tied tensors are stored once, and the metadata leads from their other names to that one.
        """
        ties = {name: kept for name, kept in self._metadata.items() if isinstance(kept, str) and kept in self._paths}
        stored_names = ties | {name: name for name in self._paths}
        return {name: stored_names[name] for name in select(stored_names)}
