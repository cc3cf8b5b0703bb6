"""Bounds on the sizes of a context's regions, which C evaluates without the formulas."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from rnnl.engines.contract.formulas import Code, FormulaTable, Size
from rnnl.engines.cpu.abi.images import new
from rnnl.engines.cpu.plan.launches import PAGE
from rnnl.hosts.c.records import LEVELS, Region

_FAR = 2.0**36  # there, all that is not linear in T or N no longer counts
_ENDS = 1 << np.arange(LEVELS)


def region_for(sizes: Iterable[tuple[FormulaTable, Size]]) -> Region:
    """A region that holds any of these sizes, for all T and N up to those that it is asked about.

    A size need not grow with T or N. But on one thread, what is not linear in them depends only on the rows and the
    steps of a chunk and on whether there are several. All those cases are met among the sizes that are evaluated here.
    """
    codes = [(Code(table, [size]), size) for table, size in sizes]

    def most(steps: object, batch: object) -> np.ndarray[tuple[int, ...], np.dtype[np.float64]]:
        extent = np.asarray(steps, float), np.asarray(batch, float)
        return np.max([code.values(size, *extent) for code, size in codes], 0)  # type: ignore[no-any-return]

    by_slot = round(float(most(_FAR, _FAR)) / _FAR**2)
    by_step, by_row = (max(0, round(float(most(*far)) / _FAR) - by_slot) for far in ((_FAR, 1), (1, _FAR)))
    steps, batch = np.ogrid[: _ENDS[-1] + 1, : _ENDS[-1] + 1]
    rest = np.maximum(0, most(steps, batch) - (by_step * steps + by_row * batch + by_slot * steps * batch))
    peaks = np.maximum.accumulate(np.maximum.accumulate(rest, 0), 1)[np.ix_(_ENDS, _ENDS)]
    peaks[-1] += PAGE  # past the last level, a linear part may leave a longer way to the next page
    peaks[:-1, -1] += PAGE
    return new(Region, by_step=by_step, by_row=by_row, by_slot=by_slot, peaks=peaks.astype("<i8").tobytes())
