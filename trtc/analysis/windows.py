"""The geometry of convolutions and pools, with every default and `auto_pad` resolved."""

from __future__ import annotations

from collections.abc import Sequence

import attrs
import onnx_ir as ir

from trtc.analysis import dims
from trtc.analysis.dims import Dim
from trtc.ir.nodes import attribute


@attrs.frozen
class Window:
    """How a kernel moves along one spatial axis."""

    kernel: Dim
    stride: int
    dilation: int
    before: Dim  # padding; what is cropped, for a transposed convolution
    after: Dim
    output: Dim

    @property
    def reach(self) -> Dim:
        return (self.kernel - 1) * self.dilation + 1


def sliding_windows(node: ir.Node, sizes: Sequence[Dim], kernel: Sequence[Dim]) -> list[Window]:
    """The windows of a convolution or pool over spatial `sizes`."""
    mode, windows = attribute(node, "auto_pad", "NOTSET"), []
    for size, window in zip(sizes, _declared(node, kernel), strict=True):
        if mode.startswith("SAME"):
            output = dims.ceil_div(size, window.stride)
            window = _padded(window, dims.maximum((output - 1) * window.stride + window.reach - size, 0), mode)
        elif attribute(node, "ceil_mode"):
            # A window may hang over the end, but may not start in the padding there.
            last = dims.ceil_div(size + window.before + window.after - window.reach, window.stride)
            output = dims.minimum(last, (size + window.before - 1) // window.stride) + 1
        else:
            output = (size + window.before + window.after - window.reach) // window.stride + 1
        windows.append(attrs.evolve(window, output=output))
    return windows


def transposed_windows(node: ir.Node, sizes: Sequence[Dim], kernel: Sequence[Dim]) -> list[Window]:
    """The windows of a ConvTranspose. `output_padding` is not taken off `after`."""
    mode, requested = attribute(node, "auto_pad", "NOTSET"), attribute(node, "output_shape")
    extra = attribute(node, "output_padding", (0,) * len(kernel))
    windows = []
    for axis, (size, window) in enumerate(zip(sizes, _declared(node, kernel), strict=True)):
        full = (size - 1) * window.stride + window.reach + extra[axis]
        if requested:
            output: Dim = requested[axis - len(kernel)]
            window = _padded(window, dims.maximum(full - output, 0), mode)
        else:
            if mode.startswith("SAME"):
                window = _padded(window, dims.maximum(full - size * window.stride, 0), mode)
            output = full - window.before - window.after
        windows.append(attrs.evolve(window, output=output))
    return windows


def _declared(node: ir.Node, kernel: Sequence[Dim]) -> list[Window]:
    count = len(kernel)
    strides, dilations = (attribute(node, name, (1,) * count) for name in ("strides", "dilations"))
    pads = attribute(node, "pads", (0,) * 2 * count)
    return [Window(kernel[i], strides[i], dilations[i], pads[i], pads[count + i], 0) for i in range(count)]


def _padded(window: Window, total: Dim, mode: str) -> Window:
    before = total // 2 if mode == "SAME_UPPER" else total - total // 2
    return attrs.evolve(window, before=before, after=total - before)
