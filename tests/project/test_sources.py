"""Tools such as inspect, IPython's ?? and editors find the source of what is public."""

import importlib
import inspect

import pytest


@pytest.mark.parametrize(
    ("package", "needs"),
    [
        ("rnnl", "numpy"),
        ("rnnl.frontends.tf", "numpy"),
        ("rnnl.frontends.torch", "torch"),
        ("rnnl.frontends.onnx", "onnx"),
    ],
)
def test_inspect_finds_the_source_of_every_public_class(package, needs):
    pytest.importorskip(needs)
    module = importlib.import_module(package)
    classes = [value for name in module.__all__ if inspect.isclass(value := getattr(module, name))]
    assert classes
    for cls in classes:
        assert f"class {cls.__name__}" in inspect.getsource(cls)
