"""The result of a compilation, and writing it as a folder."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import attrs
import onnx_ir as ir

from trtc.errors import UsageError
from trtc.files.atomic import replacing_folder
from trtc.files.npz import write_arrays
from trtc.onnx_io.save import save_model
from trtc.pipeline.diagnosis import Diagnosis
from trtc.runtime.manifest import ANSWERS, REMAINDERS, Manifest, read_manifest
from trtc.support.progress import Progress

if TYPE_CHECKING:
    from trtc.accuracy.samples import Answers
    from trtc.support.arrays import Array


@attrs.frozen
class Compiled:
    """One ONNX model for each stage of `manifest`. They share their weights with the original."""

    stages: Sequence[ir.Model]
    manifest: Manifest
    diagnosis: Diagnosis
    answers: Answers | None = None  # which engines are checked against
    remainders: Mapping[str, Array] = attrs.field(factory=dict)  # of the weights that were rounded to fp16

    @property
    def model(self) -> ir.Model:
        if len(self.stages) != 1:
            raise UsageError(f"the model was cut into {len(self.stages)} stages; see `stages`")
        return self.stages[0]

    def save(
        self,
        folder: str | os.PathLike[str],
        engines: bool = False,
        progress: Progress | None = None,
        onnx: bool = True,
        standalone: bool = False,
    ) -> Manifest:
        """Write a folder that appears whole or not at all. It replaces only a folder that trtc made."""
        if not (onnx or engines):
            raise UsageError("there is nothing to save with neither ONNX nor engines")
        answers = self.answers if self.answers and self.answers.samples else None
        names = {"answers": answers and ANSWERS, "remainders": REMAINDERS if self.remainders else None}
        manifest = attrs.evolve(self.manifest, checksums={}, **names)  # type: ignore[arg-type]
        with replacing_folder(Path(folder), Path(manifest.source.path) if manifest.source else None) as fresh:
            for stage, model in zip(manifest.stages, self.stages):
                save_model(model, stage.onnx_in(fresh))
            if answers:
                answers.write(fresh / ANSWERS)
            if self.remainders:
                write_arrays(fresh / REMAINDERS, self.remainders)
            if standalone:
                from trtc.compiler.standalone import add_standalone

                manifest = add_standalone(fresh, manifest)
            manifest.write(fresh)
            if engines:
                from trtc.backend.tensorrt import build_folder

                manifest = build_folder(fresh, progress=progress)
            if not onnx:
                _drop_onnx(fresh, manifest)
            return read_manifest(fresh)


def _drop_onnx(folder: Path, manifest: Manifest) -> None:
    stages = [attrs.evolve(stage, onnx=None) for stage in manifest.stages]
    bare = attrs.evolve(manifest, stages=stages, remainders=None)
    for name in manifest.own_files() - bare.own_files():
        (folder / name).unlink(missing_ok=True)
    bare.write(folder)
