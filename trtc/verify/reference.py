"""Running a model on the CPU, in onnxruntime with its optimizer off."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path

import onnx
import onnx_ir as ir

from trtc.errors import TrtcError, one_line
from trtc.ir.dtypes import Array

_FATAL_ONLY = 4  # onnxruntime logs what it also raises


class RunError(TrtcError):
    """The model cannot be loaded, or fails on these inputs."""


class Reference:
    """A loaded model."""

    def __init__(self, model: Path | onnx.ModelProto | ir.Model, threads: int = 0) -> None:
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.log_severity_level = _FATAL_ONLY
        options.intra_op_num_threads = threads
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        if isinstance(model, ir.Model):
            model = ir.to_proto(model)
        try:
            source = str(model) if isinstance(model, Path) else model.SerializeToString()
            self._session = onnxruntime.InferenceSession(source, options, providers=["CPUExecutionProvider"])
        except Exception as error:  # its errors share no base class
            raise RunError(f"onnxruntime cannot load it: {one_line(error)}") from None
        self.input_names: list[str] = [each.name for each in self._session.get_inputs()]
        self.output_names: list[str] = [each.name for each in self._session.get_outputs()]

    def run(self, feed: Mapping[str, Array]) -> dict[str, Array]:
        try:
            return dict(zip(self.output_names, self._session.run(None, dict(feed))))
        except Exception as error:
            raise RunError(f"onnxruntime cannot run it: {one_line(error)}") from None
