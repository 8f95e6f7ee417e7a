"""How many requests a server may join: as the compiler proves it, or as `trtc.pyz` remembers."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from trtc.runtime.manifest import Manifest
from trtc.standalone import HAS_COMPILER
from trtc.standalone.archive import Facts

if TYPE_CHECKING:
    import onnx_ir as ir


def batch_limit(folder: Path, manifest: Manifest, models: Sequence[ir.Model] = ()) -> tuple[int, str | None]:
    """The largest batch, or 0 and the reason."""
    if not HAS_COMPILER:
        facts = Facts.read(folder)
        return facts.largest_batch, facts.why_unbatched
    from trtc.serving.batching import Unbatchable, largest_batch

    try:
        return largest_batch(folder, manifest, models), None
    except Unbatchable as reason:
        return 0, str(reason)
