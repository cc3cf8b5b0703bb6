"""The kernels of stages: ``plain`` for flat values, and ``nests`` for values with axes."""
