"""keras.layers.RNN with a cell of the user's, against stock Keras on the same back end."""

import importlib

import pytest
from keras_runs import assert_passes_on


def compare(name):
    getattr(importlib.import_module("keras_own_cells"), name)()


@pytest.mark.parametrize("back_end", ["jax", "torch"])
@pytest.mark.parametrize("comparison", ["compare_results", "compare_fallbacks"])
def test_own_cells(back_end, comparison, tmp_path):
    assert_passes_on(back_end, tmp_path, compare, comparison)
