"""Quantizing one model with one tool, as a process of its own: `TOOL TARGET BATCH MODEL SAMPLES RESULT`.

The result is a compiled folder, for batches from 1 to BATCH. Beside it go the seconds of calibration, by the clock
and of CPU. For a peer, that is all of its one call.
"""

from __future__ import annotations

import functools
import importlib
import os
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import attrs
import numpy as np
import onnx
import onnx.version_converter

from trtc.files.npz import read_feed
from trtc.runtime.manifest import Manifest, Stage, StageInput, Tensor
from trtc.support.arrays import Array, Feed

_PER_CHANNEL_OPSET = 13


def _times() -> Array:
    """CPU time counts the processes that have ended, as the one that ran the samples has when calibration is over."""
    return np.array([time.perf_counter(), sum(os.times()[:4])])


@attrs.frozen
class _Job:
    model: Path
    samples: Path
    result: Path
    target: str
    batch: int

    def feeds(self) -> Iterator[Feed]:
        return map(read_feed, sorted(self.samples.iterdir()))

    def inputs(self) -> list[StageInput]:
        shapes = [(name, x.dtype.name, x.shape[1:]) for name, x in next(self.feeds()).items()]
        return [StageInput(name, dtype, [1, *x], [self.batch, *x], [self.batch, *x]) for name, dtype, x in shapes]


def _trtc(job: _Job) -> Array:
    import trtc

    started: dict[str, Array] = {}

    def progress(step: str, done: float | None) -> None:
        started.setdefault(step, _times())

    ranges: dict[str, Any] = {
        f"{corner}_shapes": {each.name: getattr(each, corner) for each in job.inputs()}
        for corner in ("min", "opt", "max")
    }
    compiled = trtc.compile(job.model, job.target, precision="int8", calibrate=job.feeds(), progress=progress, **ranges)
    compiled.save(job.result)
    return started["measuring each tensor's range"] - started["placing Q/DQ"]


def _peers_file(job: _Job) -> Path:
    """Writes the manifest for it."""
    graph, inputs = onnx.load(job.model).graph, job.inputs()
    types = {x.name: onnx.helper.tensor_dtype_to_np_dtype(x.type.tensor_type.elem_type) for x in graph.output}
    outputs = [Tensor(name, dtype.name, None) for name, dtype in types.items()]
    declared = [Tensor(each.name, each.dtype, ["batch", *each.min[1:]]) for each in inputs]
    stage = Stage("model.onnx", None, inputs, outputs)
    job.result.mkdir()
    Manifest(target=job.target, inputs=declared, outputs=outputs, stages=[stage]).write(job.result)
    return stage.onnx_in(job.result)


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


def _onnxruntime(method: str, job: _Job) -> Array:
    """In the form that TensorRT runs: symmetric, with weights by channel, and only on the inputs of layers."""
    tool, layers = importlib.import_module("onnxruntime.quantization"), ["Conv", "Gemm", "MatMul"]
    form = {"ActivationSymmetric": True, "QuantizeBias": False, "OpTypesToExcludeOutputQuantization": layers}
    result, loaded = _peers_file(job), onnx.load(job.model)
    if next(each.version for each in loaded.opset_import if not each.domain) < _PER_CHANNEL_OPSET:
        loaded = onnx.version_converter.convert_version(loaded, _PER_CHANNEL_OPSET)
    start = _times()
    tool.quantize_static(
        loaded,
        result,
        _Reader(job.feeds()),
        op_types_to_quantize=layers,
        per_channel=True,
        calibrate_method=getattr(tool.CalibrationMethod, method),
        extra_options=form | {"MatMulConstBOnly": True, "AddQDQPairToWeight": True},
    )
    return _times() - start


def _model_optimizer(job: _Job, **options: str) -> Array:
    """With its defaults, among them entropy calibration."""
    tool, result = importlib.import_module("modelopt.onnx.quantization"), _peers_file(job)
    start = _times()
    tool.quantize(
        str(job.model),
        calibration_data_reader=_Reader(job.feeds()),
        calibration_eps=["cpu"],
        output_path=str(result),
        **options,
    )
    return _times() - start


@attrs.frozen
class Quantizer:
    module: str  # that must be installed
    run: Callable[[_Job], Array]
    times_samples: int = 1


QUANTIZERS = {
    "trtc": Quantizer("trtc", _trtc),
    "trtc-10x": Quantizer("trtc", _trtc, 10),  # shows that memory stays the same
    "ort-minmax": Quantizer("onnxruntime", functools.partial(_onnxruntime, "MinMax")),
    "ort-percentile": Quantizer("onnxruntime", functools.partial(_onnxruntime, "Percentile")),
    "ort-entropy": Quantizer("onnxruntime", functools.partial(_onnxruntime, "Entropy")),
    "modelopt": Quantizer("modelopt", _model_optimizer),
    # Its default is Q/DQ in fp16, and TensorRT 8 takes only float32 scales.
    "modelopt-fp32": Quantizer("modelopt", functools.partial(_model_optimizer, high_precision_dtype="fp32")),
}

if __name__ == "__main__":
    name, target, batch, model, samples, result = sys.argv[1:]
    seconds = QUANTIZERS[name].run(_Job(Path(model), Path(samples), Path(result), target, int(batch)))
    Path(result).with_suffix(".seconds").write_text(" ".join(map(str, seconds)))
