"""An input as the file declares it, with what the user's flags and sample inputs say of it."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence

import attrs
import onnx_ir as ir

from trtc.analysis.dims import MAX_SIZE
from trtc.errors import UsageError
from trtc.ir.dtypes import FLOATS, INTEGERS
from trtc.profiles.defaults import SIZE, Axis, Role
from trtc.profiles.dim_request import Asked, RequestedRange, in_order
from trtc.profiles.request import CORNER_FLAGS, ShapeRequest
from trtc.support.arrays import Array

# Names that exporters give to any dynamic axis, so that two axes with one of them need not be equal.
_PLACEHOLDER = re.compile(r"(?i)[\W_]*(|-?1|none|null|unk|unknown|dyn|dynamic|dim|any|var|variable)[\W_]*")


@attrs.frozen
class Declared:
    name: str
    dtype: ir.DataType
    axes: Sequence[int | str]  # a size, or the label of a dynamic axis
    request: ShapeRequest

    @classmethod
    def read(cls, value: ir.Value, request: ShapeRequest) -> Declared:
        name = value.name or ""
        assert value.dtype is not None
        if value.shape is not None:
            axes = [d if isinstance(d, int) and d >= 0 else getattr(d, "value", None) or "" for d in value.shape]
            return cls(name, value.dtype, axes, request)
        shapes = [shapes[name] for each in request.profiles for shapes in each.corners if name in shapes]
        shapes += [sample[name].shape for sample in request.samples if name in sample]
        if not shapes:
            raise UsageError(f'input "{name}" has no rank; give its shape with --opt-shapes {name}:1x...')
        return cls(name, value.dtype, [""] * len(shapes[0]), request)

    def own_name(self, axis: int) -> str:
        return f"{self.name}.{axis}"

    def shared_name(self, axis: int) -> str | None:
        """The axis's label, if that promises a size equal to other axes with the same one."""
        label = str(self.axes[axis])
        return None if _PLACEHOLDER.fullmatch(label) or self.axes.count(label) > 1 else label

    def place(self, axis: int) -> Axis:
        label = "" if _PLACEHOLDER.fullmatch(str(self.axes[axis])) else str(self.axes[axis])
        width = math.prod(size for size in self.axes if isinstance(size, int))
        is_last = all(isinstance(size, int) for size in self.axes[axis + 1 :])
        return Axis(self.name, axis, len(self.axes), label, self.dtype in FLOATS, width, is_last, self.request.hints)

    @property
    def flags_give_values(self) -> bool:
        """For an integer vector of fixed length, trtexec's flags give values and not a shape."""
        if self.dtype not in INTEGERS or len(self.axes) > 1 or not all(isinstance(size, int) for size in self.axes):
            return False
        stated = [shape for _, shape in self._stated()]
        length = self.axes[0] if self.axes else 1
        return any(list(shape) != self.axes for shape in stated) and all(len(shape) == length for shape in stated)

    def check_flags(self) -> None:
        if self.flags_give_values:
            return
        for flag, shape in self._stated():
            wrong = [axis for axis, (size, got) in enumerate(zip(self.axes, shape)) if size not in (got, str(size))]
            if wrong or len(shape) != len(self.axes) or not all(0 <= size <= MAX_SIZE for size in shape):
                expected, got = ("x".join(str(n) or "?" for n in each) or "a scalar" for each in (self.axes, shape))
                is_batch = wrong == [0] and len(shape) == len(self.axes)
                hint = "; --batch MIN:OPT:MAX makes a fixed batch dynamic" if is_batch else ""
                raise UsageError(f'{flag}: input "{self.name}" is {expected}, which {got} does not fit{hint}')

    def axis_range(self, axis: int) -> RequestedRange:
        seen = [array.shape[axis] for array in self._samples() if array.ndim == len(self.axes)]
        names = self.own_name(axis), str(self.axes[axis])
        requested = self._requested(f'axis {axis} of "{self.name}"', names, axis, self.place(axis), seen)
        if min(requested.stated, default=0) < 0:
            raise UsageError(f'--dim: axis {axis} of "{self.name}" cannot have a negative size')
        return requested

    def element_name(self, index: int) -> str:
        return f"{self.name}[{index}]" if self.axes else self.name

    def element_range(self, index: int) -> RequestedRange:
        seen = [int(array.flat[index]) for array in self._samples() if list(array.shape) == self.axes]
        name = self.element_name(index)
        return self._requested(f'the value of "{name}"', [name], index if self.flags_give_values else None, SIZE, seen)

    def _requested(
        self, what: str, names: Sequence[str], index: int | None, place: Axis | Role, seen: list[int]
    ) -> RequestedRange:
        by_profile = [self._asked(profile, names, index) for profile in self.request.profiles]
        for asked in by_profile:
            if not in_order(asked):
                stated = ", ".join(f"{c} {n}" for c, n in zip(("min", "opt", "max"), asked) if n is not None)
                raise UsageError(f"{what} needs min <= opt <= max, and has {stated}")
        for size in seen:
            if not any(in_order((asked[0], size, asked[2])) for asked in by_profile):
                raise UsageError(f"--inputs: {what} is {size}, which is outside the range asked for")
        return RequestedRange(by_profile, place, tuple(seen))

    def _asked(self, profile: ShapeRequest, names: Sequence[str], index: int | None) -> Asked:
        named = next((attrs.astuple(profile.dims[name]) for name in names if name in profile.dims), (None,) * 3)
        return tuple(
            shapes[self.name][index] if self.name in shapes and index is not None else size
            for shapes, size in zip(profile.corners, named)
        )

    def _stated(self) -> list[tuple[str, tuple[int, ...]]]:
        flags = (pair for profile in self.request.profiles for pair in zip(CORNER_FLAGS, profile.corners))
        return [(flag, shapes[self.name]) for flag, shapes in flags if self.name in shapes]

    def _samples(self) -> list[Array]:
        return [sample[self.name] for sample in self.request.samples if self.name in sample]
