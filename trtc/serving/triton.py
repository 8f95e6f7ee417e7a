"""Triton's `config.pbtxt`, for a plain plan or for the runtime in the Python backend."""

from __future__ import annotations

from trtc.errors import TrtcError
from trtc.runtime.capacity import original_inputs
from trtc.runtime.manifest import Manifest, Tensor, by_profile
from trtc.serving.pbtxt import Enum, Message
from trtc.serving.ports import DYNAMIC, Binding, bindings
from trtc.serving.route import PLAN
from trtc.serving.sequences import IDLE_SECONDS, MOST_OPEN

_TYPES = {
    "bfloat16": "TYPE_BF16",
    "bool": "TYPE_BOOL",
    **{f"float{bits}": f"TYPE_FP{bits}" for bits in (16, 32, 64)},
    **{f"{kind}{bits}": f"TYPE_{kind.upper()}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)},
}
_SEQUENCES = {"max_sequence_idle_microseconds": IDLE_SECONDS * 10**6, "oldest": {"max_candidate_sequences": MOST_OPEN}}


def config(manifest: Manifest, name: str, backend: str, max_batch_size: int) -> Message:
    inputs, outputs = bindings(manifest, manifest.stages[0]) if backend == PLAN else served(manifest)
    if not inputs:
        raise TrtcError("--triton: the model has no input, and Triton serves only models that have one")
    for each in (*inputs, *outputs):
        if each.dtype not in _TYPES or (each.dtype == "bfloat16" and backend != PLAN):
            raise TrtcError(f'--triton: "{each.name}" is {each.dtype}, which Triton\'s {backend} backend cannot pass')
    return {
        "name": name,
        **({"platform": "tensorrt_plan"} if backend == PLAN else {"backend": backend}),
        "max_batch_size": max_batch_size,
        "input": [_tensor(each, max_batch_size) for each in inputs],
        "output": [_tensor(each, max_batch_size) for each in outputs],
        "instance_group": _instances(manifest, backend),
        "dynamic_batching": {} if max_batch_size > 1 else None,
        "sequence_batching": _SEQUENCES if manifest.state else None,
    }


def served(manifest: Manifest) -> tuple[list[Binding], list[Binding]]:
    """What a client sends and gets: the inputs and outputs of the original. It need not send state, nor gets it."""
    state = {each.input: each.output for each in manifest.state.pairs} if manifest.state else {}

    def binding(tensor: Tensor, is_optional: bool = False) -> Binding:
        dims = [DYNAMIC] if tensor.shape is None else [n if isinstance(n, int) else DYNAMIC for n in tensor.shape]
        return Binding(tensor.name, tensor.name, tensor.dtype, dims, is_optional=is_optional)

    inputs = original_inputs(manifest.state, manifest.inputs) if manifest.state else manifest.inputs
    outputs = [binding(each) for each in manifest.outputs if each.name not in state.values()]
    return [binding(each, each.name in state) for each in inputs], outputs


def _instances(manifest: Manifest, backend: str) -> Message | None:
    if backend != PLAN:  # the runtime takes the first GPU itself, so one instance for each would all share it
        return {"count": 1, "kind": Enum("KIND_CPU")}
    profiles = [str(index) for index in range(len(by_profile(manifest.stages[0].inputs)))]
    return {"kind": Enum("KIND_GPU"), "profile": profiles} if len(profiles) > 1 else None


def _tensor(binding: Binding, max_batch_size: int) -> Message:
    # Triton has no size 0, and no empty `dims`. A scalar is declared as [1], and so is a tensor that is only a batch.
    dims = [size or DYNAMIC for size in binding.dims[max_batch_size > 0 :]]
    return {
        "name": binding.name,
        "data_type": Enum(_TYPES[binding.dtype]),
        "dims": dims or [1],
        "reshape": {} if max_batch_size and not dims else None,
        "is_shape_tensor": binding.is_shape_tensor or None,
        "optional": binding.is_optional or None,
    }
