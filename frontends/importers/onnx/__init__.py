"""``from_onnx``."""
