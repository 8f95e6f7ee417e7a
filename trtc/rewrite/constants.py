"""The constants of one program. Equal small ones are one value, so nodes that read them can be merged."""

from __future__ import annotations

import onnx_ir as ir

from trtc.support.arrays import Array

_MAX_INTERNED = 4096  # elements; a larger tensor is never hashed


class Constants:
    def __init__(self) -> None:
        self._small: dict[tuple[object, ...], ir.Value] = {}

    def of_tensor(self, tensor: ir.TensorProtocol, name: str | None = None) -> ir.Value:
        # A protobuf hands out a fresh copy of its bytes on every read, so those are read once, here.
        is_stored = tensor.size > _MAX_INTERNED and not isinstance(tensor, ir.TensorProtoTensor)
        if is_stored or tensor.dtype == ir.DataType.STRING:
            return ir.Value(name=name, const_value=tensor)
        return self.of_array(tensor.numpy(), name)

    def of_array(self, array: Array, name: str | None = None) -> ir.Value:
        if array.size > _MAX_INTERNED or array.dtype.kind in "OSU":
            return ir.Value(name=name, const_value=ir.tensor(array))
        key = (array.dtype, array.shape, array.tobytes())
        if key not in self._small:
            self._small[key] = ir.Value(name=name, const_value=ir.Tensor(array))
        return self._small[key]
