"""Engines, their memory, the cells, and the back ends that run them."""
