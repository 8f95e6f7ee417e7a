"""What the user asks of a model's inputs and outputs: `--outputs`, `--fix-input` and `--image`."""

from __future__ import annotations

from collections.abc import Iterable

import attrs

from trtc.onnx_io.fixed_inputs import FixedLike, read_fixed
from trtc.onnx_io.image_input import ImageLike, read_image, with_image_size
from trtc.onnx_io.kept_outputs import keep_outputs
from trtc.onnx_io.lift import free_inputs
from trtc.onnx_io.load import Source
from trtc.profiles.hints import read_hints
from trtc.profiles.request import ShapeRequest


def with_interface(whole: Source, outputs: str | Iterable[str], fixed: FixedLike, image: ImageLike) -> Source:
    source = keep_outputs(whole, outputs)
    frozen = read_fixed(fixed, whole.model.graph)
    source = attrs.evolve(source, fixed={name: x for name, x in frozen.items() if name not in source.unused_inputs})
    return attrs.evolve(source, image=read_image(image, free_inputs(source)))


def fitted_shapes(request: ShapeRequest, source: Source) -> ShapeRequest:
    """The request without the shapes of inputs that have gone, and with what is known of the sizes to expect."""

    def of_used(profile: ShapeRequest) -> ShapeRequest:
        smallest, usual, largest = (
            {name: shape for name, shape in shapes.items() if name not in source.unused_inputs}
            for shapes in profile.corners
        )
        return attrs.evolve(profile, min=smallest, opt=usual, max=largest)

    request = attrs.evolve(request.mapped(of_used), hints=read_hints(source.model, source.path))
    if (image := source.image) is None:
        return request
    return with_image_size(request, image, next(value for value in source.inputs if value.name == image.input))
