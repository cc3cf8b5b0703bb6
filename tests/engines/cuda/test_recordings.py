"""The recordings of oneDNN, TensorFlow and Keras, through the GPU engine."""

import pytest
from helpers import recordings
from helpers.harness import infer, train
from helpers.recordings import assert_as_recorded

pytestmark = pytest.mark.usefixtures("gpu_engine")
TRAINED_TWICE = recordings.find(recordings.F32)[::5]  # a sample, as the persistent kernel is compiled for each width


def each(patterns):
    return pytest.mark.parametrize("path", recordings.find(patterns), ids=lambda path: path.stem)


def test_golden_gpu_has_recordings_of_each_type():
    assert all(map(recordings.find, (recordings.F32, recordings.BF16, recordings.INT8))), recordings.ROOT


@each(recordings.F32)
def test_golden_gpu_f32(path):
    problem, data, recorded = recordings.load(path)
    assert_as_recorded(train(problem, "steps", data, engine="gpu"), recorded)
    best = "persistent" if max(problem.initial, problem.hidden, problem.state) <= 128 else "steps"
    assert_as_recorded(infer(problem, best, data, engine="gpu"), recorded)
    if path in TRAINED_TWICE:
        assert_as_recorded(train(problem, best, data, engine="gpu"), recorded)


@each(recordings.BF16)
def test_golden_gpu_bf16(path):
    for kernels in ("steps", "persistent"):
        recordings.check_bf16(path, kernels, engine="gpu")


@each(recordings.INT8)
def test_golden_gpu_int8(path):
    recordings.check_int8(path, "steps", engine="gpu")
