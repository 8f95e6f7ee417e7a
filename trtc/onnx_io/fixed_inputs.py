"""Inputs that the user freezes into constants."""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping
from typing import Any, TypeAlias

import numpy as np
import onnx_ir as ir

from trtc.errors import UsageError, suggest
from trtc.ir.dtypes import FLOATS, LIMITS, dtype_name, in_dtype
from trtc.onnx_io.lift_nodes import fed_inputs
from trtc.runtime.manifest import FixedInput
from trtc.support.arrays import Array

# Values by input name, or texts such as "sr=16000", "flag=true" and "sizes=[2,3]".
FixedLike: TypeAlias = Mapping[str, Any] | str | Iterable[str]

_MAX_SHOWN = 8


def read_fixed(given: FixedLike, graph: ir.Graph) -> dict[str, Array]:
    """Each value in the type and shape of its input."""
    if isinstance(given, Mapping):
        pairs = list(given.items())
    else:
        pairs = [_parse(text) for text in ([given] if isinstance(given, str) else given)]
    inputs = {value.name or "": value for value in fed_inputs(graph)}
    fixed: dict[str, Array] = {}
    for name, value in pairs:
        if name not in inputs:
            raise UsageError(f'--fix-input: the model has no input "{name}"' + suggest(str(name), list(inputs)))
        if name in fixed:
            raise UsageError(f'--fix-input: "{name}" is given twice')
        fixed[name] = _shaped(inputs[name], _typed(inputs[name], value))
    return fixed


def describe_fixed(fixed: Mapping[str, Array]) -> list[FixedInput]:
    return [FixedInput(name, str(each.dtype), list(each.shape), each.ravel().tolist()) for name, each in fixed.items()]


def fixed_preconditions(fixed: Mapping[str, Array]) -> list[str]:
    return [
        f'input "{name}" is {json.dumps(each.tolist()) if each.size <= _MAX_SHOWN else "the tensor that was given"}'
        for name, each in fixed.items()
    ]


def _parse(text: str) -> tuple[str, Any]:
    name, equals, value = text.rpartition("=")
    if equals:
        spelled = value.strip().lower().replace("inf", "Infinity").replace("nan", "NaN")
        for attempt in (spelled, f"[{spelled}]"):
            try:
                return name, json.loads(attempt)
            except (ValueError, RecursionError):
                continue
    raise UsageError(f'--fix-input: "{text}" is not NAME=VALUE, as in sr=16000, flag=true or sizes=[2,3]')


def _typed(declared: ir.Value, value: Any) -> Array:
    dtype = declared.dtype
    if not isinstance(declared.type, ir.TensorType) or dtype is None or dtype not in {*FLOATS, *LIMITS}:
        raise UsageError(f'--fix-input: "{declared.name}" is not a tensor of numbers')
    unfit = UsageError(f'--fix-input: "{declared.name}" is {dtype_name(dtype)}, which cannot hold {value!r:.60}')
    try:
        array = np.asarray(value)
    except ValueError:
        raise unfit from None
    if (typed := in_dtype(array, dtype)) is None:
        raise unfit
    return typed


def _shaped(declared: ir.Value, array: Array) -> Array:
    """One number serves for an input of one element, whatever its rank."""
    if declared.shape is None:
        return array
    sizes = [size if isinstance(size, int) and size >= 0 else None for size in declared.shape]
    if array.size == 1:
        array = array.reshape((1,) * len(sizes))
    if array.ndim != len(sizes) or any(size not in (None, got) for size, got in zip(sizes, array.shape)):
        raise UsageError(
            f'--fix-input: "{declared.name}" has shape {declared.shape}, and the value has {list(array.shape)}'
        )
    return array
