"""TensorFlow's cuDNN operations, and their flat parameters."""
