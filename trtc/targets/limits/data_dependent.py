"""Limits on random operators, and on those whose result has a length that depends on data."""

from __future__ import annotations

from trtc.analysis import dims
from trtc.targets.limits.predicates import Limit, before, computed, every

_LIKE = "RandomNormalLike RandomUniformLike"
_NMS = "NonMaxSuppression"
_MAX_NMS_BOXES = 5000

# fmt: off
LIMITS = (
    Limit(_LIKE, before(10, 0), lambda s: s.attr("dtype", s[0].dtype) != s[0].dtype, "the dtype attribute is ignored"),
    Limit(_LIKE, every, lambda s: not computed(0)(s), "the input must not be a constant (an initializer)"),
    Limit("NonZero", every, lambda s: not s.shape(), "a scalar input is not supported"),
    Limit(_NMS, every, lambda s: s.shape(1)[1] != 1,
          "the output is sorted by score across classes, where onnxruntime groups it by class"),
    Limit(_NMS, every, lambda s: not dims.at_most(s.shape(1)[2], _MAX_NMS_BOXES),
          f"only the {_MAX_NMS_BOXES} highest-scoring boxes are considered"),
    Limit(_NMS, every, lambda s: not s.has(4), "a missing score_threshold is taken as 0, which drops negative scores"),
    Limit(_NMS, every, lambda s: not s.has(2) or computed(2)(s), "max_output_boxes_per_class must be a constant"),
)
# fmt: on
