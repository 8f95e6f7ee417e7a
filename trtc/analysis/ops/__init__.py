"""Inference functions, one family of operators a file."""

from trtc.analysis.ops import (
    control,
    creation,
    elementwise,
    indexing,
    layout,
    machine_learning,
    microsoft,
    neural,
    plugins,
    reduction,
    stages,
)

__all__ = [
    "control",
    "creation",
    "elementwise",
    "indexing",
    "layout",
    "machine_learning",
    "microsoft",
    "neural",
    "plugins",
    "reduction",
    "stages",
]
