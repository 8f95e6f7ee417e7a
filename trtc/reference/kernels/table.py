"""The table of kernels."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Set
from typing import Any, TypeVar, cast

from trtc.support.registry import ByOperator

F = TypeVar("F", bound=Callable[..., Any])

KERNELS: ByOperator[Callable[..., Any]] = ByOperator()

# Where onnxruntime lacks only some forms: whether a node with these operands and integer attributes is of one.
ONLY_IF: dict[str, Callable[[Set[int], Mapping[str, Any]], bool]] = {}


def kernel(ops: str) -> Callable[[F], F]:
    """Kernels call each other, so each keeps its own signature."""
    return cast("Callable[[F], F]", KERNELS.register(ops))
