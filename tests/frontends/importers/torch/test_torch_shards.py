"""from_torch and the command line on checkpoints in shards, and on tensors that a file stores once."""

import json
import os
import sys
import tracemalloc
import zipfile
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from helpers.models.stacks import assert_close, module, noise, torch_results

import rnnl
from rnnl.__main__ import main

X = noise(6, 3, 5)
INDEX = "model.safetensors.index.json"


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def gru():
    return module("GRU", 5, 7, bidirectional=True)


def sharded(gru, pattern="model-{}.safetensors", index=INDEX, folder="net"):
    """Each direction has a shard, and so could pass for the whole. The third has no recurrent weight."""
    tensors = {f"rnn.{name}": tensor for name, tensor in gru.state_dict().items()}
    parts = [{name: it for name, it in tensors.items() if name.endswith("reverse") == back} for back in (False, True)]
    parts[0]["embedding"] = torch.zeros(2**20)
    parts.append({"head.weight": torch.zeros(2**20)})
    os.makedirs(folder, exist_ok=True)
    paths, homes = [Path(folder, index)], {}
    for number, part in enumerate(parts, 1):
        paths.append(Path(folder, pattern.format(f"{number:05}-of-00003")))
        save = safetensors.torch.save_file if pattern.endswith("safetensors") else torch.save
        save(part, paths[-1])
        homes |= dict.fromkeys(part, paths[-1].name)
    paths[0].write_text(json.dumps({"metadata": {"total_size": 1}, "weight_map": homes}))
    return paths


def check(source, rnn, **options):
    assert_close(rnnl.from_torch(source, **options)(X), torch_results(rnn, X))


def refused(source, message):
    with pytest.raises(rnnl.InvalidArguments, match=message):
        rnnl.from_torch(source)


def change_index(path, change):
    contents = json.loads(path.read_text())
    path.write_text(json.dumps(contents | {"weight_map": change(contents["weight_map"])}))


@pytest.mark.parametrize(
    ("pattern", "index"),
    [
        ("model-{}.safetensors", INDEX),
        ("pytorch_model-{}.bin", "pytorch_model.bin.index.json"),
        ("model.fp16-{}.safetensors", "model.safetensors.index.fp16.json"),
        ("model-{}.fp16.bin", "model.bin.fp16.index.json"),
        ("part {0[4]}.pt", "parts.index.json"),
    ],
)
def test_the_index_the_folder_or_any_shard(gru, pattern, index):
    paths = sharded(gru, pattern, index)
    torch.save({"rate": 0.1}, "net/training_args.bin")
    Path("net/config.json").write_text("{}")
    for source in ("net", *paths):
        check(source, gru)


def test_a_hubs_cache_and_other_links(gru):
    os.mkdir("blobs")
    paths = sharded(gru, folder="snapshots/main")
    for number, path in enumerate(paths):
        path.rename(f"blobs/{number}")
        path.symlink_to(f"../../blobs/{number}")
    Path("best").symlink_to(paths[1])
    Path("contents").symlink_to(paths[0])
    for source in ("snapshots/main", "best", "contents", *paths, *map(Path.resolve, paths)):
        check(source, gru)


def test_a_folder_with_one_file_or_with_several_checkpoints(gru):
    os.mkdir("net")
    refused("net", "a folder with no index")
    torch.save(gru.state_dict(), "net/pytorch_model.bin")
    check("net", gru)
    sharded(gru)
    refused("net", f"ambiguous.*{INDEX}, pytorch_model.bin")
    other = module("GRU", 5, 4, bidirectional=True)
    paths = sharded(other, "model.fp16-{}.safetensors", "model.safetensors.index.fp16.json")
    check(paths[1], other)
    check("net/pytorch_model.bin", gru)


@pytest.mark.parametrize("name", ["epoch-010-of-050.pt", "fold-001-of-005.pt", "step-000100-of-000500.pt"])
def test_a_whole_checkpoint_with_numbers_in_its_name(gru, name):
    torch.save(gru.state_dict(), name)
    check(name, gru)


def test_what_is_missing_is_named(gru):
    index, first, second, third = sharded(gru)
    third.unlink()
    for source in ("net", index, first):
        refused(source, f"{third.name} is missing")
    change_index(index, lambda homes: {name: home for name, home in homes.items() if home != third.name})
    refused(first, "lists 2 of 3 shards")
    index.unlink()
    for source in ("net", first):
        refused(source, "shard 1 of 3, but no index")
    sharded(gru)
    change_index(index, lambda homes: homes | {"rnn.weight_hh_l0": second.name})
    refused(index, f"{second.name} lacks rnn.weight_hh_l0")
    os.truncate(second, 500)
    refused(first, f"{second.name} is truncated")


