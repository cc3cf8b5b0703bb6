"""What the importers read in a line's bytecode, which differs from one Python to the next."""

import pytest

from rnnl.frontends.importers.proof import user_code


def code_of(line):
    names = {}
    exec(f"def f(x, n):\n    {line}", names)
    return names["f"].__code__


@pytest.mark.parametrize(
    "line",
    ["y = x if n > 2 else -x", "y = (x, -x)[n > 2]", "y = n and x", "y = n or x", "y = 1 < n < 3", "while n: n -= 1"],
)
def test_a_choice_by_a_value_is_a_branch(line):
    assert user_code.branches(code_of(line), 2)


@pytest.mark.parametrize("line", ["y = x[n]", "y = x[1:2] * (n > 2)", "y = x if n is None else n", "y = '[]'"])
def test_other_lines_are_not(line):
    assert not user_code.branches(code_of(line), 2)


def test_loops_comparisons_and_names_are_found():
    code = code_of("for k in range(n): x = x.flip(k < 2).data")
    assert user_code.loops(code, 2) and user_code.compares(code, 2)
    assert user_code.names(code, 2) == {"range", "flip", "data"}
