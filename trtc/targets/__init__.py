"""Targets as data: a device names TensorRT releases, and a release says which nodes are legal."""

from trtc.runtime.devices import DEVICES, Release, Target, find_target

__all__ = ["DEVICES", "Release", "Target", "find_target"]
