"""PyTorch's own modules and loops, as oracles."""
