"""The configuration of DeepStream's `nvinfer`, which loads an engine itself."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import attrs

from trtc.errors import TrtcError
from trtc.files.atomic import replacing_entries
from trtc.files.ownership import check_entries
from trtc.runtime.manifest import FILE_NAME as MANIFEST, Manifest, read_manifest
from trtc.serving.batch_limit import batch_limit
from trtc.serving.deepstream import BILINEAR, LARGEST_BATCH, Preparation, caveats

if TYPE_CHECKING:
    import onnx_ir as ir

FILE_NAME = "config_nvinfer.txt"
_FORMATS = {"rgb": 0, "bgr": 1, "grey": 2}
_MODES = {"int8": 1, "fp16": 2}
_RAW_OUTPUTS = 100  # the network type that no built-in parser reads


@attrs.frozen
class Nvinfer:
    """What was written."""

    path: Path
    batch: int
    notes: Sequence[str]


def write_nvinfer(folder: str | os.PathLike[str], stages: Sequence[ir.Model] = ()) -> Nvinfer:
    """Add the configuration to a compiled folder. `stages` let a folder with no ONNX be batched."""
    folder = Path(folder)
    manifest = read_manifest(folder)
    given, notes = Preparation.of(manifest), caveats(manifest)
    _check_engine(manifest)
    (stage,) = manifest.stages
    largest, reason = batch_limit(folder, manifest, stages)
    batch = min(largest, stage.inputs[0].max[0], LARGEST_BATCH) or 1
    if reason:
        notes.append(f"frames are not batched: {reason}")
    if manifest.plugins:
        notes.append("add the plugins' library as custom-lib-path")
    settings = {
        "gie-unique-id": 1,
        "process-mode": 1,
        # No onnx-file: nvinfer would build an engine from it unasked, without trtc's precision constraints or check.
        "model-engine-file": stage.engine or stage.onnx_in(folder).with_suffix(".engine").name,
        "batch-size": batch,
        "network-mode": _MODES.get(manifest.precision, 0),
        "infer-dims": ";".join(map(str, [given.dims[2], *given.dims[:2]] if given.channels_last else given.dims)),
        "network-input-order": int(given.channels_last),
        "model-color-format": _FORMATS[given.channels],
        "net-scale-factor": given.scale,
        "offsets": ";".join(map(str, given.offsets)),
        "maintain-aspect-ratio": int(given.letterbox),
        "symmetric-padding": int(given.letterbox),
        "scaling-filter": BILINEAR,
        "network-type": _RAW_OUTPUTS,
        "output-tensor-meta": 1,
    }
    old = [FILE_NAME] if os.path.lexists(folder / FILE_NAME) else []
    check_entries(folder, old, "move it")
    with replacing_entries(folder, [folder / name for name in (*old, MANIFEST)]) as fresh:
        lines = ["[property]", *(f"{key}={value}" for key, value in settings.items())]
        (fresh / FILE_NAME).write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")
        attrs.evolve(manifest, deepstream=FILE_NAME).write(fresh)
    return Nvinfer(folder / FILE_NAME, batch, notes)


def _check_engine(manifest: Manifest) -> None:
    """nvinfer writes float32 whatever the input's type, and takes axis 0 of every output for the batch."""
    stage, *later = manifest.stages
    if later:
        raise TrtcError(
            f"--deepstream: nvinfer runs one engine, and the model has {len(manifest.stages)} stages\n"
            "  help: cut it before the sizes that depend on data with --outputs, or add --triton"
        )
    (image,) = stage.inputs
    if image.dtype != "float32":
        way_out = (
            "give --image and --deepstream to `trtc compile`"
            if manifest.inputs[0].dtype != "uint8" or (manifest.image and manifest.image.frames)
            else "add --triton"
        )
        raise TrtcError(f'--deepstream: nvinfer feeds float32, and "{image.name}" is {image.dtype}; {way_out}')
    if image.min[0] > 1:
        raise TrtcError("--deepstream: nvinfer uses profile 0, which must take a single frame; use --batch 1:OPT:MAX")
    declared = manifest.inputs[0].shape or []
    for output in (*stage.outputs, *(stage.exposed or ())):
        if output.dtype in ("bool", "bfloat16"):
            raise TrtcError(f'--deepstream: "{output.name}" is {output.dtype}, which nvinfer lacks')
        if not output.shape or output.shape[0] not in (1, declared[0]) or output.trim:
            raise TrtcError(
                f'--deepstream: nvinfer needs the batch as the first axis of each output, and "{output.name}" is '
                f"{output.shape}\n  help: keep earlier tensors with --outputs"
            )
        if len([each for each in output.shape if isinstance(each, str)]) > 1 and image.min[1:] == image.max[1:]:
            raise TrtcError(
                f'--deepstream: the shape of "{output.name}" depends on data, which nvinfer cannot allocate for\n'
                "  help: keep earlier tensors with --outputs"
            )
