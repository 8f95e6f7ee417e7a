"""Which axes of a model's inputs are its batch."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence

import attrs
import onnx_ir as ir

from trtc.errors import UsageError
from trtc.ir.traits import RECURRENT
from trtc.profiles.declared import Declared
from trtc.profiles.defaults import BATCH, Axis
from trtc.profiles.request import Range, ShapeRequest

_LABEL = "batch"


@attrs.frozen
class BatchAxes:
    axes: Mapping[str, int]  # by input name; all samples share the inputs that are left out
    exported: int | None  # the size that the file fixes

    @classmethod
    def find(cls, inputs: Sequence[ir.Value], request: ShapeRequest) -> BatchAxes:
        tensors = [Declared.read(value, request) for value in inputs if isinstance(value.type, ir.TensorType)]
        if not any(each.axes for each in tensors):
            raise UsageError("--batch: no input of the model has an axis")
        dynamic = [each.place(axis) for each in tensors for axis, size in enumerate(each.axes) if isinstance(size, str)]
        named = any("batch" in each.label.lower() for each in dynamic)
        main = max(tensors, key=lambda each: len(each.axes))
        place = int(len(main.axes) == 3 and _is_time_first(main, next(v for v in inputs if v.name == main.name)))
        size = main.axes[place]
        if isinstance(size, int) and not named:
            fixed = {each.name: axis for each in tensors if (axis := _fixed_axis(each, size)) is not None}
            return cls({**fixed, main.name: place}, size)
        chosen = [each for each in dynamic if _is_batch(each, None if named else str(size))]
        own = {} if named else {main.name: place}
        return cls({**{each.input: each.index for each in reversed(chosen)}, **own}, None)

    def made_dynamic(self, inputs: Sequence[ir.Value]) -> list[ir.Value]:
        """The inputs, declared with one dynamic dimension on these axes."""
        return [
            ir.Value(name=value.name, type=value.type, shape=ir.Shape([*shape[:axis], _LABEL, *shape[axis + 1 :]]))
            if (shape := value.shape) is not None and (axis := self.axes.get(value.name or "")) is not None
            else value
            for value in inputs
        ]

    def ranged(self, request: ShapeRequest) -> ShapeRequest:
        """The request, with each profile's `batch` given to these axes."""
        return request.mapped(lambda profile: self._with_range(profile, profile.batch))

    def pinned(self, request: ShapeRequest, size: int) -> ShapeRequest:
        """The request, with `size` on these axes whatever it says of them."""

        def pin(profile: ShapeRequest) -> ShapeRequest:
            smallest, usual, largest = (
                {
                    name: tuple(size if axis == self.axes.get(name) else each for axis, each in enumerate(shape))
                    for name, shape in shapes.items()
                }
                for shapes in profile.corners
            )
            profile = attrs.evolve(profile, min=smallest, opt=usual, max=largest, samples=())
            return self._with_range(profile, Range(size, size, size))

        return request.mapped(pin)

    def _with_range(self, profile: ShapeRequest, span: Range | None) -> ShapeRequest:
        own = {f"{name}.{axis}": span for name, axis in self.axes.items()} if span else {}
        return attrs.evolve(profile, dims={**profile.dims, **own})


def _is_time_first(declared: Declared, value: ir.Value) -> bool:
    """`[time, batch, features]`: by the first axis's name, or because a recurrent layer reads it so."""
    readers = (node for node, index in value.uses() if index == 0 and node.op_type in RECURRENT)
    is_named_so = re.search(r"seq|time|^t$", str(declared.axes[0]).lower()) is not None
    return is_named_so or any(not node.attributes.get_int("layout") for node in readers)


def _fixed_axis(declared: Declared, size: int) -> int | None:
    """The first axis; or the second of three, as in a recurrent state `[layers, batch, width]`."""
    places = (0, 1) if len(declared.axes) == 3 else (0,) if declared.axes else ()
    if declared.flags_give_values:
        return None
    return next((axis for axis in places if declared.axes[axis] == size), None)


def _is_batch(axis: Axis, main_label: str | None) -> bool:
    """By its name; or as a first axis that has no name of a person's choosing, or that of the main input's first."""
    if axis.index > 0 or "batch" in axis.label.lower():
        return axis.role() == BATCH
    return not axis.is_named or axis.label == main_label
