"""The back end of ``torch.compile``, which rolls up the time loops that Dynamo has unrolled.

``reading`` lists a graph's operations, and ``repeats`` finds the stretches that may be loops. ``loops`` compares the
steps of one, and ``bodies`` makes one step of them all. ``batch_axes`` finds its rows, ``rolled`` runs it as a Scan
does, and ``rewriting`` puts that into a new graph. ``backend`` leads the way.
"""
