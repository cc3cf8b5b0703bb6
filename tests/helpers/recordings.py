"""The recordings of other systems, as problems in oneDNN's layout. tests/data/README.md describes the files."""

import json
import os
from pathlib import Path

import numpy as np

from helpers.formats import STATES, Qparams
from helpers.harness import infer, train
from helpers.problems import Problem

ROOT = Path(os.environ.get("RNNL_GOLDEN") or Path(__file__).parents[1] / "data")
BF16, INT8 = ("onednn/bf16_*",), ("onednn/int8_*",)
F32 = ("onednn/f32_*", "tf/bidir_*", "tf/keras2_*", "tf/keras3_*")


def find(patterns):
    return sorted(path for pattern in patterns for path in ROOT.glob(f"{pattern}.npz"))


def load(path):
    """The problem, its data, and the recorded outputs and gradients."""
    with np.load(path) as file:
        meta = json.loads(str(file["meta"]))
        arrays = {name: file[name] for name in meta["inputs"] + meta["outputs"]}
    options = meta["options"]
    if meta["kind"] != "rnn":
        _from_tensorflow(meta, arrays)
    problem = _problem(meta, options, arrays)
    names = problem.inputs() + [f"diff_{name}" for name in problem.outputs()]
    data = {name: arrays[name] for name in names if name in arrays}
    return problem, data, {name: arrays[name] for name in problem.outputs() + problem.gradients() if name in arrays}


def check_int8(path, isa, **options):
    """Integers exactly, and floats within 1e-4."""
    problem, data, recorded = load(path)
    for name, value in infer(problem, isa, data, **options).items():
        assert value.dtype == recorded[name].dtype
        np.testing.assert_allclose(value.astype(np.float64), recorded[name], 0, 1e-4, equal_nan=False, err_msg=name)


def check_bf16(path, isa, **options):
    problem, data, recorded = load(path)
    for results in (infer(problem, isa, data, **options), train(problem, isa, data, **options)):
        for name, value in results.items():
            limit = 0.05 * np.abs(recorded[name]).max() if name.startswith("diff_") else 2e-2
            np.testing.assert_allclose(
                value.astype(np.float64), recorded[name], 0, limit, equal_nan=False, err_msg=name
            )


def _problem(meta, options, arrays):
    steps, batch, channels = arrays["src_layer"].shape
    layers, _, initial, _, hidden = arrays["weights_iter"].shape
    projection = arrays["weights_projection"].shape[-1] if "weights_projection" in arrays else 0
    # Keras repeats the last output at a masked step, but its Bidirectional wrapper writes zeros.
    zeros = options.get("zero_output_for_mask") or meta["direction"].startswith("bidirectional")
    gates = options.get("recurrent_activation")
    return Problem(
        meta["cell"],
        meta["direction"],
        steps=steps,
        batch=batch,
        input=channels,
        hidden=hidden,
        layers=layers,
        projection=projection,
        initial=0 if initial == (projection or hidden) else initial,
        peephole="weights_peephole" in arrays,
        bias="bias" in arrays,
        src_iter="src_iter" in arrays,
        dst_iter="dst_iter" in arrays,
        validity=next((name for name in ("seq_lengths", "mask") if name in arrays), None),
        repeat=meta["kind"] == "keras_layer" and not zeros,
        activation=options.get("activation", "tanh") if meta["cell"] == "vanilla_rnn" else None,
        gate_activation="hard_sigmoid6" if gates == "hard_sigmoid" and meta["system"].startswith("Keras 3") else gates,
        cell_clip=options.get("cell_clip"),
        proj_clip=options.get("proj_clip"),
        alpha=options.get("alpha", 0.0),
        **_int8(options, arrays) if meta.get("dtype") == "int8" else {"data_type": meta.get("dtype", "f32")},
    )


def _int8(options, arrays):
    def scales(name, mask, shape):
        return arrays[name].reshape(shape if options[mask] else ())

    shared = scales("weights_scales", "weights_mask", arrays["weights_iter"].shape[3:])
    weights = {"weights_layer": shared, "weights_iter": shared}
    if "weights_projection" in arrays:
        weights["weights_projection"] = scales("weights_projection_scales", "weights_projection_mask", -1)
    return {
        "data_type": "u8",
        "other_type": tuple(name for name in STATES if name in arrays and arrays[name].dtype == np.float32),
        "qparams": Qparams(options["data_scale"], options["data_shift"], weights),
    }


def _from_tensorflow(meta, arrays):
    if not meta["options"].get("time_major"):
        for name in arrays.keys() & {"src_layer", "dst_layer", "diff_src_layer", "diff_dst_layer", "mask"}:
            arrays[name] = arrays[name].swapaxes(0, 1)
    if meta["options"].get("go_backwards"):  # recorded in processing order
        for name in ("dst_layer", "diff_dst_layer"):
            arrays[name] = arrays[name][::-1]
    if "sequence_length" in arrays:
        arrays["seq_lengths"] = arrays["sequence_length"]
    if meta["kind"] == "keras_layer":
        _keras_gradients(arrays)


def _keras_gradients(arrays):
    """Keras' gate order is oneDNN's, so its weights' gradients only need another shape."""
    for ours, theirs in (("weights_layer", "kernel"), ("weights_iter", "recurrent_kernel"), ("bias", "bias")):
        if ours in arrays:
            keys = [f"diff_{side}keras_{theirs}" for side in ("", "fw_", "bw_")]
            parts = [arrays[key] for key in keys if key in arrays]
            if ours == "bias" and parts[0].ndim == 2:  # LBR GRU: the input side's rows, then the recurrent candidate's
                parts = [np.concatenate([part[0], np.split(part[1], 3)[2]]) for part in parts]
            arrays[f"diff_{ours}"] = np.reshape(parts, arrays[ours].shape)


def assert_as_recorded(results, recorded):
    for name, value in results.items():
        assert value.shape == recorded[name].shape
        atol, rtol = (1e-4, 1e-4) if name.startswith("diff_") else (1e-5, 0)
        np.testing.assert_allclose(value, recorded[name], rtol, atol, equal_nan=False, err_msg=name)
