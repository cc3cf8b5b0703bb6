"""The logic of the ``rnnl`` command."""
