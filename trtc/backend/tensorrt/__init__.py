"""The direct backend: engines from network-definition calls, with no ONNX parser involved."""

from trtc.backend.tensorrt.api import why_cannot_build
from trtc.backend.tensorrt.building.build_folder import build_folder

__all__ = ["build_folder", "why_cannot_build"]
