"""A forward pass as a custom operator of ONNX Runtime, which calls the entry without Python, on its own threads."""
