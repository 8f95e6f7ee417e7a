"""The forms of each operator that a release rejects or miscompiles, in one table for each family."""

from trtc.targets.limits import (
    control,
    data_dependent,
    myelin,
    operands,
    rtx_branches,
    shapes,
    spatial,
    strong_typing,
    types,
)
from trtc.targets.limits.predicates import Limit
from trtc.targets.limits.shapes import SHAPE_OPERANDS, shape_operands

__all__ = ["LIMITS", "SHAPE_OPERANDS", "Limit", "shape_operands"]

LIMITS = (
    *types.LIMITS,
    *operands.LIMITS,
    *shapes.LIMITS,
    *spatial.LIMITS,
    *control.LIMITS,
    *data_dependent.LIMITS,
    *strong_typing.LIMITS,
    *myelin.LIMITS,
    *rtx_branches.LIMITS,
)
