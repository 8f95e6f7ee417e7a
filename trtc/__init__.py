"""trtc makes ONNX models build on NVIDIA TensorRT, and shows that the answers are unchanged."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from trtc.blockers import IllegalModel
    from trtc.compiled import Compiled, Diagnosis
    from trtc.compiler import check, compile
    from trtc.errors import TrtcError, UsageError, VerificationError
    from trtc.pat.load import load_rules
    from trtc.pipeline import default_pipeline
    from trtc.rewrite.manager import Pass, PassManager
    from trtc.runtime import load

# Imported on first use, so that `trtc --help` does not wait for onnx.
_HOMES = {
    "Compiled": "trtc.compiled",
    "Diagnosis": "trtc.compiled",
    "IllegalModel": "trtc.blockers",
    "Pass": "trtc.rewrite.manager",
    "PassManager": "trtc.rewrite.manager",
    "TrtcError": "trtc.errors",
    "UsageError": "trtc.errors",
    "VerificationError": "trtc.errors",
    "check": "trtc.compiler",
    "compile": "trtc.compiler",
    "default_pipeline": "trtc.pipeline",
    "load": "trtc.runtime",
    "load_rules": "trtc.pat.load",
}

__all__ = [
    "Compiled",
    "Diagnosis",
    "IllegalModel",
    "Pass",
    "PassManager",
    "TrtcError",
    "UsageError",
    "VerificationError",
    "check",
    "compile",
    "default_pipeline",
    "load",
    "load_rules",
]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'trtc' has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name]), name)
