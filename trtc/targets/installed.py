"""Which TensorRT this Python has, found without loading it."""

from __future__ import annotations

import importlib.metadata
import importlib.util

from trtc.targets.devices import RTX, Release

# The distributions that hold the `tensorrt` module: JetPack's and PyPI's.
_DISTRIBUTIONS = ("tensorrt", "tensorrt-cu13", "tensorrt-cu12", "tensorrt-cu11")


def installed_releases() -> list[Release]:
    """Standard TensorRT first, then TensorRT-RTX."""
    found = []
    if importlib.util.find_spec("tensorrt"):
        versions = (each.version for name in _DISTRIBUTIONS for each in importlib.metadata.distributions(name=name))
        version = next(versions, None) or importlib.import_module("tensorrt").__version__
        major, minor = map(int, version.split(".")[:2])
        found.append(Release((major, minor)))
    return found + [RTX] * (importlib.util.find_spec("tensorrt_rtx") is not None)
