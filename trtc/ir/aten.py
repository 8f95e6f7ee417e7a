"""The `ATen` nodes that PyTorch falls back on, and the order of their arguments."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TypeVar

T = TypeVar("T")

ATEN_OPS = ("ATen", "aten.ATen", "org.pytorch.aten.ATen")
_LABELS = ("operator", "overload_name")
# Older exporters give some of these as attributes, and the others as operands.
_ARGUMENTS = {
    "cumsum": "self dim dtype",
    "group_norm": "input num_groups weight bias eps cudnn_enabled",
    "layer_norm": "input normalized_shape weight bias eps cudnn_enable",
    "roll": "self shifts dims",
    "tril": "self diagonal",
    "triu": "self diagonal",
    "unfold": "self dimension size step",
}


def positional(operator: str, operands: Sequence[T | None], attributes: Mapping[str, T]) -> list[T | None] | None:
    """All the arguments in PyTorch's order, or None if the place of an attribute is not known."""
    names = _ARGUMENTS.get(operator, "").split()
    if attributes.keys() - {*names, *_LABELS}:
        return None
    rest = iter(operands)
    return [*(attributes[name] if name in attributes else next(rest, None) for name in names), *rest]
