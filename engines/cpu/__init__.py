"""The tuned CPU back end.

``plan`` lays a call out as the records of ``abi``. The Numba code in ``loops`` walks those records, and calls the
vector kernels that ``codegen`` emits. ``target`` knows the processor, and compiles both.
"""
