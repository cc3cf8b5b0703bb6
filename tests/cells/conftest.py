import pytest

from rnnl.engines.reference import plan
from rnnl.primitives import primitive_desc


@pytest.fixture
def reference(monkeypatch):
    """Runs cells on the reference engine, which compiles nothing: for tests of the tracer and the front end."""
    monkeypatch.setattr(primitive_desc, "implementations", lambda engine: (plan.IMPLEMENTATION,))
