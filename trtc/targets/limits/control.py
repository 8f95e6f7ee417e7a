"""Limits on control flow and recurrent layers."""

from __future__ import annotations

from trtc.analysis.site import Site
from trtc.targets.limits.terms import Limit, before, computed, every, given

_RNNS = "RNN GRU LSTM"


def _branches_differ(site: Site) -> bool:
    then, other = (map(site.analysis.fact, site.attr(name).outputs) for name in ("then_branch", "else_branch"))
    return any(left.shape is None or left.shape != right.shape for left, right in zip(then, other))


def _carried_shape_changes(site: Site) -> bool:
    results = [site.analysis.fact(value).shape for value in site.node.outputs]
    return any(site.shape(index) != results[index - 2] for index in range(2, len(site.node.inputs)))


def _scans_unknown_length(site: Site) -> bool:
    scans = site.node.outputs[len(site.node.inputs) - 2 :]
    return any(site.analysis.fact(value).shape_depends_on_data for value in scans)


# fmt: off
LIMITS = (
    Limit("If", before(8, 2), computed(0), "the condition must be a constant"),
    Limit(_RNNS, every, given("layout"), "it ignores layout"),
    Limit("LSTM", every, given("input_forget"), "it cannot couple the input and forget gates"),
    Limit("If", every, _branches_differ, "both branches must give the same shapes"),
    Limit("Loop", every, _carried_shape_changes, "a carried value must keep its shape"),
    Limit("Loop", every, _scans_unknown_length, "a scan output needs a length that is known before the loop runs"),
    Limit("Loop", every, lambda s: not s.has(1), "it needs the condition to be given"),
)
# fmt: on
