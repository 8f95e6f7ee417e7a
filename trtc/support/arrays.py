"""numpy's arrays, as the runtime and the compiler both name them."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any, Dict

import numpy as np

if TYPE_CHECKING:
    Array = np.ndarray[Any, np.dtype[Any]]
else:  # JetPack 5's numpy takes no parameters
    Array = np.ndarray
Feed = Dict[str, Array]


def numpy_dtype(name: str) -> np.dtype[Any]:
    """bfloat16 and the types of under a byte come from ml_dtypes, which only a model that has them needs."""
    return np.dtype(
        name if hasattr(np, name) or name in ("bool", "object") else getattr(importlib.import_module("ml_dtypes"), name)
    )


def holding(array: Array, dtype: np.dtype[Any]) -> Array | None:
    """The numbers in another type of them, if it holds them all. A float may round, but not overflow."""
    if array.dtype.kind in "OSUcmM" or array.dtype.names:
        return None
    with np.errstate(all="ignore"):
        typed = array.astype(dtype)
    rounds = dtype.name in ("float16", "bfloat16", "float32", "float64")
    kept = np.isfinite(typed) == np.isfinite(array) if rounds else typed.astype(object) == array.astype(object)
    return typed if np.all(kept) else None


def are_equal(left: Array, right: Array) -> bool:
    """Of arrays of one shape. NaN equals NaN, which `array_equal` allows only from numpy 1.19."""
    return bool(np.all((left == right) | ((left != left) & (right != right))))
