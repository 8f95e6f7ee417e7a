"""The arrays of `--inputs`, in the model's own types."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np
import onnx_ir as ir

from trtc.errors import UsageError
from trtc.files.npz import FeedLike, read_feeds
from trtc.ir.dtypes import dtype_name, in_dtype
from trtc.runtime.capacity import padded_feed
from trtc.runtime.manifest import Manifest
from trtc.runtime.validate import checked_feed, choose_profile, without_fixed
from trtc.support.arrays import Array, Feed


def model_feeds(manifest: Manifest, given: FeedLike | Iterable[FeedLike] | None) -> list[Feed]:
    """What `--inputs` names, in the model's types, once it fits the first stage's profile."""
    dtypes = {each.name: ir.DataType.from_numpy(np.dtype(each.dtype)) for each in manifest.inputs}
    feeds = []
    for feed in read_feeds(given):
        typed = {name: typed_input(name, x, dtypes[name]) if name in dtypes else x for name, x in feed.items()}
        needed = without_fixed(manifest.fixed_inputs or (), typed)
        feeds.append(checked_feed(manifest.inputs, padded_feed(manifest.state, manifest.inputs, needed)))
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
