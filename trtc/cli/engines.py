"""What `compile` and `build` say about the engines that they built."""

from __future__ import annotations

from trtc.cli.output import section
from trtc.runtime.manifest import Manifest


def show_engines(manifest: Manifest) -> None:
    stages = manifest.stages
    section("repaired", [f"{stage.engine}: {repair}" for stage in stages for repair in stage.repairs or ()])
    section("tuned", [f"{stage.engine}: {', '.join(stage.tuning)}" for stage in stages if stage.tuning])
    section("int8", [f"{stage.engine}: {stage.int8}" for stage in stages if stage.int8])
    section("engine", dict.fromkeys(stage.check for stage in stages if stage.check))
