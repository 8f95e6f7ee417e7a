"""trtc makes ONNX models build on NVIDIA TensorRT, and shows that the answers are unchanged."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from trtc.blockers import IllegalModel
    from trtc.compiled import Compiled
    from trtc.compiler import check, compile
    from trtc.diagnosis import Diagnosis
    from trtc.errors import TrtcError, UsageError, VerificationError
    from trtc.extensions import Extension
    from trtc.manifest import Manifest
    from trtc.pat.load import load_rules
    from trtc.pipeline import default_pipeline
    from trtc.rewrite.builder import Builder, Decline
    from trtc.rewrite.manager import Pass, PassManager
    from trtc.rewrite.patterns import legalize, simplify
    from trtc.rewrite.program import Edit, Program
    from trtc.rewrite.trace import Trace
    from trtc.runtime import load
    from trtc.serving.repository import write_triton

# Imported on first use, so that `trtc --help` does not wait for onnx.
_HOMES = {
    "Builder": "trtc.rewrite.builder",
    "Compiled": "trtc.compiled",
    "Decline": "trtc.rewrite.builder",
    "Diagnosis": "trtc.diagnosis",
    "Edit": "trtc.rewrite.program",
    "Extension": "trtc.extensions",
    "IllegalModel": "trtc.blockers",
    "Manifest": "trtc.manifest",
    "Pass": "trtc.rewrite.manager",
    "PassManager": "trtc.rewrite.manager",
    "Program": "trtc.rewrite.program",
    "Trace": "trtc.rewrite.trace",
    "TrtcError": "trtc.errors",
    "UsageError": "trtc.errors",
    "VerificationError": "trtc.errors",
    "check": "trtc.compiler",
    "compile": "trtc.compiler",
    "default_pipeline": "trtc.pipeline",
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
