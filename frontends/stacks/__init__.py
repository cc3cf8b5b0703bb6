"""The one runner of layer stacks, under Model, the PyTorch modules and the TensorFlow operations."""
