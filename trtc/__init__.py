"""trtc makes ONNX models build on NVIDIA TensorRT, and shows that their outputs are unchanged."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from trtc.compiler.compile import check, compile
    from trtc.compiler.compiled import Compiled
    from trtc.errors import TrtcError, UsageError, VerificationError
    from trtc.pass_manager.manager import Pass, PassManager
    from trtc.pat.load import load_rules
    from trtc.pipeline.default import default_pipeline
    from trtc.pipeline.diagnosis import Diagnosis, IllegalModel
    from trtc.pipeline.extensions import Extension
    from trtc.rewrite.builder import Builder, Decline
    from trtc.rewrite.patterns import legalize, simplify
    from trtc.rewrite.program import Edit, Program
    from trtc.rewrite.trace import Trace
    from trtc.runtime import load
    from trtc.runtime.manifest import Manifest
    from trtc.serving.repository import write_triton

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
    "simplify": "trtc.rewrite.patterns",
    "write_triton": "trtc.serving.repository",
}

__all__ = [
    "Builder",
    "Compiled",
    "Decline",
    "Diagnosis",
    "Edit",
    "Extension",
    "IllegalModel",
    "Manifest",
    "Pass",
    "PassManager",
    "Program",
    "Trace",
    "TrtcError",
    "UsageError",
    "VerificationError",
    "check",
    "compile",
    "default_pipeline",
    "legalize",
    "load",
    "load_rules",
    "simplify",
    "write_triton",
]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'trtc' has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name]), name)
