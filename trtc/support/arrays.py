"""numpy's arrays, as the runtime and the compiler both name them."""

from __future__ import annotations

import importlib
from typing import Any, TypeAlias

import numpy as np

Array: TypeAlias = np.ndarray[Any, np.dtype[Any]]
Feed: TypeAlias = dict[str, Array]


def numpy_dtype(name: str) -> np.dtype[Any]:
    """bfloat16 and the types of under a byte come from ml_dtypes, which only a model that has them needs."""
    return np.dtype(
        name if hasattr(np, name) or name in ("bool", "object") else getattr(importlib.import_module("ml_dtypes"), name)
    )
