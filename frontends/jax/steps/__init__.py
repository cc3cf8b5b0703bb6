"""From the jaxpr of a step to a Recurrence.

``equations`` makes a flat list of it. ``division`` finds what JAX computes ahead of the loop. ``expansion`` and
``indexing`` rewrite the rest in a few primitives, for which ``batch_axis`` finds the rows and ``pointwise`` and
``table`` have the traced arrays' forms. ``loop`` joins them.
"""
