"""The inputs and outputs of each stage's engine, whether or not it has been built."""

from __future__ import annotations

from collections.abc import Sequence

import attrs

from trtc.runtime.devices import find_target
from trtc.runtime.manifest import Manifest, Port, Stage
from trtc.runtime.tensorrt import shadowed_input

DYNAMIC = -1


@attrs.frozen
class Binding:
    """`name` is the engine's, and `tensor` the manifest's. They differ for an input that is also an output."""

    name: str
    tensor: str
    dtype: str
    dims: Sequence[int]
    is_shape_tensor: bool = False
    is_optional: bool = False


def bindings(manifest: Manifest, stage: Stage) -> tuple[list[Binding], list[Binding]]:
    """Inputs and outputs. An engine that is not built yet is taken to be one of the target's oldest release."""
    built = {each.name: each for each in stage.ports or ()}
    has_int64, results = find_target(manifest.target).has_int64, {each.name for each in stage.outputs}

    def binding(name: str, tensor: str, dtype: str, dims: Sequence[int], is_shape_tensor: bool = False) -> Binding:
        port = built.get(name) or Port(name, "int32" if dtype == "int64" and not has_int64 else dtype, is_shape_tensor)
        return Binding(name, tensor, port.dtype, dims, port.is_shape_tensor)

    inputs = []
    for each in stage.inputs:
        corners = [shape for extent in each.extents for shape in (extent.min, extent.max)]
        dims = [sizes[0] if len(set(sizes)) == 1 else DYNAMIC for sizes in zip(*corners)]
        name = shadowed_input(each.name) if each.name in results else each.name
        inputs.append(binding(name, each.name, each.dtype, dims, each.values is not None))
    outputs = [
        binding(each.name, each.name, each.dtype, [n if isinstance(n, int) else DYNAMIC for n in each.shape or ()])
        for each in (*stage.outputs, *(stage.exposed or ()))
    ]
    return inputs, outputs
