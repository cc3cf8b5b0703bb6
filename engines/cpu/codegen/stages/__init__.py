"""The kernels of stages: ``plain`` for flat values, and ``grids`` for values with axes."""
