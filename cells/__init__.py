"""A cell is a graph: its tracing, its derivative, its division into stages, and the built-in cells."""
