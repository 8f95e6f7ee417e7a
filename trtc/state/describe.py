"""What the summary says of a model's state."""

from __future__ import annotations

from collections.abc import Iterator

from trtc.errors import listed
from trtc.runtime.manifest import Manifest

_MOST_NAMED = 3


def describe_state(manifest: Manifest) -> Iterator[str]:
    if (state := manifest.state) is None:
        return
    yield listed((f'"{each.output}" feeds "{each.input}"' for each in state.pairs), _MOST_NAMED)
    kept = {each.input for each in state.pairs}
    if narrow := {x.name for stage in manifest.stages for x in stage.inputs if x.name in kept and x.dtype == "float16"}:
        yield f"{len(narrow)} of {len(kept)} are kept in fp16"
    if state.capacity:
        yield f"the caches hold {state.capacity} tokens, and are updated in place; change that with --capacity"
    if state.why_growing:
        yield f"the caches grow, so no CUDA graph is replayed: {state.why_growing}"
