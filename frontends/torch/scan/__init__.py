"""``Scan``: a user's own ``nn.Module`` as the cell of a primitive.

``recorder`` lists the operators of one step, ``aten`` has their NumPy forms, and ``program`` runs what rnnl's tracer
makes of those. ``traces`` keeps programs for as long as a ``snapshot`` of the cell holds.
"""
