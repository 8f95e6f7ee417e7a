"""Which of Triton's backends serves a model: TensorRT's where a plain plan behaves as the original, else Python's."""

from __future__ import annotations

from collections.abc import Iterator

from trtc.errors import TrtcError, UsageError, suggest
from trtc.runtime.manifest import Manifest
from trtc.serving.ports import bindings

PLAN, RUNTIME = "tensorrt", "python"


def choose_backend(manifest: Manifest, wanted: str | None) -> str:
    if wanted not in (None, PLAN, RUNTIME):
        raise UsageError(f'--triton-backend: unknown backend "{wanted}"' + suggest(str(wanted), (PLAN, RUNTIME)))
    obstacle = next(obstacles(manifest), None)
    if obstacle and wanted == PLAN:
        raise TrtcError(f"--triton-backend {PLAN}: {obstacle}; leave the flag out")
    return wanted or (RUNTIME if obstacle or any(client_duties(manifest)) else PLAN)


def obstacles(manifest: Manifest) -> Iterator[str]:
    """What keeps the TensorRT backend from answering at all."""
    if manifest.state:
        yield "it keeps state between calls"
    if len(manifest.stages) > 1:
        yield "it has stages, and Triton cannot pass a size from one engine to the next"
        return
    inputs, outputs = bindings(manifest, manifest.stages[0])
    if scalars := [each.tensor for each in (*inputs, *outputs) if not each.dims]:
        yield f'"{scalars[0]}" is a scalar, which Triton cannot bind to an engine'
    if len({tuple(each.dims) for each in inputs if each.is_shape_tensor}) > 1:
        yield "its shape tensors differ in length, and Triton keeps one length for an engine"


def client_duties(manifest: Manifest) -> Iterator[str]:
    """How a single plan differs from the original for a client."""
    stage = manifest.stages[0]
    inputs, outputs = bindings(manifest, stage)
    declared = {each.name: each.dtype for each in (*manifest.inputs, *manifest.outputs)}
    for each in (*inputs, *outputs):
        if declared.get(each.tensor, each.dtype) != each.dtype:
            yield f'"{each.name}" is {each.dtype} in the engine, and {declared[each.tensor]} in the original'
        if each.name != each.tensor:
            yield f'the input "{each.tensor}" is also an output, so the engine takes it as "{each.name}"'
    for given in manifest.inputs:
        if given.range or given.values or given.poles:
            yield f'the values of "{given.name}" must be within the range that the manifest gives'
        if all(given.name != each.tensor for each in inputs):
            yield f'the engine has no input "{given.name}"'
    for flag in stage.flags or ():
        yield f'the outputs are valid only while the output "{flag.name}" is all 0'
    for output in stage.outputs:
        if trim := output.trim:
            yield f'only the first "{trim.count}" entries of "{output.name}" along axis {trim.axis} are real'
        elif any("?" in str(size) for size in output.shape or ()):
            yield f'the shape of "{output.name}" may depend on data, which the Triton of JetPack 5 cannot return'
    if stage.exposed:
        yield "the engine has further outputs, which repair it"
