"""The arrays of `--inputs`, in the model's own types."""

from __future__ import annotations

from typing import TYPE_CHECKING

import attrs
import numpy as np
import onnx_ir as ir

from trtc.errors import UsageError
from trtc.files.feeds import MOST_CHECKED, Feeds, read_feeds
from trtc.ir.dtypes import FLOATS, LIMITS, dtype_name, in_dtype
from trtc.onnx_io.fixed_inputs import describe_fixed
from trtc.onnx_io.image_input import smallest_batch
from trtc.onnx_io.load import Source
from trtc.profiles.request import ShapeRequest
from trtc.runtime.manifest import Manifest
from trtc.runtime.validate import checked_feed, choose_profile, without_fixed
from trtc.support.arrays import Array, Feed

if TYPE_CHECKING:
    from trtc.files.feeds import FeedsLike


def source_feeds(
    source: Source, shapes: ShapeRequest, given: FeedsLike, most: int | None = None, flag: str = "--inputs"
) -> Feeds:
    """Feeds for a model that is being compiled, each read when it is reached. They lack frozen and unused inputs."""
    inputs, fixed = {value.name: value for value in source.inputs}, describe_fixed(source.fixed)
    dtypes = {name: value.dtype for name, value in inputs.items() if value.dtype and value.dtype in {*FLOATS, *LIMITS}}

    def finish(feed: Feed) -> Feed:
        used = {name: x for name, x in feed.items() if name not in source.unused_inputs}
        typed = {name: typed_input(name, x, dtypes[name]) if name in dtypes else x for name, x in used.items()}
        return dict(without_fixed(fixed, typed))

    batch = smallest_batch(shapes, source.image, inputs[source.image.input]) if source.image else 1
    return attrs.evolve(Feeds.find(given, source.image, batch, most, flag), finish=finish)


def model_feeds(manifest: Manifest, given: FeedsLike, most: int = MOST_CHECKED) -> list[Feed]:
    """What `--inputs` names, in the model's types, once it fits the first stage's profile."""
    dtypes = {each.name: ir.DataType.from_numpy(np.dtype(each.dtype)) for each in manifest.inputs}
    feeds = []
    for feed in read_feeds(manifest, given, most=most):
        typed = {name: typed_input(name, x, dtypes[name]) if name in dtypes else x for name, x in feed.items()}
        feeds.append(checked_feed(manifest.inputs, without_fixed(manifest.fixed_inputs or (), typed)))
        choose_profile(manifest.stages[0].inputs, feeds[-1])
    return feeds


def typed_input(name: str, array: Array, dtype: ir.DataType) -> Array:
    """numpy makes float64 unless told, and other tools int32."""
    if (typed := array if array.dtype == dtype.numpy() else in_dtype(array, dtype)) is None:
        raise UsageError(
            f'--inputs: "{name}" is {array.dtype}, and the model takes {dtype_name(dtype)}, '
            "which cannot hold its values"
        )
    return typed
