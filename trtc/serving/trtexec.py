"""The trtexec command that builds a stage's ONNX as `trtc build` would."""

from __future__ import annotations

import functools
import shlex
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path

import attrs
import onnx_ir as ir

from trtc.ir.dtypes import BF16, F16, F32, I8
from trtc.ir.nodes import entering_dtypes, operands
from trtc.onnx_io.lift import lift
from trtc.quantization.region import unconstrained
from trtc.runtime.manifest import Manifest, Stage, by_profile
from trtc.runtime.tensorrt import shadowed_input
from trtc.targets import Release, find_target

_LAYER_PRECISIONS = (8, 4)  # the first release whose trtexec takes them
_LONGEST_ARGUMENT = 1 << 17  # bytes, on Linux
_WITHOUT_PRECISION = ("Cast", "DequantizeLinear", "Identity", "If", "Loop", "QuantizeLinear", "Scan", "Shape", "Size")


@attrs.frozen
class Command:
    """`arguments` are empty if trtexec cannot build the stage, and `note` then says why."""

    onnx: str
    releases: Sequence[str]
    arguments: Sequence[str]
    note: str | None = None

    def __str__(self) -> str:
        return shlex.join(self.arguments)


def commands(manifest: Manifest, models: Sequence[ir.Model], folder: Path, plans: Sequence[Path] = ()) -> list[Command]:
    """For each stage, one command for all the target's releases, or one for each group of them that need the same."""
    found = []
    # Outside the folder, which trtc replaces only while it holds nothing else.
    plans = plans or [Path(stage.name).with_suffix(".plan") for stage in manifest.stages]
    for stage, model, plan in zip(manifest.stages, models, plans):
        dtypes = entering_dtypes(model)
        dynamic = {each.name for each in model.graph.inputs if each.shape is None or not each.shape.is_static()}
        ranged = [each.name for each in stage.inputs if each.name in dynamic or each.values]
        pins = functools.cache(functools.partial(_float32_layers, model))
        groups: dict[tuple[tuple[str, ...] | None, str | None], list[Release]] = defaultdict(list)
        for release in find_target(manifest.target).releases:
            pinned = pins() if F16 in dtypes and _LAYER_PRECISIONS <= release.version < (10, 0) else {}
            if obstacle := _obstacle(stage, ranged, release, pinned):
                groups[None, f"{obstacle}; use `trtc build`"].append(release)
            else:
                previews = bool(ranged) and release.pads_to_profile
                tf32 = manifest.allows_tf32(stage)
                needed = (*_shape_flags(stage, ranged), *_builder_flags(tf32, dtypes, release, previews))
                groups[(*needed, *_constraints(pinned)), _caveat(manifest, dtypes, release, previews)].append(release)
        for (flags, note), releases in groups.items():
            program = "tensorrt_rtx" if releases[0].rtx else "trtexec"
            files = [f"--onnx={stage.onnx_in(folder)}", f"--saveEngine={plan}"]
            arguments = [] if flags is None else [program, *files, *flags, *_build_only(releases)]
            found.append(Command(stage.name, [*map(str, releases)], arguments, note))
    return found


def _obstacle(stage: Stage, ranged: Sequence[str], release: Release, pinned: Mapping[str, bool]) -> str | None:
    if odd := [name for name in (*ranged, *pinned) if "," in name or "'" in name]:
        return f'trtexec cannot parse the tensor name "{odd[0]}"'
    if any(len(flag.encode()) >= _LONGEST_ARGUMENT for flag in _constraints(pinned)):
        return "its float32 layers are too many for a command line"
    if ranged and len(by_profile(stage.inputs)) > 1 and release.version < (10, 0):
        return "trtexec builds a single profile before TensorRT 10"
    return None


def _shape_flags(stage: Stage, ranged: Sequence[str]) -> list[str]:
    """trtexec refuses shapes for a static model, and reads those of a shape tensor as its values."""
    profiles, flags = by_profile(stage.inputs) if ranged else [], []
    outputs = {each.name for each in stage.outputs}
    parsed = {name: shadowed_input(name) if name in outputs else name for name in ranged}
    for index, extents in enumerate(profiles):
        if len(profiles) > 1:
            flags.append(f"--profile={index}")
        for corner in ("min", "opt", "max"):
            sizes = {parsed[name]: getattr(extents[name].values or extents[name], corner) for name in ranged}
            flags.append(
                f"--{corner}Shapes=" + ",".join(f"{name}:{'x'.join(map(str, n))}" for name, n in sizes.items())
            )
    return flags


def _float32_layers(model: ir.Model) -> dict[str, bool]:
    """The nodes that compute on float32, after which the parser names its layers, and whether each gives only that."""
    program = lift(model)
    in_int8 = unconstrained(model.graph)
    names = {value.name: node.name or "" for node in model.graph.all_nodes() for value in node.outputs}
    return {
        names[node.outputs[0].name]: all(program.fact(value).dtype == F32 for value in node.outputs)
        for node in program.nodes()
        if node.op_type not in _WITHOUT_PRECISION and node.outputs[0].name in names
        if names[node.outputs[0].name] not in in_int8
        if any(program.fact(value).dtype == F32 and value.const_value is None for value in operands(node))
    }


def _constraints(pinned: Mapping[str, bool]) -> list[str]:
    """Under `--fp16` alone, TensorRT 8 may run any layer in fp16, whatever the graph's casts say."""
    lists = {"--layerPrecisions": list(pinned), "--layerOutputTypes": [name for name in pinned if pinned[name]]}
    flags = [f"{flag}={','.join(f'{name}:fp32' for name in names)}" for flag, names in lists.items() if names]
    return ["--precisionConstraints=obey", *flags] if flags else []


def _builder_flags(tf32: bool, dtypes: set[ir.DataType], release: Release, previews: bool) -> list[str]:
    flags = {
        "--explicitBatch": release.version < (8, 0),
        "--workspace=1024": release.version < (8, 4),  # the default there is 16 MiB
        "--noTF32": not tf32,
        "--fp16": release.version < (10, 0) and F16 in dtypes,
        "--int8": release.version < (10, 0) and I8 in dtypes,
        "--stronglyTyped": release.version >= (10, 0) and not release.rtx and bool(dtypes & {F16, BF16, I8}),
        "--preview=+fasterDynamicShapes0805": previews,  # without it, 8.5 is slower, and wrong more often
    }
    return [flag for flag, is_needed in flags.items() if is_needed]


def _caveat(manifest: Manifest, dtypes: set[ir.DataType], release: Release, previews: bool) -> str | None:
    caveats = {
        "if it fails, drop --preview; only `trtc build` checks the outputs": previews,
        "this release's trtexec has no --layerPrecisions, so check the outputs": F16 in dtypes
        and release.version < _LAYER_PRECISIONS,
        "add the plugins' library with --plugins": bool(manifest.plugins),
    }
    return "; ".join(text for text, applies in caveats.items() if applies) or None


def _build_only(releases: Sequence[Release]) -> list[str]:
    """The flag was renamed. If neither name suits every release, trtexec goes on to time the engine that it saved."""
    if all(release.version >= (8, 6) for release in releases):
        return ["--skipInference"]
    return ["--buildOnly"] if all(release.version <= (8, 6) for release in releases) else []
