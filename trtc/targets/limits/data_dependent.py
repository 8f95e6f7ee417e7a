"""Limits on random operators, and on those whose result has a length that depends on data."""

from __future__ import annotations

from trtc.analysis import dims
from trtc.targets.limits.predicates import Limit, before, computed, every

_LIKE = "RandomNormalLike RandomUniformLike"
_NMS = "NonMaxSuppression"
_MAX_NMS_BOXES = 5000

# fmt: off
LIMITS = (
    Limit(_LIKE, before(10, 0), lambda s: s.attr("dtype", s[0].dtype) != s[0].dtype, "it ignores dtype"),
    Limit(_LIKE, every, lambda s: not computed(0)(s), "its operand must not be a constant"),
    Limit("NonZero", every, lambda s: not s.shape(), "it does not take a scalar"),
    Limit(_NMS, every, lambda s: s.shape(1)[1] != 1, "it orders the boxes by score across classes, not class by class"),
    Limit(_NMS, every, lambda s: not dims.at_most(s.shape(1)[2], _MAX_NMS_BOXES),
          f"it looks at the best {_MAX_NMS_BOXES} boxes only"),
    Limit(_NMS, every, lambda s: not s.has(4), "it takes a missing score threshold for 0"),
    Limit(_NMS, every, lambda s: not s.has(2) or computed(2)(s), "the number of boxes must be a constant"),
)
# fmt: on
