"""The one operator of trtc's own: a size that the host reads from one stage, and hands to the next."""

from __future__ import annotations

from trtc.analysis.context import Site, infers, known
from trtc.analysis.facts import Fact
from trtc.ir.dtypes import I32
from trtc.ir.nodes import READ_BACK


@infers(READ_BACK)
def read_back(site: Site) -> Fact:
    """The operand unchanged. From here on it is a symbol with a range, as an input's dimension is."""
    return Fact(I32, (1,), (known(site.node.meta.get(READ_BACK)).dim,))
