"""Inference functions, one family of operators a file."""

from trtc.analysis.ops import control, creation, elementwise, indexing, layout, microsoft, neural, reduction, stages

__all__ = ["control", "creation", "elementwise", "indexing", "layout", "microsoft", "neural", "reduction", "stages"]
