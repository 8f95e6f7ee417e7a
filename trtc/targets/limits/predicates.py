"""`Limit`, and the predicates that the tables share."""

from __future__ import annotations

from collections.abc import Callable, Container
from typing import Any, TypeAlias

import attrs
import onnx_ir as ir

from trtc.analysis.context import Site
from trtc.ir.nodes import operand, use_count
from trtc.runtime.devices import Release

Releases: TypeAlias = Callable[[Release], bool]
Test: TypeAlias = Callable[[Site], Any]


@attrs.frozen
class Limit:
    """On `releases`, a node of one of `ops` is illegal if `test` holds, or needs a fact that is unknown."""

    ops: str
    releases: Releases
    test: Test
    reason: str


def every(release: Release) -> bool:
    return True


def rtx(release: Release) -> bool:
    return release.rtx


def before(major: int, minor: int) -> Releases:
    return lambda release: release.version < (major, minor)


def always(site: Site) -> bool:
    return True


def computed(*indices: int) -> Test:
    return lambda site: any(v is not None and v.const_value is None for v in (operand(site.node, i) for i in indices))


def typed(dtypes: Container[ir.DataType], index: int = 0) -> Test:
    return lambda site: site[index].dtype in dtypes


def given(*names: str) -> Test:
    """Any of these attributes differs from its default."""
    return lambda site: any(name in site.node.attributes for name in names)


def uses_result(first: int) -> Test:
    return lambda site: any(use_count(value) for value in site.node.outputs[first:])
