"""The tuned CPU back end.

``codegen`` emits the vector kernels, ``loops`` has the Numba code that calls them, and the modules here plan a call.
"""
