"""The direct backend: engines from network-definition calls, with no ONNX parser involved."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from trtc.backend.tensorrt.api import why_cannot_build

if TYPE_CHECKING:
    from trtc.backend.tensorrt.building.build_folder import build_folder

__all__ = ["build_folder", "why_cannot_build"]


def __getattr__(name: str) -> Any:
    """`build_folder` is made of this package's parts, so it cannot be imported along with them."""
    if name != "build_folder":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from trtc.backend.tensorrt.building.build_folder import build_folder

    return build_folder
