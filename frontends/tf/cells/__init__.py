"""TensorFlow's cells and their wrappers."""
