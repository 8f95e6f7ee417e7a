"""Writing a compiled folder into a Triton model repository."""

from __future__ import annotations

import os
import re
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path

import attrs
import onnx_ir as ir

import trtc.serving.deepstream as nvinferserver
from trtc.errors import UsageError
from trtc.files.atomic import replacing_entries
from trtc.runtime.manifest import Manifest, read_manifest
from trtc.serving.batching import Unbatchable, largest_batch
from trtc.serving.ownership import check_default_name, replaceable, sign
from trtc.serving.pbtxt import to_text
from trtc.serving.triton import configs, engine_names, served
from trtc.targets import find_target

_PLAN = Path("1", "model.plan")


@attrs.frozen
class Repository:
    """What was written. Clients ask for the model `name`."""

    path: Path
    name: str
    max_batch_size: int
    plans: Sequence[Path]  # where each stage's engine belongs
    has_plans: bool
    deepstream: Path | None
    notes: Sequence[str]  # what a client or an operator has to know


def write_triton(
    folder: str | os.PathLike[str],
    repository: str | os.PathLike[str],
    name: str | None = None,
    deepstream: bool = False,
    stages: Sequence[ir.Model] = (),
) -> Repository:
    """Serve a compiled folder, with its engines if it has them. The repository's other models are left alone.

    `stages`, as `compile` gave them, let a folder with no ONNX be batched.
    """
    folder, root = Path(folder), Path(repository)
    is_default, name = name is None, model_name(name, folder.resolve())
    manifest, notes = read_manifest(folder), []
    if is_default:
        check_default_name(root / name, manifest.source)
    try:
        max_batch_size = largest_batch(folder, manifest, stages)
    except Unbatchable as reason:
        max_batch_size = 0
        notes.append(f"requests are not batched: {reason}")
    files = {Path(model, "config.pbtxt"): each for model, each in configs(manifest, name, max_batch_size).items()}
    models = [path.parent.name for path in files]
    if deepstream:
        files[Path(name, nvinferserver.FILE_NAME)] = nvinferserver.config(manifest, name, max_batch_size)
        notes += nvinferserver.caveats(manifest)
    plans = [Path(model, _PLAN) for model in engine_names(manifest, name)]
    engines = manifest.engines_in(folder)
    has_plans = engines is not None

    with replacing_entries(root, replaceable(root, name, models)) as fresh:
        for model in models:
            (fresh / model / _PLAN).parent.mkdir(parents=True)  # an ensemble needs its empty version folder too
        for path, message in files.items():
            (fresh / path).write_text(to_text(message), encoding="utf-8")
        for engine, plan in zip(engines or (), plans):
            shutil.copyfile(engine, fresh / plan)
        for model in models:
            sign(fresh / model, name, manifest.source)
    pipeline = root / name / nvinferserver.FILE_NAME if deepstream else None
    notes += _notes(manifest, has_plans)
    return Repository(root, name, max_batch_size, [root / plan for plan in plans], has_plans, pipeline, notes)


def model_name(given: str | None, source: Path) -> str:
    """`given`, or one made from the name of a file. It is a folder's name, and part of a URL."""
    safe = re.sub(r"[^A-Za-z0-9_.-]+", "_", source.stem if given is None else given).lstrip(".-") or "model"
    if given not in (None, safe):
        raise UsageError(f'--model-name: "{given}" must be letters, digits, "_", "." and "-", as in "{safe}"')
    return safe


def _notes(manifest: Manifest, has_plans: bool) -> Iterator[str]:
    target, (inputs, outputs) = find_target(manifest.target), served(manifest)
    declared = {each.name: each.dtype for each in (*manifest.inputs, *manifest.outputs)}
    for each in (*inputs, *outputs):
        if declared.get(each.tensor, each.dtype) != each.dtype:
            yield f'"{each.name}" is {each.dtype} on the server, and {declared[each.tensor]} in the original'
        if each.name != each.tensor:
            yield f'the input "{each.tensor}" is also an output, so clients send it as "{each.name}"'
    is_wide = any(
        "int64" in [*(each.dtype for each in stage.inputs), *(each.dtype for each in stage.outputs)]
        for stage in manifest.stages
    )
    if is_wide and not has_plans and len({release.has_int64 for release in target.releases}) > 1:
        yield "the types are those of TensorRT 8; on a later release `trtc build --triton` writes them again"
    for stage in manifest.stages:
        for size in stage.sizes or ():
            yield f'the outputs are valid only while the output "{size.name}" is in {size.min} to {size.max}'
        for output in stage.outputs:
            if trim := output.trim:
                yield f'clients keep the first "{trim.count}" entries of "{output.name}" along axis {trim.axis}'
    if manifest.plugins:
        yield "the server has to load the plugins' library"
    if target.releases[0].rtx:
        yield "Triton's stock backend is built on TensorRT, which does not load an engine of TensorRT-RTX"
