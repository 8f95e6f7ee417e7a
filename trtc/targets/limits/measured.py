"""Forms that the documentation allows, and that a real parser or builder refused or got wrong.

Each was seen on TensorRT 8.5.2 or TensorRT-RTX, and covers the other releases whose parser has the same code.
"""

from __future__ import annotations

from trtc.analysis.site import Site
from trtc.ir.dtypes import BOOL
from trtc.targets.limits.terms import Limit, before, every


def _joins_bools_on_free_axis(site: Site) -> bool:
    axis = site.attr("axis")
    return site[0].dtype == BOOL and any(not isinstance(site.shape(i)[axis], int) for i in range(len(site.facts)))


# fmt: off
LIMITS = (
    Limit("Concat", before(8, 6), _joins_bools_on_free_axis, "it cannot join bools along a free axis"),
    Limit("LpPool", every, lambda s: s.attr("p") not in (1, 2), "p must be 1 or 2"),
    Limit("GridSample", every, lambda s: s.attr("mode") == "cubic" and s.attr("padding_mode") != "zeros",
          "it pads a cubic sample differently"),
    Limit("NonMaxSuppression", every, lambda s: s.shape(1)[1] != 1, "it does not order the rows by class"),
    Limit("NonMaxSuppression", every, lambda s: not s.has(4), "with no threshold it drops negative scores"),
)
# fmt: on
