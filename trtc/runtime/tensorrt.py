"""Loading the installed TensorRT, and what running an engine needs of it."""

from __future__ import annotations

import ctypes
import functools
import importlib
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, Iterable, Union

import numpy as np

from trtc.errors import TrtcError, UsageError, one_line
from trtc.runtime.devices import Release, Target, find_target, installed_releases
from trtc.support.arrays import numpy_dtype

_NUMPY_NAMES = {"FLOAT": "float32", "HALF": "float16", "BF16": "bfloat16"}
_OLDEST = (8, 5)
_MAX_QUOTED_ERRORS = 3
_MULTIPROCESSOR_COUNT = 16  # among the driver's device attributes
_JETPACK = Path("/etc/nv_tegra_release")


def release_for(target: str | Target) -> Release:
    """The installed release that belongs to `target`."""
    target, installed = find_target(target), installed_releases()
    release = next(filter(target.covers, installed), None)
    if release is None and not installed:
        raise TrtcError(f"TensorRT is not installed ({_how_to_install(target)})")
    if release is None:
        names = " or ".join(map(str, installed))
        raise TrtcError(f"{target.name} does not run {names}, which is what is installed; --target native does")
    if release.version < _OLDEST:
        raise TrtcError(f"trtc drives {Release(_OLDEST)} and later, and this is {release}; give the ONNX to trtexec")
    return release


def _how_to_install(target: Target) -> str:
    if _JETPACK.exists():  # PyPI has no TensorRT for a Jetson
        return "JetPack's is python3-libnvinfer, which a venv sees only if made with --system-site-packages"
    return f"pip install 'trtc[{'rtx' if target.releases[0].rtx else 'tensorrt'}]'"


def has_gpu() -> bool:
    return gpu_processors() > 0


@functools.lru_cache(maxsize=None)
def gpu_processors() -> int:
    """How many multiprocessors the first GPU has; 0 if there is none."""
    try:
        driver = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return 0
    count = ctypes.c_int()
    failed = driver.cuInit(0) or driver.cuDeviceGetAttribute(ctypes.byref(count), _MULTIPROCESSOR_COUNT, 0)
    return 0 if failed else count.value


def shadowed_input(name: str) -> str:
    """An engine's name for an input that is also an output. NVIDIA's parser chooses the same."""
    return f"__{name}"


Libraries = Iterable[Union[str, "os.PathLike[str]"]]


def load_libraries(paths: Libraries) -> None:
    """Loading a library registers its plugins. A folder never names one, as loading runs its code."""
    for path in map(Path, paths):
        try:
            ctypes.CDLL(str(path.resolve()), mode=ctypes.RTLD_GLOBAL)
        except OSError as error:
            raise UsageError(f"--plugin-library: cannot load {path}: {one_line(error)}") from None


class Library:
    def __init__(self, release: Release) -> None:
        self.release = release
        self.trt, self.logger, self.errors = _load(release)

    def implement(self, interface: str, **methods: Callable[..., object]) -> Any:
        """An object of one of TensorRT's callback interfaces."""
        return _implement(getattr(self.trt, interface), **methods)

    def failure(self, what: str) -> TrtcError:
        """An error that says `what` TensorRT could not do, and quotes what it has logged."""
        quoted = list(dict.fromkeys(self.errors))[:_MAX_QUOTED_ERRORS]
        self.errors.clear()
        return TrtcError("\n  ".join([f"{self.release} {what}", *quoted]))

    def numpy_dtype(self, dtype: Any) -> np.dtype[Any]:
        return numpy_dtype(_NUMPY_NAMES.get(dtype.name, dtype.name.lower()))

    def quieten(self, context: Any) -> None:
        """An engine keeps its layers' details for `trtc profile`, and would mark each run with all of them."""
        if hasattr(context, "nvtx_verbosity"):
            context.nvtx_verbosity = self.trt.ProfilingVerbosity.LAYER_NAMES_ONLY

    def scratch_bytes(self, engine: Any) -> int:
        """The device memory that a context takes for activations and workspace."""
        return int(getattr(engine, "device_memory_size_v2", None) or getattr(engine, "device_memory_size", 0))


@functools.lru_cache(maxsize=None)
def _load(release: Release) -> tuple[Any, Any, list[str]]:
    """The module, its logger and the errors logged. Once a process, as TensorRT keeps the first logger that it gets."""
    try:
        trt: Any = importlib.import_module("tensorrt_rtx" if release.rtx else "tensorrt")
    except (ImportError, OSError) as error:
        raise TrtcError(f"{release} is installed, but cannot be loaded: {one_line(error)}") from None
    errors: list[str] = []

    def log(severity: Any, message: str) -> None:
        if int(severity) <= int(trt.ILogger.Severity.ERROR):
            errors.append(" ".join(message.split()))

    logger = _implement(trt.ILogger, log=log)
    if not release.rtx:
        trt.init_libnvinfer_plugins(logger, "")
    return trt, logger, errors


def _implement(interface: type, **methods: Callable[..., object]) -> Any:
    return type(interface.__name__, (interface,), {name: staticmethod(each) for name, each in methods.items()})()
