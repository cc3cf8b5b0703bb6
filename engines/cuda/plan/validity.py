"""ValidityTables: the tables that the schedule kernel fills, and the views of them that other kernels take."""

from __future__ import annotations

from rnnl.descriptors.enums import DataType
from rnnl.descriptors.tensors import Extent
from rnnl.engines.cuda.kernels.copy import CopyJob
from rnnl.engines.cuda.kernels.regions import Space
from rnnl.engines.cuda.kernels.schedule import ALL, VALID, RowRanking, Selection
from rnnl.engines.cuda.kernels.stage import Timeline
from rnnl.engines.cuda.plan.launches import Launches, Steps


class ValidityTables:
    """Which steps of which rows are valid, and the rows' order. ``ragged`` says that there are lengths or a mask."""

    def __init__(self, extent: Extent, ragged: bool, resets: bool, scratch: Space, launches: Launches) -> None:
        self._extent = extent
        self._ragged = ragged
        steps, batch, _, directions = extent
        self.levels = (
            scratch.take(DataType.u8, directions, steps, batch)
            if ragged or resets
            else launches.uniform(VALID, DataType.u8, directions, steps, batch)
        )
        shapes = [(batch,), (batch,), (directions, steps), (directions, steps * batch), (directions, steps + 1)]
        self.ranking = RowRanking(*(scratch.take(DataType.s32, *rest, last if ragged else 0) for *rest, last in shapes))
        self._live = self.ranking.live if ragged else launches.uniform_count(batch, directions, steps)

    def timeline(self, steps: Steps) -> Timeline:
        _, batch, _, directions = self._extent
        return Timeline(self.levels[:, steps.start :], self._live[:, steps.start :], directions, steps.length, batch)

    def selection(self, steps: Steps) -> Selection:
        if not self._ragged:
            return ALL
        starts = self.ranking.starts[:, steps.start :]
        return Selection(self.ranking.slots, starts, steps.length, steps.start * self._extent.batch)

    def ranked(self, job: CopyJob, callers: int) -> CopyJob:
        """The copy, with the rows of the argument (the side ``callers``) taken in the order of the ranking."""
        return job._replace(order=self.ranking.order, callers=callers) if self._ragged else job
