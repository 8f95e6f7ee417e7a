"""trtc makes ONNX models build on NVIDIA TensorRT, and shows that their outputs are unchanged."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from trtc.compiler.compile import check as check, compile as compile
    from trtc.compiler.compiled import Compiled as Compiled
    from trtc.errors import TrtcError as TrtcError, UsageError as UsageError, VerificationError as VerificationError
    from trtc.files.feeds import read_feeds as read_feeds
    from trtc.pass_manager.manager import Pass as Pass, PassManager as PassManager
    from trtc.pat.load import load_rules as load_rules
    from trtc.pipeline.default import default_pipeline as default_pipeline
    from trtc.pipeline.diagnosis import Diagnosis as Diagnosis, IllegalModel as IllegalModel
    from trtc.pipeline.extensions import Extension as Extension
    from trtc.rewrite.builder import Builder as Builder, Decline as Decline
    from trtc.rewrite.patterns import legalize as legalize, simplify as simplify
    from trtc.rewrite.program import Edit as Edit, Program as Program
    from trtc.rewrite.trace import Trace as Trace
    from trtc.runtime import load as load
    from trtc.runtime.manifest import Manifest as Manifest
    from trtc.serving.nvinfer import write_nvinfer as write_nvinfer
    from trtc.serving.repository import write_triton as write_triton

# Imported on first use, so that `trtc --help` does not wait for onnx.
_HOMES = {
    "Builder": "trtc.rewrite.builder",
    "Compiled": "trtc.compiler.compiled",
    "Decline": "trtc.rewrite.builder",
    "Diagnosis": "trtc.pipeline.diagnosis",
    "Edit": "trtc.rewrite.program",
    "Extension": "trtc.pipeline.extensions",
    "IllegalModel": "trtc.pipeline.diagnosis",
    "Manifest": "trtc.runtime.manifest",
    "Pass": "trtc.pass_manager.manager",
    "PassManager": "trtc.pass_manager.manager",
    "Program": "trtc.rewrite.program",
    "Trace": "trtc.rewrite.trace",
    "TrtcError": "trtc.errors",
    "UsageError": "trtc.errors",
    "VerificationError": "trtc.errors",
    "check": "trtc.compiler.compile",
    "compile": "trtc.compiler.compile",
    "default_pipeline": "trtc.pipeline.default",
    "legalize": "trtc.rewrite.patterns",
    "load": "trtc.runtime",
    "load_rules": "trtc.pat.load",
    "read_feeds": "trtc.files.feeds",
    "simplify": "trtc.rewrite.patterns",
    "write_nvinfer": "trtc.serving.nvinfer",
    "write_triton": "trtc.serving.repository",
}
__all__ = sorted(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'trtc' has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name]), name)
