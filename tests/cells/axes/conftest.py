import pytest

import rnnl
from rnnl.engines.cpu.plan import partition


@pytest.fixture
def engines(monkeypatch):
    """Engines of 1 to 4 threads that use all of them, even for work that is too small to be worth dividing."""
    options = partition._options

    def widest(work, extent, machine):
        teams, shares = (2, 2) if machine.threads == 4 else (1, machine.threads)
        (alone,) = options(work, extent, machine._replace(threads=1))
        teams = partition.least(teams, partition.most(extent.batch, 1))
        return [alone._replace(teams_per_direction=teams, running_teams=teams, shares=shares)]

    monkeypatch.setattr(partition, "_options", widest)
    return [rnnl.Engine("cpu", threads=count) for count in (1, 2, 3, 4)]
