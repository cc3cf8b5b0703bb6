"""When ``enable`` takes effect, and what it leaves in the import system."""

import importlib
import importlib.util
import sys
import warnings
from importlib.machinery import SourceFileLoader

import pytest
from helpers.processes import assert_passes_alone

import rnnl
from rnnl.frontends.shared.usage import Row, Usage


def enable_then_import(first):
    finders = list(sys.meta_path)
    with rnnl.enable():
        assert len(sys.meta_path) == len(finders) + 3  # one for each framework
    assert sys.meta_path == finders
    rnnl.enable("torch")
    assert importlib.util.find_spec("torch").loader.get_filename("torch")
    assert "torch" not in sys.modules and not rnnl.usage()
    importlib.import_module(first)
    torch = sys.modules["torch"]
    assert type(torch.__loader__) is SourceFileLoader and torch.__spec__.loader is torch.__loader__
    assert not any(type(finder).__module__.startswith("rnnl") for finder in sys.meta_path)
    torch.nn.GRU(5, 7)(torch.ones(4, 3, 5))
    assert rnnl.usage() == [("torch", "GRU 5 -> 7", 1, None)]


@pytest.mark.parametrize("first", ["torch.nn", "rnnl.frontends.torch"])
def test_enable_waits_for_the_import(first):
    pytest.importorskip("torch")
    assert_passes_alone(enable_then_import, first)


def import_an_old_release(folder):
    sys.path.insert(0, folder)
    rnnl.enable()
    with warnings.catch_warnings(record=True) as caught:
        importlib.import_module("torch")
        rnnl.enable()
    (warning,) = caught
    assert "rnnl leaves torch as it is" in str(warning.message) and "2.5 or later" in str(warning.message)
    rnnl.disable()


def test_an_old_release_gets_one_warning(tmp_path):
    (tmp_path / "torch.py").write_text("__version__ = '2.4.1'")
    assert_passes_alone(import_an_old_release, str(tmp_path))


@pytest.mark.parametrize("switch", [rnnl.enable, rnnl.disable])
@pytest.mark.parametrize("name", ["pytorch", ["torch"], None])
def test_an_unknown_name_changes_nothing(switch, name):
    with pytest.raises(rnnl.InvalidArguments, match="any of 'torch'"):
        switch("torch", name)
    assert not any(type(finder).__module__.startswith("rnnl") for finder in sys.meta_path)
    assert "lstm" not in vars(sys.modules.get("torch._VF", sys))


def test_usage_prints_as_a_table():
    rows = Usage([Row("torch", "LSTM 80 -> 256", 1200, None), Row("torch", "GRU 5 -> 7", 3, "float64")])
    assert str(rows).splitlines() == [
        "framework  what            calls  on rnnl",
        "torch      LSTM 80 -> 256   1200  yes",
        "torch      GRU 5 -> 7          3  no: float64",
    ]
    assert "no recurrent layer" in str(Usage())
