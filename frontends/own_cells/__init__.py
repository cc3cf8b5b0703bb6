"""Users' own cells: ``Cell``, and its scans over arrays."""