@pytest.mark.parametrize("name", ["../outside.bin", "a/../../outside.bin", "..\\outside.bin", "{}/outside.bin", "C:x"])
def test_an_index_does_not_lead_outside_its_folder(gru, tmp_path, name):
    index, *_ = sharded(gru)
    torch.save(gru.state_dict(), "outside.bin")
    change_index(index, lambda homes: dict.fromkeys(homes, name.format(tmp_path)))
    refused(index, "outside the index's folder")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"weight_map": {"a": "mod', "cannot be read as an index"),
        ("version https://git-lfs.github.com/spec/v1\n", "Git LFS"),
        ("[" * 100_000, "cannot be read as an index"),
        ('{"weight_map": []}', "no weight_map"),
        ('{"weight_map": {"a": 1}}', "1 in place of a shard's name"),
    ],
    ids=lambda text: text[:20],
)
def test_a_damaged_index_stops_its_shards_and_no_other_file(gru, text, message):
    index, first, *_ = sharded(gru)
    index.write_text(text)
    for source in ("net", index, first):
        refused(source, message)
    torch.save(gru.state_dict(), "net/fold-1-of-5.pt")
    check("net/fold-1-of-5.pt", gru)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_an_index_that_windows_has_saved(gru, encoding):
    index, *_ = sharded(gru)
    index.write_text(json.dumps(json.loads(index.read_text()), indent=2), encoding, newline="\r\n")
    check(index, gru)


@pytest.mark.parametrize("pattern", ["model-{}.safetensors", "model-{}.bin"])
def test_only_the_recurrent_tensors_are_read(gru, pattern):
    index, *_ = sharded(gru, pattern)
    rnnl.from_torch(index)
    tracemalloc.start()
    try:
        rnnl.from_torch(index)
        assert tracemalloc.get_traced_memory()[1] < 2**20
    finally:
        tracemalloc.stop()


def test_only_the_needed_checkpoints_are_loaded_and_those_may_be_compressed(gru):
    index, _, second, third = sharded(gru, "model-{}.bin")
    with zipfile.ZipFile(second) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(second, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in members.items():
            archive.writestr(name, data)
    os.truncate(third, 500)
    check(index, gru)


def tied():
    lstm = module("LSTM", 5, 7, 3)
    for name in ("weight_ih", "weight_hh", "bias_ih", "bias_hh"):
        setattr(lstm, f"{name}_l2", getattr(lstm, f"{name}_l1"))
    return lstm


def test_tied_tensors():
    lstm = tied()
    net = torch.nn.ModuleDict({"tagger": lstm, "a": torch.nn.Embedding(28, 5)})
    net.a.weight = lstm.weight_ih_l0  # which is then stored outside the module
    safetensors.torch.save_model(net, "net.safetensors", {"format": "pt", "tagger.note": "best"})
    check("net.safetensors", lstm)
    safetensors.torch.save_model(torch.nn.ModuleDict({"left": lstm, "right": lstm}), "twins.safetensors")
    check("twins.safetensors", lstm, prefix="right")


def test_tied_tensors_that_an_index_names():
    lstm = tied()
    stored = {name: tensor for name, tensor in lstm.state_dict().items() if not name.endswith("l2")}
    for name, tensor in stored.items():
        safetensors.torch.save_file({name: tensor}, name)
    ties = {name.replace("l1", "l2"): name for name in stored if name.endswith("l1")}
    Path(INDEX).write_text(json.dumps({"metadata": ties, "weight_map": {name: name for name in stored}}))
    check(INDEX, lstm)


def test_the_command_line(gru, monkeypatch, capsys):
    def command(*words):
        monkeypatch.setattr(sys, "argv", ["rnnl", *map(str, words)])
        return main(), "".join(capsys.readouterr())

    index, first, second, _ = sharded(gru)
    np.save("x.npy", X)
    for source in ("net", index, first):
        assert "bidirectional" in command("inspect", source)[1]
        assert command("run", source, "x.npy", "y.npy")[0] == 0
        assert_close(np.load("y.npy"), torch_results(gru, X)[0])
        for output in (index, second):
            status, text = command("convert", source, output)
            assert (status, "would replace" in text) == (1, True)
