"""Refusing input that the model was not compiled for, by name. An engine would answer it wrongly, or not say why."""

from __future__ import annotations

from collections.abc import Container, Mapping, Sequence
from typing import Any

import numpy as np

from trtc.errors import UsageError, one_line, suggest
from trtc.runtime.manifest import Extent, FixedInput, StageInput, Tensor, by_profile
from trtc.runtime.ranges import check_values, element_misfit
from trtc.support.arrays import Array, are_equal, numpy_dtype


def checked_feed(inputs: Sequence[Tensor], feed: Mapping[str, Any], on_device: Container[str] = ()) -> dict[str, Array]:
    """The feed as arrays, once it fits the model's own inputs. Those `on_device` stay, with their elements unread."""
    if not isinstance(feed, Mapping):
        raise UsageError(f"a feed maps input names to arrays, and this is a {type(feed).__name__}")
    names = [each.name for each in inputs]
    for name in feed:
        if name not in names:
            raise UsageError(f'the model has no input "{name}"' + suggest(str(name), names))
    arrays: dict[str, Array] = {}
    named: dict[str, tuple[int, int, str]] = {}
    for each in inputs:
        if each.name not in feed:
            raise UsageError(f'input "{each.name}" is missing; it is {each.dtype} of shape {_spelled(each.shape)}')
        array = arrays[each.name] = _as_array(each, feed[each.name], each.name in on_device)
        if each.name not in on_device:
            check_values(each, array)
        check_shape(each, array)
        for axis, (label, size) in enumerate(zip(each.shape or (), array.shape)):
            if isinstance(label, str) and (first := named.setdefault(label, (size, axis, each.name)))[0] != size:
                raise UsageError(
                    f'axis {axis} of "{each.name}" is {size} and axis {first[1]} of "{first[2]}" is {first[0]}, '
                    f'but both are "{label}" and must be equal'
                )
    return arrays


def check_shape(declared: Tensor, array: Array) -> None:
    """Its rank, and the sizes that are fixed."""
    if (shape := declared.shape) is None:
        return
    if array.ndim != len(shape) or any(isinstance(a, int) and a != b for a, b in zip(shape, array.shape)):
        raise UsageError(f'input "{declared.name}" has shape {_spelled(array.shape)}, and must be {_spelled(shape)}')


def without_fixed(fixed: Sequence[FixedInput], feed: Mapping[str, Any]) -> Mapping[str, Any]:
    """The feed less the inputs that were frozen, which it may hold only with their frozen values."""
    if not fixed or not isinstance(feed, Mapping):
        return feed
    for each in (each for each in fixed if each.name in feed):
        given = _as_array(Tensor(each.name, each.dtype, None), feed[each.name])
        frozen = np.array(each.values, numpy_dtype(each.dtype))
        same_shape = list(given.shape) == each.shape or given.size == frozen.size == 1
        if not same_shape or not are_equal(given.ravel(), frozen):
            raise UsageError(
                f'input "{each.name}" was frozen to {frozen.squeeze()} with --fix-input, and here it is {given}; '
                "leave it out, or compile again"
            )
    return {name: value for name, value in feed.items() if all(name != each.name for each in fixed)}


def choose_profile(inputs: Sequence[StageInput], values: Mapping[str, Any]) -> int:
    """Of the profiles that admit these arrays, here or on the device, the one tuned for the nearest shapes."""
    profiles = by_profile(inputs)
    misfits = [
        next(filter(None, (_misfit(name, extent, values[name]) for name, extent in profile.items())), None)
        for profile in profiles
    ]
    if all(misfits):
        listed = "".join(f"\n  profile {index}: {misfit}" for index, misfit in enumerate(misfits))
        problem = f"{misfits[0]}; " if len(misfits) == 1 else f"no profile admits these inputs{listed}\n  help: "
        raise UsageError(f"{problem}compile with --min-shapes or --max-shapes to widen it")

    def distance(index: int) -> tuple[int, bool]:
        """Of two that are as near, one with fixed shapes is the faster."""
        extents = profiles[index].items()
        gap = sum(abs(a - b) for name, each in extents for a, b in zip(values[name].shape, each.opt))
        return gap, any(each.min != each.max for _, each in extents)

    return min((index for index, misfit in enumerate(misfits) if not misfit), key=distance)


def _misfit(name: str, given: Extent, value: Any) -> str | None:
    shape = value.shape
    if len(shape) != len(given.min) or not all(lo <= n <= hi for lo, n, hi in zip(given.min, shape, given.max)):
        span = f"{_spelled(given.min)} to {_spelled(given.max)}"
        return f'input "{name}" has shape {_spelled(shape)}, outside the compiled range {span}'
    return element_misfit(name, given.values, value)


def converted(name: str, array: Array, dtype: np.dtype[Any]) -> Array:
    """The array in the type that a stage takes, unless a value would not survive that.

    An unsigned integer travels as its bits in the signed type of its width.
    """
    if array.dtype.kind == "u" and dtype.kind == "i" and array.itemsize == dtype.itemsize:
        return array.view(dtype)
    if array.dtype != dtype and array.size and dtype.kind in "iu" and not np.can_cast(array.dtype, dtype):
        limits = np.iinfo(dtype)
        for extreme in (int(array.min()), int(array.max())):
            if not limits.min <= extreme <= limits.max:
                raise UsageError(f'input "{name}" holds {extreme}, which does not fit the {dtype} that it runs in')
    if array.dtype == np.float64 and dtype == np.float32:
        largest = np.abs(array[np.isfinite(array)]).max(initial=0)
        if largest > np.finfo(dtype).max:
            raise UsageError(f'input "{name}" holds {largest:g}, which does not fit the {dtype} that it runs in')
    return array.astype(dtype, copy=False)


def _as_array(declared: Tensor, given: Any, is_array: bool = False) -> Array:
    try:
        array: Array = given if is_array else np.asarray(given)
    except (ValueError, TypeError) as error:
        raise UsageError(f'input "{declared.name}" is not an array: {one_line(error)}') from None
    dtype = numpy_dtype(declared.dtype)
    # Python's numbers have no width of their own.
    is_plain = type(given) in (bool, int, float, list, tuple)
    if is_plain and (array.dtype.kind in {"f": "fi", "u": "i"}.get(dtype.kind, dtype.kind) or not array.size):
        return converted(declared.name, array, dtype)
    if array.dtype != dtype:
        raise UsageError(f'input "{declared.name}" is {array.dtype}, and must be {declared.dtype}')
    return array


def _spelled(shape: Sequence[int | str] | None) -> str:
    return "[...]" if shape is None else f"[{', '.join(map(str, shape))}]"
