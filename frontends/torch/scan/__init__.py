"""``Scan``: a user's own PyTorch step as the cell of a primitive.

At each call, ``observing`` makes a Record of the functions that one step calls, by which ``traces`` looks up a program.
For a new record, ``tracing`` and ``dispatch`` find the operators behind those functions, ``aten`` has their NumPy
forms, and ``program`` has the passes that rnnl's tracer makes of those, which ``launches`` runs. ``plain`` is the
same scan in PyTorch's operators.
"""
