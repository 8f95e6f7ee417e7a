"""Plumbing that knows nothing of ONNX or TensorRT."""
