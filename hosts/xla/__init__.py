"""The entry as a custom call of XLA."""
