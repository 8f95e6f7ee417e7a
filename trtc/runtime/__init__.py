"""Running a compiled folder, in onnxruntime or on its TensorRT engines."""

from trtc.runtime.model import BACKENDS, Model, load

__all__ = ["BACKENDS", "Model", "load"]
