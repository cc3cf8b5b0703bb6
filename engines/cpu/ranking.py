"""From the lengths or the mask of one run to the tables that the time loop reads."""

import numpy as np

from rnnl.engines.cpu.records import Ranking
from rnnl.engines.runtime.buffers import Array, address_of


def fill(ranking: Ranking, validity: Array) -> tuple[Array, int]:
    """Point ``ranking`` at new tables. Gives those, which the caller must keep alive, and the longest length."""
    masked = validity.ndim == 2
    lengths = np.count_nonzero(validity, axis=0) if masked else validity
    rows = np.argsort(-lengths, kind="stable")
    columns = [rows, lengths[rows]]
    if masked:
        columns += [(np.cumsum(lengths) - lengths)[rows], np.nonzero(validity.T)[1]]
    tables = np.concatenate(columns, dtype=np.int64)
    address, size = address_of(tables), len(rows) * tables.itemsize
    ranking.rows, ranking.lengths, ranking.starts = address, address + size, address + 2 * size
    ranking.times = address + 3 * size if masked else 0
    return tables, int(columns[1][0]) if len(rows) else 0
