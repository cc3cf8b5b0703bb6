"""Numba code on raw addresses. Importing a module here compiles it, so only a miss of the disk cache does."""
