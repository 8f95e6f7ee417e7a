"""The arrays of `--inputs`, in the model's own types."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import attrs
import numpy as np

from trtc.errors import UsageError
from trtc.files.feeds import MOST_CHECKED, Feeds, read_feeds
from trtc.runtime.capacity import padded_feed
from trtc.runtime.manifest import Manifest
from trtc.runtime.validate import checked_feed, choose_profile, without_fixed
from trtc.support.arrays import Array, Feed, holding, numpy_dtype

if TYPE_CHECKING:
    from trtc.files.feeds import FeedsLike
    from trtc.onnx_io.load import Source
    from trtc.profiles.request import ShapeRequest


def source_feeds(
    source: Source, shapes: ShapeRequest, given: FeedsLike, most: int | None = None, flag: str = "--inputs"
) -> Feeds:
    """Feeds for a model that is being compiled, each read when it is reached. They lack frozen and unused inputs."""
    from trtc.ir.dtypes import FLOATS, LIMITS  # only now, as trtc.pyz has the rest of this file
    from trtc.onnx_io.fixed_inputs import describe_fixed
    from trtc.onnx_io.image_input import smallest_batch

    inputs, fixed = {value.name: value for value in source.inputs}, describe_fixed(source.fixed)
    dtypes = {name: value.dtype for name, value in inputs.items() if value.dtype and value.dtype in {*FLOATS, *LIMITS}}

    def finish(feed: Feed) -> Feed:
        used = {name: x for name, x in feed.items() if name not in source.unused_inputs}
        typed = {name: typed_input(name, x, dtypes[name].numpy()) if name in dtypes else x for name, x in used.items()}
        return dict(without_fixed(fixed, typed))

    batch = smallest_batch(shapes, source.image, inputs[source.image.input]) if source.image else 1
    return attrs.evolve(Feeds.find(given, source.image, batch, most, flag), finish=finish)


def model_feeds(manifest: Manifest, given: FeedsLike, most: int = MOST_CHECKED) -> list[Feed]:
    """What `--inputs` names, in the model's types, once it fits the first stage's profile."""
    dtypes = {each.name: numpy_dtype(each.dtype) for each in manifest.inputs}
    feeds = []
    for feed in read_feeds(manifest, given, most=most):
        typed = {name: typed_input(name, x, dtypes[name]) if name in dtypes else x for name, x in feed.items()}
        needed = without_fixed(manifest.fixed_inputs or (), typed)
        feeds.append(checked_feed(manifest.inputs, padded_feed(manifest.state, manifest.inputs, needed)))
        choose_profile(manifest.stages[0].inputs, feeds[-1])
    return feeds


def typed_input(name: str, array: Array, dtype: np.dtype[Any]) -> Array:
    """numpy makes float64 unless told, and other tools int32."""
    if (typed := array if array.dtype == dtype else holding(array, dtype)) is None:
        raise UsageError(
            f'--inputs: "{name}" is {array.dtype}, and the model takes {dtype.name}, which cannot hold its values'
        )
    return typed
