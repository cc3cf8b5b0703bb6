"""Rows of a table, picked by an index: the gradient of tied tables, and what a bad index does."""

import ml_dtypes
import numpy as np
import pytest
from cells_with_axes import check_step, drawn
from helpers.processes import assert_passes_alone, between_forbidden_pages, needs_posix

import rnnl


def tied(m, x, state, w, constants):
    h = m.tanh(w["table"][x[1]].sum(1) + x[0] + state[0] @ w["u"] * 0.2)
    return [h @ w["table"].T, w["by_column"].T[x[1][:, 0]]], (h,)


def arguments(dtype="f4"):
    x, state, w, constants = drawn([(21,)], [(21,)], {"table": (9, 21), "u": (21, 21), "by_column": (5, 9)}, 7, 30)
    index = np.random.default_rng(0).integers(-9, 9, (7, 30, 3))
    return [x[0].astype(dtype), index], state, {name: array.astype(dtype) for name, array in w.items()}, constants


@pytest.mark.parametrize(("dtype", "tolerance"), [("f4", 2e-5), (ml_dtypes.bfloat16, 2e-2)])
def test_tied_and_transposed_tables(engines, dtype, tolerance):
    check_step(tied, arguments(dtype), engines, tolerance)


def test_the_gpu_declines_a_lookup_by_name(gpu_engine):
    with pytest.raises(rnnl.Unimplemented, match="lookup in a table"):
        check_step(tied, arguments(), [gpu_engine])


def look_up_outside():
    plain = rnnl.Cell(lambda index, h, table: (table[index], h))
    by_lines = rnnl.Cell(lambda index, h, table: (table[index][:, :, None] + h[:, None], h))
    h, mask = np.zeros((2, 9), "f4"), np.array([[True, False]])
    numbers = between_forbidden_pages(1).view("f4")
    numbers[:] = np.arange(len(numbers))
    for table in (numbers.reshape(16, -1), numbers.reshape(-1, 4)[:, 1:], numbers.reshape(16, -1).T):
        for cell in (plain, by_lines):
            for bad in (len(table), -len(table) - 1, 2**24, -(2**24)):
                index = np.array([[-1, bad]])
                for call in (cell.scan, cell.vjp):
                    with pytest.raises(rnnl.InvalidArguments, match="out of bounds"):
                        call(index, h, table)
                (y, _), pullback = cell.vjp(index, h, table, mask=mask)
                assert np.array_equal(y, cell.scan(index, h, table, mask=mask)[0]) and not y[0, 1].any()
                assert np.array_equal(y[0, :1], cell(index[0, :1], h[:1], table)[0])
                assert pullback(np.ones_like(y), None)[2].any(1).nonzero()[0].tolist() == [len(table) - 1]


@needs_posix
def test_a_bad_index_raises_and_reads_nothing_outside_the_table():
    assert_passes_alone(look_up_outside)
