"""The forms of each operator that a release refuses, or builds and gets wrong. One table a family."""

from trtc.targets.limits import control, data, forms, spatial, types
from trtc.targets.limits.terms import Limit

__all__ = ["LIMITS", "SHAPE_OPERANDS", "Limit"]

LIMITS = (*types.LIMITS, *forms.LIMITS, *spatial.LIMITS, *control.LIMITS, *data.LIMITS)

# The operands that TensorRT reads as shape tensors, which it must evaluate before any data.
SHAPE_OPERANDS: dict[str, tuple[int, ...]] = {
    "ConstantOfShape": (0,),
    "Expand": (1,),
    "Pad": (1,),
    "Range": (0, 1, 2),
    "Reshape": (1,),
    "Resize": (2, 3),
    "Slice": (1, 2, 3, 4),
    "Split": (1,),
    "Tile": (1,),
    "TopK": (1,),
}
