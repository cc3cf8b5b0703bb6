"""What the modules and Scan need of PyTorch: tensors as addresses, its tools and its releases."""
