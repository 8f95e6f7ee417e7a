"""Whether a target can run a node, and why not."""

from __future__ import annotations

import math
from collections import defaultdict

import attrs
import onnx_ir as ir

from trtc.analysis.context import NotInferable, Site
from trtc.analysis.dims import Origin
from trtc.analysis.facts import Fact
from trtc.analysis.solver import Analysis
from trtc.ir.dtypes import BF16, BOOL, F16, F32, I8, I32, I64, U8, UNDEFINED, dtype_name
from trtc.ir.nodes import READ_BACK, is_anchor, op_of, producer
from trtc.runtime.devices import Release, Target
from trtc.targets.limits import LIMITS, Limit, shape_operands
from trtc.targets.limits.types import wide_constants
from trtc.targets.operators import has_operator
from trtc.targets.opsets import why_inexpressible

MAX_RANK = 8
_ORDINARY_TYPES = frozenset({F32, F16, I32, I64, BOOL})
MAX_ELEMENTS = 2**31 - 1


@attrs.frozen
class Illegality:
    release: Release
    reason: str
    is_missing: bool = False  # the release lacks the operator in every form


class Legality:
    """A target's tables, indexed by operator."""

    def __init__(self, target: Target, analysis: Analysis) -> None:
        self._analysis = analysis
        self._target = target
        self._oldest = min(target.releases, key=lambda release: release.version)
        self._sound: dict[ir.Node, object] = {}  # the operands and facts with which a node was found legal
        self._limits: dict[str, list[tuple[Release, Limit]]] = defaultdict(list)
        for limit in LIMITS:
            if release := next(filter(limit.releases, target.releases), None):
                for op in limit.ops.split():
                    self._limits[op].append((release, limit))

    def why_illegal(self, node: ir.Node) -> Illegality | None:
        """The first reason for which the node is illegal, if there is one."""
        op, site = op_of(node), Site(self._analysis, node)
        if op == READ_BACK:
            return None
        results = [self._analysis.fact(value) for value in node.outputs]
        state = node.inputs, site.facts, results
        if self._sound.get(node) == state:  # only the table's limits look further than that
            return self._check_limits(site)
        if op in self._target.plugins:
            if any(fact.dtype == UNDEFINED or fact.shape is None for fact in results):
                return Illegality(self._oldest, "the model must declare the type and shape of a plugin's outputs")
        elif not has_operator(self._oldest, op):
            return Illegality(self._oldest, "the operator is not supported", is_missing=True)
        for fact in (*site.facts, *results):
            if reason := self._check_tensors(site, fact, results):
                return Illegality(self._oldest, reason)
        if illegality := self._check_limits(site):
            return illegality
        if reason := self._check_operands(site) or why_inexpressible(node, self._target.opset, site.analysis.fact):
            return Illegality(self._oldest, reason)
        # For uint8, and for a further result, it also matters who reads it.
        if len(results) == 1 and U8 not in [fact.dtype for fact in (*site.facts, *results)]:
            self._sound[node] = state
        return None

    def _check_limits(self, site: Site) -> Illegality | None:
        for release, limit in self._limits.get(op_of(site.node), ()):
            try:
                if limit.test(site):
                    return Illegality(release, limit.reason)
            except NotInferable:
                return Illegality(release, f"{limit.reason} (shape and value inference cannot rule this out)")
        return None

    def _check_tensors(self, site: Site, fact: Fact, results: list[Fact]) -> str | None:
        if not fact.is_tensor:
            return "sequence and optional types are not supported"
        if math.prod(size for size in fact.shape or () if isinstance(size, int)) > MAX_ELEMENTS:
            return f"a tensor is {fact}, and tensor volume is limited to {MAX_ELEMENTS:,} elements"
        if fact.shape is not None and len(fact.shape) > MAX_RANK:
            return f"a tensor has {len(fact.shape)} dimensions, and at most {MAX_RANK} are supported"
        if computes_in(self._target, fact.dtype) or fact.dtype == UNDEFINED:
            return None
        if fact.dtype == I8 and site.node.op_type in ("QuantizeLinear", "DequantizeLinear"):
            return None
        if fact.dtype == U8 and self._target.has_uint8_boundary and _converts_at_boundary(site, results[0]):
            return None
        return f"{dtype_name(fact.dtype)} tensors are not supported"

    def _check_operands(self, site: Site) -> str | None:
        node = site.node
        if any(site.analysis.fact(value).origin == Origin.DATA for value in shape_operands(node)):
            return "the output shape is data-dependent, and a shape tensor cannot be computed from tensor data"
        if not self._target.has_int64 and wide_constants(site):
            return "int64 is cast down to int32, and a constant input does not fit"
        return None


def _converts_at_boundary(site: Site, result: Fact) -> bool:
    """uint8 exists only as a model input cast to a float, or a float cast to a model output."""
    node, source = site.node, site.node.inputs[0]
    if node.graph in site.analysis.owners:
        return False
    if is_anchor(node):
        return producer(source, "Cast") is not None
    if node.op_type != "Cast" or source is None:
        return False
    if site[0].dtype == U8:
        return source.is_graph_input() and result.dtype in (F32, F16)
    return site[0].dtype in (F32, F16) and all(is_anchor(use.node) for use in node.outputs[0].uses())


def computes_in(target: Target, dtype: ir.DataType) -> bool:
    """TensorRT 8 reads int64, and keeps 32 bits of it."""
    return dtype in _ORDINARY_TYPES or (dtype == BF16 and target.has_bfloat16)
