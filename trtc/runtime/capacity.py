"""From the original's inputs to those of a model whose caches have a fixed capacity."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import attrs
import numpy as np

from trtc.errors import UsageError
from trtc.runtime.manifest import State, Tensor
from trtc.runtime.validate import checked_feed
from trtc.support.arrays import Array

_PAST, _ALL = "past tokens", "past and new tokens"


def padded_axes(state: State) -> dict[str, int]:
    caches = {each.input: each.axis for each in state.pairs if each.axis is not None}
    return {**caches, **(state.masks or {})} if state.capacity else {}


def original_inputs(state: State, inputs: Sequence[Tensor]) -> list[Tensor]:
    """As the caller gives them."""
    axes = padded_axes(state)

    def unpadded(each: Tensor) -> Tensor:
        shape = list(each.shape or ())
        shape[axes[each.name]] = _ALL if each.name in (state.masks or ()) else _PAST
        return attrs.evolve(each, shape=shape)

    return [unpadded(each) if each.name in axes else each for each in inputs if each.name != state.length]


def new_tokens(state: State, inputs: Sequence[Tensor], feed: Mapping[str, Any]) -> int:
    sizes = (zip(each.shape or (), feed[each.name].shape) for each in inputs if each.name in feed)
    return state.step or next(size for pairs in sizes for label, size in pairs if label == state.tokens)


def padded(array: Any, declared: Tensor, axis: int) -> Array:
    shape = list(array.shape)
    shape[axis] = (declared.shape or ())[axis]
    whole = np.zeros(shape, array.dtype)
    whole[(slice(None),) * axis + (slice(array.shape[axis]),)] = array
    return whole


def check_room(state: State, tokens: int) -> None:
    if state.capacity and tokens > state.capacity:
        raise UsageError(
            f"this would make {tokens} tokens, and the cache has room for {state.capacity}; "
            "reset the session, or compile with a larger --capacity"
        )


def positioned(
    state: State, declared: Mapping[str, Tensor], feed: Mapping[str, Any], past: int, new: int
) -> dict[str, Array]:
    """The padded masks, and the length."""
    check_room(state, past + new)
    found = {str(state.length): np.array([[past]], np.int32)}
    for name, axis in (state.masks or {}).items():
        if (size := feed[name].shape[axis]) != past + new:
            raise UsageError(f'axis {axis} of "{name}" is {size}, and must cover {past} past and {new} new tokens')
        found[name] = padded(feed[name], declared[name], axis)
    return found


def padded_feed(state: State | None, inputs: Sequence[Tensor], feed: Mapping[str, Any]) -> dict[str, Any]:
    """A feed of the original as the network takes it. Any other is left as it is."""
    if not (state and state.capacity) or state.length in feed:
        return dict(feed)
    feed, declared = checked_feed(original_inputs(state, inputs), feed), {each.name: each for each in inputs}
    caches = {each.input: each.axis for each in state.pairs if each.axis is not None}
    past = next(feed[name].shape[axis] for name, axis in caches.items())
    found = {**feed, **positioned(state, declared, feed, past, new_tokens(state, inputs, feed))}
    found.update({name: padded(feed[name], declared[name], axis) for name, axis in caches.items()})
    return {each.name: found[each.name] for each in inputs}
