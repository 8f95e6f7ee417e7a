"""From ONNX files to programs, and back."""
