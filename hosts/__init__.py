"""rnnl's native entry inside another runtime."""
