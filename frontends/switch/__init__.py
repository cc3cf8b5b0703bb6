"""``enable`` and ``disable``: the recurrent layers of whole frameworks on rnnl, in programs that never name it."""
