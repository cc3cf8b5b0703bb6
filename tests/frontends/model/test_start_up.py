"""What a process that only loads and runs a model has to import."""

import json
import subprocess
import sys

import numpy as np
import pytest
from helpers.models.stacks import assert_close, module, noise

import rnnl

X = noise(130, 2, 5)
PROGRAM = """
import json, sys, numpy as np, rnnl
y, _ = rnnl.load("model")(np.load("x.npy"), lengths=[130, 130])
np.save("y.npy", y.astype(np.float32))
print(json.dumps("ml_dtypes" in sys.modules))
"""


@pytest.mark.parametrize("precision", ["f32", "f16", "int8", "bf16"])
def test_only_a_model_in_bf16_imports_ml_dtypes(tmp_path, precision):
    """That import can take ten times as long as the rest of ``load``."""
    model = rnnl.from_torch(module())
    model = rnnl.quantize(model, [X]) if precision == "int8" else model.astype(precision)
    wanted, _ = model(X, lengths=[130, 130])
    model.save(tmp_path / "model")
    np.save(tmp_path / "x.npy", X)
    assert json.loads(subprocess.check_output([sys.executable, "-c", PROGRAM], cwd=tmp_path)) == (precision == "bf16")
    assert_close(np.load(tmp_path / "y.npy"), wanted.astype(np.float32))
