"""The releases of TensorRT, and the devices that run them."""

from __future__ import annotations

import functools
import re
from typing import Tuple

import attrs

from trtc.errors import UsageError, suggest

Version = Tuple[int, int]

# The newest opset that each release, and those after it, read correctly. 10.1 takes opset 20's GridSample for nearest.
_OPSETS: dict[Version, int] = {(7, 1): 11, (8, 2): 13, (8, 5): 17, (10, 0): 19, (10, 16): 23}
# TensorRT-RTX has its own version numbers, and the parser and API of this release.
_RTX_LIKE: Version = (11, 1)


@attrs.frozen
class Release:
    version: Version
    rtx: bool = False

    @property
    def opset(self) -> int:
        return max(opset for since, opset in _OPSETS.items() if since <= self.version)

    @property
    def has_int64(self) -> bool:
        return self.version >= (9, 0)

    @property
    def pads_to_profile(self) -> bool:
        """Whether fused layers run at the profile's largest shapes, unless the builder is asked otherwise."""
        return self.version == (8, 5)

    def __str__(self) -> str:
        return "TensorRT-RTX" if self.rtx else "TensorRT {}.{}".format(*self.version)


RTX = Release(_RTX_LIKE, rtx=True)


@attrs.frozen
class Target:
    """A node is legal on a target if it is legal on every one of its releases."""

    name: str
    description: str
    releases: tuple[Release, ...]
    plugins: frozenset[str] = attrs.field(default=frozenset(), kw_only=True)  # operators that the user supplies
    last: Version | None = attrs.field(default=None, kw_only=True)  # release that it can run, if no more will come

    @functools.cached_property
    def opset(self) -> int:
        return min(release.opset for release in self.releases)

    @functools.cached_property
    def has_int64(self) -> bool:
        return all(release.has_int64 for release in self.releases)

    @functools.cached_property
    def has_large_tensors(self) -> bool:
        """Whether a dynamic tensor may reach 2^31 elements."""
        return all(release.version >= (10, 16) for release in self.releases)

    @functools.cached_property
    def has_bfloat16(self) -> bool:
        return all(release.version >= (9, 0) for release in self.releases)

    @property
    def has_uint8_boundary(self) -> bool:
        """Whether inputs and outputs can be uint8."""
        return all(release.version >= (8, 5) for release in self.releases)

    @property
    def is_strongly_typed(self) -> bool:
        """Whether the graph's own types always decide, so that int8 needs no builder flag."""
        return all(release.version >= (11, 0) for release in self.releases)

    def covers(self, release: Release) -> bool:
        """Whether an engine built by `release` is one for this target. The newest rules stand for later releases."""
        versions = [each.version for each in self.releases if each.rtx == release.rtx]
        return bool(versions) and min(versions) <= release.version <= (self.last or release.version)


def _device(name: str, description: str, *versions: Version, last: Version | None = None) -> Target:
    return Target(name, description, tuple(map(Release, versions)), last=last)


_CURRENT = ((10, 3), (10, 16), (11, 1))

DEVICES = {
    target.name: target
    for target in (
        _device("orin", "Jetson Orin, any JetPack from 5.1 on", (8, 5), (8, 6), (10, 3), (10, 16)),
        _device("orin-jp5", "Jetson Orin, JetPack 5.1", (8, 5), last=(8, 5)),
        _device("orin-jp6", "Jetson Orin, JetPack 6", (8, 6), (10, 3), last=(10, 16)),
        _device("orin-jp7", "Jetson Orin, JetPack 7.2", (10, 16)),
        _device("nano", "Jetson Nano, TX1 and TX2, JetPack 4.6.1 and later", (8, 2), last=(8, 2)),
        _device("xavier", "Jetson Xavier, JetPack 5.1", (8, 5), last=(8, 5)),
        _device("thor", "Jetson Thor, JetPack 7", (10, 13), (10, 16), (11, 1)),
        _device("t4", "T4 and other Turing GPUs", (8, 5), (8, 6), *_CURRENT),
        _device("v100", "V100", (8, 5), (8, 6), (10, 3), (10, 4), last=(10, 4)),
        _device("a100", "A100", (8, 5), (8, 6), *_CURRENT),
        _device("h100", "H100", (8, 5), (8, 6), *_CURRENT),
        Target("rtx", "GeForce and RTX GPUs, through TensorRT-RTX", (RTX,)),
    )
}


def find_target(name: str | Target) -> Target:
    """A device by name, `trt-X.Y` for one release, or `native` for the installed one."""
    if isinstance(name, Target):
        return name
    key = name.strip().lower()
    if key in DEVICES:
        return DEVICES[key]
    if key == "native":
        if not (found := installed_releases()):
            raise UsageError('target "native" needs TensorRT, and none is installed; name a target: see `trtc targets`')
        return DEVICES["rtx"] if found[0].rtx else find_target("trt-{}.{}".format(*found[0].version))
    if match := re.fullmatch(r"trt-(\d{1,2})\.(\d{1,2})(\.\d+)*", key):
        version = int(match[1]), int(match[2])
        if version < min(_OPSETS):
            raise UsageError(f'target "{name}" is too old: the oldest is trt-7.1')
        return _device("trt-{}.{}".format(*version), str(Release(version)), version, last=version)
    raise UsageError(f'unknown target "{name}"' + suggest(name, [*DEVICES, "trt-X.Y", "native"]))


# The distributions that hold the `tensorrt` module: JetPack's and PyPI's.
_DISTRIBUTIONS = ("tensorrt", "tensorrt-cu13", "tensorrt-cu12", "tensorrt-cu11")


def installed_releases() -> list[Release]:
    """Found without loading them: standard TensorRT first, then TensorRT-RTX."""
    import importlib.metadata
    import importlib.util

    found = []
    if importlib.util.find_spec("tensorrt"):
        versions = (each.version for name in _DISTRIBUTIONS for each in importlib.metadata.distributions(name=name))
        version = next(versions, None) or importlib.import_module("tensorrt").__version__
        major, minor = map(int, version.split(".")[:2])
        found.append(Release((major, minor)))
    return found + [RTX] * (importlib.util.find_spec("tensorrt_rtx") is not None)
