"""The canonical SSA form, and the way into it from ONNX."""
