"""From a step written in NumPy to its graph."""
