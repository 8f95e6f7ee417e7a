"""Writing a compiled folder into a Triton model repository."""

from __future__ import annotations

import os
import re
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import attrs

import trtc.serving.deepstream as nvinferserver
from trtc.errors import UsageError
from trtc.files.atomic import replacing_entries
from trtc.runtime.devices import find_target
from trtc.runtime.manifest import STANDALONE, Manifest, read_manifest
from trtc.serving.batch_limit import batch_limit
from trtc.serving.ownership import check_default_name, replaceable, sign
from trtc.serving.pbtxt import to_text
from trtc.serving.python_backend import MODEL_PY
from trtc.serving.route import PLAN, choose_backend, client_duties, obstacles
from trtc.serving.triton import config, served
from trtc.standalone.archive import write_archive

if TYPE_CHECKING:
    import onnx_ir as ir

_VERSION = "1"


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
    backend: str  # Triton's
    is_backend_given: bool


def write_triton(
    folder: str | os.PathLike[str],
    repository: str | os.PathLike[str],
    name: str | None = None,
    deepstream: bool = False,
    stages: Sequence[ir.Model] = (),
    backend: str | None = None,
) -> Repository:
    """Serve a compiled folder, with its engines if it has them. The repository's other models are left alone.

    `stages`, as `compile` gave them, let a folder with no ONNX be batched. Unless `backend` is "tensorrt" or
    "python", it is the first where that takes and gives what the original does.
    """
    folder, root = Path(folder), Path(repository)
    is_default, name = name is None, model_name(name, folder.resolve())
    manifest = read_manifest(folder)
    if is_default:
        check_default_name(root / name, manifest.source)
    is_given, backend = backend is not None, choose_backend(manifest, backend)
    max_batch_size, why_unbatched = batch_limit(folder, manifest, stages)
    flat = [each.name for each in (*manifest.inputs, *manifest.outputs) if len(each.shape or ()) == 1]
    if max_batch_size and flat and not (is_given and backend == PLAN):
        max_batch_size = 0
        why_unbatched = f'clients would see a further axis on "{flat[0]}"; --triton-backend {PLAN} accepts that'
    notes = [f"requests are not batched: {why_unbatched}"] if why_unbatched else []
    files = {"config.pbtxt": config(manifest, name, backend, max_batch_size)}
    if deepstream:
        files[nvinferserver.FILE_NAME] = nvinferserver.config(manifest, name, max_batch_size)
        notes += nvinferserver.caveats(manifest)
    plans = ["model.plan"] if backend == PLAN else [f"{Path(each.name).stem}.plan" for each in manifest.stages]
    engines = manifest.engines_in(folder)

    with replacing_entries(root, replaceable(root, name, [name])) as fresh:
        (version := fresh / name / _VERSION).mkdir(parents=True)
        for file, message in files.items():
            (fresh / name / file).write_text(to_text(message), encoding="utf-8")
        for engine, plan in zip(engines or (), plans):
            shutil.copyfile(engine, version / plan)
        if backend != PLAN:
            _add_runtime(folder, manifest, plans, version)
        sign(fresh / name, name, manifest.source)
    pipeline = root / name / nvinferserver.FILE_NAME if deepstream else None
    notes += _notes(manifest, backend, max_batch_size)
    places = [root / name / _VERSION / plan for plan in plans]
    return Repository(root, name, max_batch_size, places, engines is not None, pipeline, notes, backend, is_given)


def _add_runtime(folder: Path, manifest: Manifest, plans: Sequence[str], version: Path) -> None:
    """A compiled folder that names the plans, even if they are yet to come, with the code that runs it."""
    stages = [attrs.evolve(stage, engine=plan) for stage, plan in zip(manifest.stages, plans)]
    bare = attrs.evolve(
        manifest, stages=stages, answers=None, remainders=None, standalone=None, deepstream=None, checksums=None
    )
    for name in bare.own_files().difference(plans):
        if (folder / name).exists():
            shutil.copyfile(folder / name, version / name)
    bare.write(version)
    write_archive(version / STANDALONE)
    (version / "model.py").write_text(MODEL_PY, encoding="utf-8")


def model_name(given: str | None, source: Path) -> str:
    """`given`, or one made from the name of a file. It is a folder's name, and part of a URL."""
    safe = re.sub(r"[^A-Za-z0-9_.-]+", "_", source.stem if given is None else given).lstrip(".-") or "model"
    if given not in (None, safe):
        raise UsageError(f'--model-name: "{given}" must be letters, digits, "_", "." and "-", as in "{safe}"')
    return safe


def _notes(manifest: Manifest, backend: str, max_batch_size: int) -> Iterator[str]:
    if backend == PLAN:
        yield from client_duties(manifest)
        if any(each.range for each in manifest.outputs):
            yield "an output that holds NaN or an infinity means that fp16 has overflowed"
        if find_target(manifest.target).releases[0].rtx:
            yield "Triton's stock backend does not load an engine of TensorRT-RTX; --triton-backend python does"
    else:
        if reason := next(obstacles(manifest), None) or next(client_duties(manifest), None):
            yield f"not a plain plan, as {reason}"
        if manifest.state:
            yield "clients give each request a sequence_id, and mark the first and last of a sequence"
        yield "the server's Python needs numpy and TensorRT"
    inputs, outputs = served(manifest)
    if padded := [f'"{each.name}"' for each in (*inputs, *outputs) if len(each.dims) == (max_batch_size > 0)]:
        yield f"Triton has no scalars, so clients see a last axis of 1 on {', '.join(padded)}"
    if manifest.plugins:
        yield "the server has to load the plugins' library"
