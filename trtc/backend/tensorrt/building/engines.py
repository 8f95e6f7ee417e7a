"""Building one stage's engines."""

from __future__ import annotations

from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING

import attrs

from trtc.backend.tensorrt.builder import BuildOptions
from trtc.backend.tensorrt.building.device import Gpu
from trtc.errors import trying_to
from trtc.runtime.manifest import Stage
from trtc.support.progress import Progress

if TYPE_CHECKING:
    from trtc.backend.tensorrt.building.host import Host
    from trtc.backend.tensorrt.building.variant import Variant


@attrs.frozen(eq=False)
class Engine:
    options: BuildOptions
    plan: Path
    stage: Stage  # as the manifest is to have it


@attrs.define
class Engines:
    """`options` are the user's, from which each build starts. `builds` counts those of each stage, failed ones too."""

    host: Host
    device: Gpu
    options: BuildOptions
    scratch: Path
    progress: Progress
    builds: Counter[int] = attrs.field(factory=Counter)

    def build(self, index: int, options: BuildOptions, why: str = "", variant: Variant | None = None) -> Engine:
        """`variant` is the one for these options, if the caller has made it already."""
        stages, number = self.host.manifest.stages, sum(self.builds.values())
        stage = attrs.evolve(stages[index], fixed_batches=list(options.fixed_batches) or None)
        model = stage.onnx_in(self.host.folder)
        self.builds[index] += 1
        if options.widened or options.unquantized or options.exposed or options.tuning:
            from trtc.onnx_io.save import save_model

            variant, model = variant or self.host.variant(index, options), self.scratch / model.name
            with trying_to(f"write {model}"):
                save_model(variant.model, model)

        def report(step: str, done: float | None) -> None:
            self.progress(f"{step} {stage.name}{why}", None if done is None else (index + done) / len(stages))

        built = self.device.build(model, stage, options, report)
        with trying_to(f"write the engine of {stage.name}"):
            (plan := self.scratch / f"{number}.engine").write_bytes(built.engine)
        described = attrs.evolve(
            stage,
            engine=Path(stage.name).with_suffix(".engine").name,
            cuda_graph=built.can_replay,
            ports=built.ports,
            repairs=None,
            int8=None,
            exposed=[each for own in variant.exposed.values() for each in own] or None if variant else None,
            tuning=variant.fired or None if variant else None,
        )
        return Engine(options, plan, described)
