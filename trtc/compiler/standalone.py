"""`--standalone`: working out beforehand what a device with no compiler needs of the ONNX."""

from __future__ import annotations

from pathlib import Path

import attrs

from trtc.backend.tensorrt.building.check import Check
from trtc.backend.tensorrt.building.device import CannotRun
from trtc.backend.tensorrt.building.host import Host
from trtc.quantization.region import unconstrained
from trtc.runtime.manifest import ANSWERS, STANDALONE, Manifest
from trtc.serving.batch_limit import batch_limit
from trtc.standalone.archive import Facts, write_archive


def add_standalone(folder: Path, manifest: Manifest) -> Manifest:
    """Write `trtc.pyz`, and the outputs that it holds engines to, into a folder that is being filled."""
    host = Host(folder, manifest)
    try:
        answers = Check(host, (), None, host.run_stage).settled()
    except CannotRun:  # the build will say that nothing was checked
        answers = None
    if answers and answers.samples:
        answers.write(folder / ANSWERS)
    else:
        answers = None
        (folder / ANSWERS).unlink(missing_ok=True)
    dtypes = [sorted(map(int, each)) for each in host.dtypes]
    in_int8 = [sorted(unconstrained(each.model.graph)) for each in host.sources]
    write_archive(folder / STANDALONE, Facts(dtypes, in_int8, *batch_limit(folder, manifest)))
    return attrs.evolve(manifest, answers=answers and ANSWERS, standalone=STANDALONE)  # type: ignore[arg-type]
