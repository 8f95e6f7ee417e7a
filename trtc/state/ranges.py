"""The ranges that a model with state is compiled for."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import attrs

from trtc.analysis import dims
from trtc.errors import UsageError
from trtc.profiles.request import Range, ShapeRequest
from trtc.rewrite.builder import Decline
from trtc.runtime.manifest import StatePair
from trtc.state.lengths import Axis, Lengths

_DEFAULT_CAPACITY, _USUAL_PROMPT, _USUAL_PAST = 1024, 32, 128


def choose_capacity(lengths: Lengths, pairs: Sequence[StatePair], request: ShapeRequest, asked: int | None) -> int:
    """A range for a cache's length gives it too."""
    stated, most = _stated(lengths, request, _cache_axes(pairs)), lengths.most_positions()
    if asked and most and asked > most:
        raise UsageError(f"--capacity: the model has positions for {most} tokens, and not for {asked}")
    new = max(_stated(lengths, request, lengths.axes_of(lengths.new)), default=_fewest(lengths))
    wanted = asked or (max(stated) + new if stated else _DEFAULT_CAPACITY)
    return min(wanted, most or wanted)


def for_growing(lengths: Lengths, pairs: Sequence[StatePair], request: ShapeRequest) -> ShapeRequest:
    """A cache starts as short as the graph allows."""
    caches, tokens = _cache_axes(pairs), lengths.axes_of(lengths.new)
    if _stated(lengths, request, caches):
        return request
    lo, most, ranges = lengths.past.lo, lengths.capacity or _DEFAULT_CAPACITY, {}
    new = max(_stated(lengths, request, tokens), default=max(most // 4, 1) if tokens else _fewest(lengths))
    hi = max(min(most, (lengths.most_positions() or most + new) - new), lo)  # a profile admits both maxima at once
    usual = max(lo, min(_USUAL_PAST, hi))
    if tokens and not _stated(lengths, request, [*tokens, *lengths.masks.items()]):
        ranges = _each(tokens, Range(1, 1, new)) | _each([*lengths.masks.items()], Range(lo + 1, usual + 1, hi + new))
    return request.with_dims(ranges | _each(caches, Range(lo, usual, hi)))


def for_fixed(lengths: Lengths, pairs: Sequence[StatePair], request: ShapeRequest) -> ShapeRequest:
    """Without what it said of the padded axes. Unless it has several profiles, it gains one for single tokens."""
    capacity, padded = lengths.capacity or 0, [*_cache_axes(pairs), *lengths.masks.items()]
    gone, tokens = _names(lengths, padded), lengths.axes_of(lengths.new)
    first = next(each for each in lengths.program.graph.inputs if all(each.name != name for name, _ in padded))
    batch = (lengths.shape(first) or (1,))[0]
    batches = lengths.axes_of(batch) if batch != lengths.new else []
    if any(each.batch for each in request.profiles) and not batches:
        raise Decline("--batch has to make the batch dynamic")
    if (longest := max(_stated(lengths, request, tokens), default=_fewest(lengths))) > capacity:
        raise UsageError(f"a call may have {longest} tokens, and the cache has room for {capacity}")
    seen = [each[name].shape[axis] for each in request.samples for name, axis in batches]

    def ranged(profile: ShapeRequest) -> ShapeRequest:
        corners = [{name: x for name, x in each.items() if name not in dict(padded)} for each in profile.corners]
        sizes = {name: each for name, each in profile.dims.items() if name not in gone}
        profile = attrs.evolve(profile, min=corners[0], opt=corners[1], max=corners[2], dims=sizes)
        alone = attrs.evolve(profile, further=())
        defaults = (
            {} if _stated(lengths, alone, tokens) else _each(tokens, Range(1, min(_USUAL_PROMPT, capacity), capacity))
        )
        if profile.batch or not _stated(lengths, alone, batches):
            defaults |= _each(batches, profile.batch or Range(1, 1, max(seen, default=1)))
        return attrs.evolve(profile, dims={**defaults, **sizes}, batch=None)

    request = request.mapped(ranged)
    if request.further or max(_stated(lengths, request, tokens), default=1) == 1:
        return request
    return attrs.evolve(request, further=[_with_one_token(request, tokens)])


def _with_one_token(request: ShapeRequest, tokens: Sequence[Axis]) -> ShapeRequest:
    corners = [
        {name: tuple(1 if (name, at) in tokens else n for at, n in enumerate(shape)) for name, shape in each.items()}
        for each in request.corners
    ]
    return ShapeRequest(corners[0], corners[1], corners[2], {**request.dims, **_each(tokens, Range(1, 1, 1))})


def _fewest(lengths: Lengths) -> int:
    return max(dims.interval(lengths.new)[0], 1)


def _cache_axes(pairs: Sequence[StatePair]) -> list[Axis]:
    return [(each.input, each.axis) for each in pairs if each.axis is not None]


def _each(axes: Sequence[Axis], size: Range) -> dict[str, Range]:
    return {f"{name}.{axis}": size for name, axis in axes}


def _names(lengths: Lengths, axes: Sequence[Axis]) -> set[str]:
    """What `--dim` may call them."""
    declared: Mapping[str | None, Sequence[object]] = {
        x.name: list(x.shape or ()) for x in lengths.program.graph.inputs
    }
    labels = {str(label) for name, axis in axes for label in declared[name][axis : axis + 1]}
    return labels | _each(axes, Range(0, 0, 0)).keys()


def _stated(lengths: Lengths, request: ShapeRequest, axes: Sequence[Axis]) -> list[int]:
    """The sizes that the user gave for any of these axes."""
    names = _names(lengths, axes)
    named = [each.max for profile in request.profiles for name, each in profile.dims.items() if name in names]
    shapes = [corner for profile in request.profiles for corner in profile.corners]
    return named + [size for each in shapes for name, axis in axes for size in each.get(name, ())[axis : axis + 1]]
