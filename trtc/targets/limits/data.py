"""Limits on random operators, and on those whose result has a length that depends on data."""

from __future__ import annotations

from trtc.targets.limits.terms import Limit, before, computed, every

_LIKE = "RandomNormalLike RandomUniformLike"

# fmt: off
LIMITS = (
    Limit(_LIKE, before(10, 0), lambda s: s.attr("dtype", s[0].dtype) != s[0].dtype, "it ignores dtype"),
    Limit(_LIKE, every, lambda s: not computed(0)(s), "its operand must not be a constant"),
    Limit("NonMaxSuppression", every, lambda s: s.shape(1)[1] != 1, "it does not order the rows by class"),
    Limit("NonMaxSuppression", every, lambda s: not s.has(4), "with no threshold it drops negative scores"),
)
# fmt: on
