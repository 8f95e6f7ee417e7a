"""Quantizing one model with one tool, as a process of its own: `TOOL MODEL SAMPLES RESULT.onnx`.

Beside the result go the seconds of calibration, by the clock and of CPU. For a peer, that is all of its one call.
"""

from __future__ import annotations

import functools
import importlib
import itertools
import os
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx.version_converter

from trtc.support.arrays import Array, Feed

_PER_CHANNEL_OPSET = 13


def _times() -> Array:
    """CPU time counts the processes that have ended, as the one that ran the samples has when calibration is over."""
    return np.array([time.perf_counter(), sum(os.times()[:4])])


def _trtc(model: Path, samples: Iterable[Feed], result: Path) -> Array:
    import trtc
    from trtc.onnx_io.save import save_model

    started: dict[str, Array] = {}

    def progress(step: str, done: float | None) -> None:
        started.setdefault(step, _times())

    samples = iter(samples)
    first = next(samples)
    shapes = {name: array.shape for name, array in first.items()}
    ranges: dict[str, Any] = dict.fromkeys(("min_shapes", "opt_shapes", "max_shapes"), shapes)
    feeds = itertools.chain([first], samples)
    save_model(
        trtc.compile(model, "orin", precision="int8", calibrate=feeds, progress=progress, **ranges).model, result
    )
    return started["measuring each tensor's range"] - started["placing Q/DQ"]


class _Reader:
    """onnxruntime's CalibrationDataReader."""

    def __init__(self, samples: Iterable[Feed]) -> None:
        self._samples = list(samples)
        self.rewind()

    def rewind(self) -> None:
        self._left = iter(self._samples)

    def get_first(self) -> Feed:
        return self._samples[0]

    def get_next(self) -> Feed | None:
        return next(self._left, None)


def _onnxruntime(method: str, model: Path, samples: Iterable[Feed], result: Path) -> Array:
    """In the form that TensorRT runs: symmetric, with weights by channel, and only on the inputs of layers."""
    tool, layers = importlib.import_module("onnxruntime.quantization"), ["Conv", "Gemm", "MatMul"]
    form = {"ActivationSymmetric": True, "QuantizeBias": False, "OpTypesToExcludeOutputQuantization": layers}
    loaded = onnx.load(model)
    if next(each.version for each in loaded.opset_import if not each.domain) < _PER_CHANNEL_OPSET:
        loaded = onnx.version_converter.convert_version(loaded, _PER_CHANNEL_OPSET)
    start = _times()
    tool.quantize_static(
        loaded,
        result,
        _Reader(samples),
        op_types_to_quantize=layers,
        per_channel=True,
        calibrate_method=getattr(tool.CalibrationMethod, method),
        extra_options=form | {"MatMulConstBOnly": True},
    )
    return _times() - start


def _model_optimizer(model: Path, samples: Iterable[Feed], result: Path) -> Array:
    """With its defaults, among them entropy calibration."""
    tool = importlib.import_module("modelopt.onnx.quantization")
    start = _times()
    tool.quantize(
        str(model), calibration_data_reader=_Reader(samples), calibration_eps=["cpu"], output_path=str(result)
    )
    return _times() - start


# By name: the module that must be installed, and the call.
QUANTIZERS: dict[str, tuple[str, Callable[[Path, Iterable[Feed], Path], Array]]] = {
    "trtc": ("trtc", _trtc),
    "onnxruntime, min-max": ("onnxruntime", functools.partial(_onnxruntime, "MinMax")),
    "onnxruntime, percentile": ("onnxruntime", functools.partial(_onnxruntime, "Percentile")),
    "onnxruntime, entropy": ("onnxruntime", functools.partial(_onnxruntime, "Entropy")),
    "Model Optimizer": ("modelopt", _model_optimizer),
}


def _read(folder: Path) -> Iterator[Feed]:
    return (dict(np.load(each)) for each in sorted(folder.iterdir()))


if __name__ == "__main__":
    name, (model, folder, result) = sys.argv[1], map(Path, sys.argv[2:])
    result.with_suffix(".seconds").write_text(" ".join(map(str, QUANTIZERS[name][1](model, _read(folder), result))))
