"""The forms of each operator that a release refuses, or builds and gets wrong. One table a family."""

from trtc.targets.limits import control, data, forms, fusion, nesting, spatial, types
from trtc.targets.limits.shapes import SHAPE_OPERANDS, shape_operands
from trtc.targets.limits.terms import Limit

__all__ = ["LIMITS", "SHAPE_OPERANDS", "Limit", "shape_operands"]

LIMITS = (*types.LIMITS, *forms.LIMITS, *spatial.LIMITS, *control.LIMITS, *data.LIMITS, *fusion.LIMITS, *nesting.LIMITS)
