"""Running a model on the CPU: in onnxruntime with its optimizer off, or failing that in ONNX's own evaluator."""

from __future__ import annotations

import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from trtc.errors import RunError, one_line
from trtc.support.arrays import Array

if TYPE_CHECKING:
    import onnx

ONNXRUNTIME, EVALUATOR = "onnxruntime", "ONNX's reference evaluator"

_FATAL_ONLY = 4  # onnxruntime logs what it also raises
_GROW_AS_REQUESTED = 1  # an arena that doubles cannot free the region that an output lies in
_run_options: list[Any] = []  # none, or those of `free_memory_after_runs`


class LacksKernel(RunError):
    """onnxruntime knows every operator of the model, and lacks one of them for its types."""


class Reference:
    """A loaded model. `runtime` says what runs it. With `can_split`, the caller sees to a lacking kernel."""

    def __init__(self, source: Path | onnx.ModelProto, threads: int = 0, can_split: bool = False) -> None:
        try:
            self._session, self.runtime = _session(source, threads), ONNXRUNTIME
            self._output_names, self._options = [each.name for each in self._session.get_outputs()], _run_options
        except Exception as error:  # its errors share no base class
            if can_split and type(error).__name__ == "NotImplemented":
                raise LacksKernel(one_line(error)) from None
            try:
                self._evaluate(source)
            except Exception:
                raise RunError(f"onnxruntime cannot load it: {one_line(error)}") from None

    def _evaluate(self, source: Path | onnx.ModelProto) -> None:
        self._session, self.runtime = _evaluator(source), EVALUATOR
        self._output_names, self._options = self._session.output_names, []

    def run(self, feed: Mapping[str, Array]) -> dict[str, Array]:
        try:
            with np.errstate(all="ignore"), warnings.catch_warnings():
                warnings.simplefilter("ignore")  # numpy remarks on every NaN that the evaluator makes
                results = self._session.run(None, dict(feed), *self._options)
        except Exception as error:
            raise RunError(f"{self.runtime} cannot run it: {one_line(error)}") from None
        arrays = (np.asarray(each) if isinstance(each, np.generic) else each for each in results)
        return dict(zip(self._output_names, arrays))


class Evaluated(Reference):
    """A model in ONNX's own evaluator, for a second opinion."""

    def __init__(self, model: onnx.ModelProto) -> None:
        self._evaluate(model)


@contextmanager
def falling_back(folder: Path, reason: str | None) -> Iterator[None]:
    """Around loading a folder for the CPU. `reason` is why its engines are not used, unless the user chose that."""
    try:
        yield
    except RunError as error:
        raise RunError(f"{reason}; and {error}") if reason else error from None
    if reason:  # the level is that of whoever called `load`
        warnings.warn(f"{folder} runs on the CPU, in onnxruntime, since {reason}", RuntimeWarning, stacklevel=4)


def free_memory_after_runs() -> None:
    """From now on, so that the models that are being compared do not each keep their peak. It changes the process."""
    import onnxruntime as ort

    cpu = ort.OrtMemoryInfo("Cpu", ort.OrtAllocatorType.ORT_ARENA_ALLOCATOR, 0, ort.OrtMemType.DEFAULT)
    ort.create_and_register_allocator(cpu, ort.OrtArenaCfg(0, _GROW_AS_REQUESTED, -1, -1))
    _run_options[:] = [ort.RunOptions()]
    _run_options[0].add_run_config_entry("memory.enable_memory_arena_shrinkage", "cpu:0")


def _session(model: Path | onnx.ModelProto, threads: int) -> Any:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.execution_order = onnxruntime.ExecutionOrder.PRIORITY_BASED  # the file's, which frees tensors early
    options.enable_mem_pattern = False  # a second run at one shape would allocate everything again
    options.log_severity_level = _FATAL_ONLY
    options.intra_op_num_threads = threads
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    options.add_session_config_entry("session.use_env_allocators", "1" if _run_options else "0")
    source = str(model) if isinstance(model, Path) else model.SerializeToString()
    return onnxruntime.InferenceSession(source, options, providers=["CPUExecutionProvider"])


def _evaluator(model: Path | onnx.ModelProto) -> Any:
    """For a valid model that is too new for onnxruntime, or needs a kernel that it lacks."""
    import onnx
    from onnx.reference import ReferenceEvaluator

    onnx.checker.check_model(model, full_check=True)  # the evaluator would run an ill-typed graph
    return ReferenceEvaluator(onnx.load(model) if isinstance(model, Path) else model)
