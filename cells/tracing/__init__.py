"""Traced arrays: NumPy's operations on them build a graph."""
