"""Triton's `config.pbtxt`: one for each engine, and an ensemble that joins several."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import attrs

from trtc.errors import TrtcError
from trtc.runtime.manifest import Manifest, Stage, by_profile
from trtc.runtime.tensorrt import shadowed_input
from trtc.serving.pbtxt import Enum, Message
from trtc.serving.ports import DYNAMIC, Binding, bindings

_TYPES = {
    "bfloat16": "TYPE_BF16",
    "bool": "TYPE_BOOL",
    "float16": "TYPE_FP16",
    "float32": "TYPE_FP32",
    "int8": "TYPE_INT8",
    "int32": "TYPE_INT32",
    "int64": "TYPE_INT64",
    "uint8": "TYPE_UINT8",
}


def engine_names(manifest: Manifest, name: str) -> list[str]:
    """The Triton model of each stage. With several, `name` is left for their ensemble."""
    return [name] if len(manifest.stages) == 1 else [f"{name}_stage{index}" for index in range(len(manifest.stages))]


def configs(manifest: Manifest, name: str, max_batch_size: int) -> dict[str, Message]:
    """The configuration of each Triton model, by name."""
    names = engine_names(manifest, name)
    found = {each: _engine(manifest, stage, each, max_batch_size) for each, stage in zip(names, manifest.stages)}
    return found if name in found else {**found, name: _ensemble(manifest, name)}


def served(manifest: Manifest) -> tuple[list[Binding], list[Binding]]:
    """What a client sends and gets. It also gets the sizes, counts and flags that trtc's own runtime would act on."""
    sides = [bindings(manifest, stage) for stage in manifest.stages]
    taken = {each.tensor: each for inputs, _ in sides for each in inputs}
    given = {each.tensor: each for _, outputs in sides for each in outputs}
    checked = [name for stage in manifest.stages for name in stage.read_by_host]
    inputs = [
        attrs.evolve(taken[each.name], name=shadowed_input(each.name) if each.name in given else each.name)
        for each in manifest.inputs
        if each.name in taken
    ]
    return inputs, [given[name] for name in dict.fromkeys([*(each.name for each in manifest.outputs), *checked])]


def _engine(manifest: Manifest, stage: Stage, name: str, max_batch_size: int) -> Message:
    inputs, outputs = bindings(manifest, stage)
    if not inputs:
        raise TrtcError(f"--triton: {stage.name} has no input, and Triton serves only models that have one")
    profiles = [str(index) for index in range(len(by_profile(stage.inputs)))]
    return {
        "name": name,
        "platform": "tensorrt_plan",
        "max_batch_size": max_batch_size,
        "input": [_tensor(each, max_batch_size, "input") for each in inputs],
        "output": [_tensor(each, max_batch_size, "output") for each in outputs],
        "instance_group": {"kind": Enum("KIND_GPU"), "profile": profiles} if len(profiles) > 1 else None,
        "dynamic_batching": {} if max_batch_size > 1 else None,
    }


def _ensemble(manifest: Manifest, name: str) -> Message:
    inputs, outputs = served(manifest)
    sources = {each.tensor: each.name for each in inputs}
    # Triton refuses an ensemble tensor that nothing reads.
    read = {*(each.name for each in outputs), *(each.name for stage in manifest.stages for each in stage.inputs)}
    steps = []
    for model, stage in zip(engine_names(manifest, name), manifest.stages):
        takes, gives = bindings(manifest, stage)
        steps.append(
            {
                "model_name": model,
                "model_version": -1,
                "input_map": _map({each.name: sources.get(each.tensor, each.tensor) for each in takes}),
                "output_map": _map({each.name: each.name for each in gives if each.name in read}),
            }
        )
    return {
        "name": name,
        "platform": "ensemble",
        "max_batch_size": 0,
        # Only an engine's own configuration may call a tensor a shape tensor.
        "input": [_tensor(attrs.evolve(each, is_shape_tensor=False), 0, "input") for each in inputs],
        "output": [_tensor(each, 0, "output") for each in outputs],
        "ensemble_scheduling": {"step": steps},
    }


def _tensor(binding: Binding, max_batch_size: int, side: str) -> Message:
    if not binding.dims:
        way_out = "freeze it with --fix-input, or give it" if side == "input" else "give it"
        raise TrtcError(f'--triton: {side} "{binding.name}" is a scalar, which Triton lacks; {way_out} the shape [1]')
    if binding.dtype not in _TYPES:
        raise TrtcError(f'--triton: {side} "{binding.name}" is {binding.dtype}, which Triton cannot give to an engine')
    # Triton has no size 0, and no empty `dims`: a tensor that is only a batch is declared as [1] and reshaped.
    dims = [size or DYNAMIC for size in binding.dims[max_batch_size > 0 :]]
    return {
        "name": binding.name,
        "data_type": Enum(_TYPES[binding.dtype]),
        "dims": dims or [1],
        "reshape": None if dims else {},
        "is_shape_tensor": binding.is_shape_tensor or None,
    }


def _map(entries: Mapping[str, str]) -> Sequence[Message]:
    return [{"key": key, "value": value} for key, value in entries.items()]
