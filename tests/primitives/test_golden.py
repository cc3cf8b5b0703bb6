"""The recordings of oneDNN, TensorFlow and Keras."""

import numpy as np
import pytest
from helpers import formats, oracle, recordings
from helpers.harness import REFERENCE, infer, train
from helpers.recordings import assert_as_recorded

import rnnl

each_recording = pytest.mark.parametrize("path", recordings.find(recordings.F32), ids=lambda path: path.stem)


def test_golden_folder_has_recordings():
    assert recordings.find(recordings.F32), f"none in {recordings.ROOT}"


@each_recording
def test_golden_inference(path, isa):
    problem, data, recorded = recordings.load(path)
    assert_as_recorded(infer(problem, isa, data), recorded)


@each_recording
def test_golden_training(path, isa):
    problem, data, recorded = recordings.load(path)
    assert_as_recorded(train(problem, isa, data), recorded)


@each_recording
def test_golden_on_the_reference(path):
    problem, data, recorded = recordings.load(path)
    assert_as_recorded(infer(problem, REFERENCE, data), recorded)
    assert_as_recorded(train(problem, REFERENCE, data), recorded)


@each_recording
def test_golden_on_the_oracle(path):
    problem, data, recorded = recordings.load(path)
    assert_as_recorded(oracle.train(problem, data), recorded)


each_int8 = pytest.mark.parametrize("path", recordings.find(recordings.INT8), ids=lambda path: path.stem)
each_bf16 = pytest.mark.parametrize("path", recordings.find(recordings.BF16), ids=lambda path: path.stem)


@each_int8
def test_golden_int8(path, int8_isa):
    recordings.check_int8(path, int8_isa)


@each_bf16
def test_golden_bf16(path, bf16_isa):
    recordings.check_bf16(path, bf16_isa)


@each_int8
def test_golden_int8_on_the_reference(path):
    recordings.check_int8(path, REFERENCE)


@each_bf16
def test_golden_bf16_on_the_reference(path):
    recordings.check_bf16(path, REFERENCE)


@each_int8
def test_golden_int8_input_is_quantized_as_by_onednn(path, engine):
    problem, data, _ = recordings.load(path)
    quantized = rnnl.Memory(rnnl.MemoryDesc(data["src_layer"].shape, "u8", "tnc"), engine)
    with np.load(path) as file:
        rnnl.reorder(file["src_layer_f32"], quantized, attr=formats.attributes(problem))
    np.testing.assert_array_equal(quantized.numpy(), data["src_layer"])
