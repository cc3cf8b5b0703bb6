"""What a layout leaves open: formulas for its sizes, and symbols for its kernels."""

import operator

import numpy as np
import pytest
from helpers.harness import Setup, primitive_desc
from helpers.problems import make

from rnnl.engines.contract.formulas import Code, FormulaTable, choose, divide_up, equal
from rnnl.engines.cpu.target import jit


@pytest.mark.parametrize("decide", [operator.eq, operator.ne, lambda size, number: bool(size < number)])
def test_a_formula_decides_no_branch(decide):
    with pytest.raises(TypeError, match="known only at run time"):
        decide(FormulaTable().steps, 1)


@pytest.mark.parametrize(("steps", "batch"), [(0, 1), (1, 1), (7, 2), (5, 5)])
def test_a_formula_has_the_value_that_numbers_give(steps, batch):
    def size(steps, batch):
        return choose(equal(steps, batch), 100, divide_up(steps, batch)) + equal(steps, steps) + batch * 0

    table = FormulaTable()
    formula = size(table.steps, table.batch)
    assert Code(table, [formula]).values(formula, np.array(steps, float), np.array(batch, float)) == size(steps, batch)


@pytest.mark.parametrize("prop", ["forward_inference", "backward"])
def test_an_image_lists_every_kernel_that_it_names(best_isa, prop):
    setup = Setup(best_isa, layout="plain", runtime_dims=True)
    template = primitive_desc(make("lstm"), prop, setup)._plan._compiled
    kernels, words = set(jit._addresses.values()), template.image.copy()
    found = {8 * position for position, word in enumerate(words) if word in kernels}
    assert found and found <= {offset for offset, _ in template.image.symbols}
    assert all(words[offset // 8] == symbol.address for offset, symbol in template.image.symbols)
    table = template.image.sizes[0][1].table
    assert not kernels & {arg for formula in table.known.values() for arg in formula.args if isinstance(arg, int)}
