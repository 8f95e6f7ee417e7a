"""What Myelin, TensorRT's fusion compiler, miscompiles. Each was seen on 8.5.2, and is assumed up to TensorRT 10."""

from __future__ import annotations

import itertools

import numpy as np
import onnx_ir as ir

from trtc.analysis.context import Site
from trtc.ir.dtypes import BOOL, FLOATS
from trtc.ir.nodes import attribute, operands
from trtc.targets.limits.predicates import Limit, before

_ELEMENTWISE = "Add And Div Equal Greater GreaterOrEqual Less LessOrEqual Max Mean Min Mod Mul Or Pow Sub Sum Where Xor"
_FILLING = "Clip Concat ConstantOfShape Expand Gather Loop Pad Scan ScatterElements ScatterND Tile"
BROADCASTING = frozenset(_ELEMENTWISE.split())
_FUSED = BROADCASTING | {"Abs", "Cast", "Expand", "Neg", "Not", "Reshape", "Squeeze", "Transpose", "Unsqueeze"}
_FUSED_DEPTH = 8  # the rewrite driver does not revisit a node for a change further above it


def is_lone_infinity(tensor: ir.TensorProtocol | None) -> bool:
    return tensor is not None and tensor.size == 1 and tensor.dtype in FLOATS and bool(np.isinf(tensor.numpy()).all())


def _reads_lone_infinity(site: Site) -> bool:
    if site.node.op_type == "ConstantOfShape":
        return is_lone_infinity(attribute(site.node, "value"))
    return any(is_lone_infinity(value.const_value) for value in operands(site.node))


def _pairs_every_element(site: Site, node: ir.Node) -> bool:
    """Whether two computed operands are each broadcast against the other, as a column is against a row."""
    shapes = [site.analysis.fact(value).shape or () for value in operands(node) if value.const_value is None]
    for left, right in itertools.combinations(shapes, 2):
        sizes = itertools.zip_longest(reversed(left), reversed(right), fillvalue=1)
        if {(True, False), (False, True)} <= {(one == 1, other == 1) for one, other in sizes}:
            return True
    return False


def _casts_pairwise_mask(site: Site) -> bool:
    if site[0].dtype != BOOL or site[0].static_shape is not None:
        return False
    nodes = {site.node}
    for _ in range(_FUSED_DEPTH):
        sources = (value.producer() for node in nodes for value in operands(node))
        nodes = {node for node in sources if node is not None and node.op_type in _FUSED}
        if any(node.op_type in BROADCASTING and _pairs_every_element(site, node) for node in nodes):
            return True
    return False


# fmt: off
LIMITS = (
    Limit(f"{_ELEMENTWISE} {_FILLING}", before(10, 0), _reads_lone_infinity,
          "Myelin can miscompile a one-element infinite constant as a finite number"),
    Limit("Cast", before(10, 0), _casts_pairwise_mask,
          "Myelin can miscompile a reduction over a Cast of a bool mask broadcast as [N,1] x [1,M], if dynamic"),
)
# fmt: on
