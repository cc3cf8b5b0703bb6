"""The recordings of oneDNN, TensorFlow and Keras."""

import numpy as np
import pytest
from helpers import oracle, recordings
from helpers.harness import REFERENCE, infer, train

each_recording = pytest.mark.parametrize("path", recordings.find(recordings.F32), ids=lambda path: path.stem)


def assert_as_recorded(results, recorded):
    for name, value in results.items():
        assert value.shape == recorded[name].shape
        atol, rtol = (1e-4, 1e-4) if name.startswith("diff_") else (1e-5, 0)
        np.testing.assert_allclose(value, recorded[name], rtol, atol, equal_nan=False, err_msg=name)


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
