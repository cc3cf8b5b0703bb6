"""Exports for other processors, under QEMU. scripts/check-arm builds the tools, and names their folder."""

import os
from pathlib import Path

import numpy as np
import pytest
from helpers.exports import heard, listener, speaker

TOOLS = Path(os.environ.get("RNNL_EMULATORS", ""))
pytestmark = pytest.mark.skipif("RNNL_EMULATORS" not in os.environ, reason="scripts/check-arm runs it")
ARM = ["neon", "neon_dot", "neon_i8mm", "neon_bf16"]


def assert_hears(model, x, command, isa, is_int8):
    state, said = heard(command, x)
    wanted = model(x)[1][0][-1, 0]
    assert said == f"ran on {isa}"
    # Another rounding of a sum may move a quantized value by one.
    assert np.linalg.norm(state - wanted) <= (1e-2 if is_int8 else 1e-5) * np.linalg.norm(wanted)


@pytest.mark.parametrize("is_int8", [False, True])
def test_one_arm_object_picks_each_processors_best_set(is_int8, tmp_path):
    model, x = speaker(is_int8)
    model.export(tmp_path / "speaker", targets=ARM)
    program = listener(tmp_path, TOOLS / "cc")
    for processor, isa in (("cortex-a72", "neon"), ("neoverse-n1", "neon_dot"), ("max", "neon_i8mm")):
        assert_hears(model, x[:30], [TOOLS / "qemu", "-cpu", processor, program], isa if is_int8 else "neon", is_int8)


def test_an_older_x86_gets_its_own_set_or_a_status(tmp_path):
    model, x = speaker(True)
    model.export(tmp_path / "speaker")
    program = listener(tmp_path, "cc", "-static")
    assert_hears(model, x[:30], [TOOLS / "qemu-x86", "-cpu", "max", program], "avx2", True)
    state, said = heard([TOOLS / "qemu-x86", "-cpu", "Nehalem", program], x)
    assert not state.size and "none of the instruction sets" in said
