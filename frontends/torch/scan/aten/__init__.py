"""PyTorch's operators as NumPy calls on traced arrays.

Each takes the arguments of its namesake. One that is missing here goes through PyTorch's core decompositions.
"""
