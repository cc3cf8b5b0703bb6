"""Peak: the most that a formula comes to for T and N up to given ones, as far as a fine grid shows.

A size need not grow with T and N: a smaller call may be divided among the threads in another way, or pack weights that
a larger one reads in place. The formula is too tangled to bound: interval arithmetic is a thousand times too high.
"""

from __future__ import annotations

import bisect
import itertools

import numpy as np
from numpy.typing import NDArray

from rnnl.engines.contract.formulas import Code, FormulaTable, Size

# The grid, along either axis. It has every number up to 64, grows by 3% up to millions, and then doubles.
_GRID = list(itertools.accumulate(range(420), lambda point, _: point + max(1, point // 32), initial=0))
_GRID += [_GRID[-1] << power for power in range(1, 64)]
_WHOLE_NUMBERS = 64
_MARGIN = 1.125  # for what lies between the points
_FEWEST_POINTS = 80  # along each axis, as it takes little longer to do many at once than one


class Peak:
    """It never falls as T or N grows. Between the points of the grid, the size itself may rarely be larger."""

    def __init__(self, table: FormulaTable, size: Size) -> None:
        self._size = size
        self._code = Code(table, [size])
        self._peaks: NDArray[np.float64] = np.zeros((0, 0))

    def exactly(self, steps: int, batch: int) -> int:
        """The size itself."""
        return int(self._code.values(self._size, np.array(steps, float), np.array(batch, float)))

    def up_to(self, steps: int, batch: int) -> int:
        if isinstance(self._size, int):
            return self._size
        point = bisect.bisect_left(_GRID, steps), bisect.bisect_left(_GRID, batch)
        peaks = self._peaks
        if point[0] >= peaks.shape[0] or point[1] >= peaks.shape[1]:
            rows, columns = (max(index + 16, known, _FEWEST_POINTS) for index, known in zip(point, peaks.shape))
            sizes = self._code.values(
                self._size, np.array(_GRID[:rows], float)[:, None], np.array(_GRID[:columns], float)
            )
            peaks = self._peaks = np.maximum.accumulate(np.maximum.accumulate(sizes, 0), 1)
        return int(peaks[point] * (1 if max(point) <= _WHOLE_NUMBERS else _MARGIN))
