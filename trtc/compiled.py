"""The result of a compilation, and writing it as a folder."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path

import attrs
import onnx_ir as ir

from trtc.diagnosis import Diagnosis
from trtc.errors import UsageError
from trtc.folder import replacing_folder
from trtc.ir.save import save_model
from trtc.manifest import FILE_NAME, Manifest
from trtc.progress import Progress


@attrs.frozen
class Compiled:
    """One ONNX model for each stage of `manifest`. They share their weights with the original."""

    stages: Sequence[ir.Model]
    manifest: Manifest
    diagnosis: Diagnosis

    @property
    def model(self) -> ir.Model:
        if len(self.stages) != 1:
            raise UsageError(f"the model was cut into {len(self.stages)} stages; see `stages`")
        return self.stages[0]

    def save(self, folder: str | os.PathLike[str], engines: bool = False, progress: Progress | None = None) -> Manifest:
        """Write a folder that appears whole or not at all. It replaces only a folder that trtc made."""
        with replacing_folder(Path(folder)) as fresh:
            for stage, model in zip(self.manifest.stages, self.stages):
                save_model(model, fresh / stage.onnx)
            (fresh / FILE_NAME).write_text(self.manifest.to_json(), encoding="utf-8")
            if not engines:
                return self.manifest
            from trtc.backend.tensorrt import build_folder

            return build_folder(fresh, progress=progress)
