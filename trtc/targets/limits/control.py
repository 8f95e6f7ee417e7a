"""Limits on control flow and recurrent layers."""

from __future__ import annotations

from collections.abc import Callable, Iterator

import onnx_ir as ir

from trtc.analysis import dims
from trtc.analysis.context import Site, known
from trtc.analysis.dims import Origin
from trtc.analysis.facts import Fact
from trtc.analysis.ops.control import runs_every_trip, varies
from trtc.ir.dtypes import F32, INT32_MAX
from trtc.ir.flow import Worklist
from trtc.ir.nodes import operands, producer, use_count, walk
from trtc.targets.limits.predicates import Limit, before, computed, every, given, rtx, uses_result
from trtc.targets.limits.shapes import shape_operands

_RNNS = "RNN GRU LSTM"
_PLAIN_ACTIVATIONS = frozenset({"Sigmoid", "Tanh", "Relu", "Softsign"})
# Their default alpha and beta are those of onnxruntime's GRU and LSTM.
_SAME_DEFAULTS = frozenset({"HardSigmoid", "LeakyRelu", "Elu"})


def _branch_results(site: Site) -> Iterator[tuple[Fact, Fact]]:
    then, other = (map(site.analysis.fact, site.attr(name).outputs) for name in ("then_branch", "else_branch"))
    return zip(then, other)


def _ranks_differ(site: Site) -> bool:
    return any(left.rank is None or left.rank != right.rank for left, right in _branch_results(site))


def _sizes_differ(site: Site) -> bool:
    return not all(all(map(dims.equal, known(left.shape), known(right.shape))) for left, right in _branch_results(site))


def branches_exclude_each_other(site: Site) -> bool:
    """Whether the branches pin one size to two different numbers."""
    nodes = (*walk(site.attr("then_branch")), *walk(site.attr("else_branch")))
    constraints = (each for node in nodes for each in site.analysis.conditional_constraints.get(node, ()))
    equated = [(each.left, each.right) for each in constraints if each.relation == "=="]
    pins = {(size, number) for sides in equated for size, number in (sides, sides[::-1]) if isinstance(number, int)}
    return len({size for size, _ in pins}) < len(pins)


def _tests_shape_tensor(site: Site) -> bool:
    """Whether the condition follows from an input whose elements also set a size."""

    def origin(value: ir.Value) -> Origin:
        return site.analysis.fact(value).origin

    def sources(value: ir.Value) -> list[ir.Value]:
        return operands(node) if (node := value.producer()) and origin(value) >= Origin.INPUT else []

    def results(value: ir.Value) -> list[ir.Value]:
        return [each for reader in value.consumers() for each in reader.outputs if origin(each) == Origin.INPUT]

    inputs = [value for value in _closure(operands(site.node), sources) if origin(value) == Origin.INPUT]
    return any(value in shape_operands(reader) for value in _closure(inputs, results) for reader in value.consumers())


def _closure(start: list[ir.Value], neighbours: Callable[[ir.Value], list[ir.Value]]) -> set[ir.Value]:
    for value in (pending := Worklist(start)):
        pending.extend(neighbours(value))
    return pending.seen


def _follows_recurrence(site: Site) -> bool:
    def sources(value: ir.Value) -> list[ir.Value]:
        return operands(node) if (node := value.producer()) else []

    return any(producer(value, *_RNNS.split()) for value in _closure(operands(site.node), sources))


def _is_in_branch(site: Site) -> bool:
    owner = site.analysis.owners.get(known(site.node.graph))
    return owner is not None and owner.op_type == "If"


def _is_in_loop(site: Site) -> bool:
    owner = site.analysis.owners.get(known(site.node.graph))
    return owner is not None and (owner.op_type != "If" or _is_in_loop(Site(site.analysis, owner)))


def _squeezes_in_branch(site: Site) -> bool:
    return _is_in_branch(site) and site.node in site.analysis.conditional_constraints


def _drops_scan_output_in_branch(site: Site) -> bool:
    stacks = site.node.outputs[_carried_count(site) :] if site.node.op_type == "Scan" else site.node.outputs[:1]
    return _is_in_branch(site) and not all(map(use_count, stacks))


def unread_in_branch(site: Site) -> list[int]:
    """The loop-carried values whose initial value an If branch computes, and whose final value it never reads."""
    if not _is_in_branch(site):
        return []
    pairs = enumerate(zip(site.node.inputs[2:], site.node.outputs))
    return [at for at, (start, end) in pairs if start and start.graph is site.node.graph and not use_count(end)]


def _counts_in_branch(site: Site) -> bool:
    return _is_in_branch(site) and site.constant(0) is not None and use_count(site.attr("body").inputs[0]) > 0


def _pads_slice_in_branch(site: Site) -> bool:
    def sources(value: ir.Value) -> list[ir.Value]:
        node = value.producer()
        return operands(node)[:1] if node and node.graph is site.node.graph else []

    if not _is_in_branch(site) or site.attr("mode") not in ("constant", "edge") or not computed(1)(site):
        return False
    return any(producer(value, "Slice") and sources(value) for value in _closure(operands(site.node)[:1], sources))


def _carried_count(site: Site) -> int:
    body: ir.Graph = site.attr("body")
    return len(body.inputs) - int(2 if site.node.op_type == "Loop" else site.attr("num_scan_inputs"))


def _carried_shape_changes(site: Site) -> bool:
    first = 2 if site.node.op_type == "Loop" else 0
    results = site.node.outputs[: _carried_count(site)]
    return any(site.shape(index) != site.analysis.fact(value).shape for index, value in enumerate(results, first))


def _sizes_vary(site: Site) -> bool:
    shapes = (site.analysis.fact(value).shape or () for node in site.attr("body") for value in node.outputs)
    return any(varies(site, size) for size in {size for shape in shapes for size in shape})


def _scan_length_is_unknown(site: Site) -> bool:
    has_scan_outputs = len(site.node.outputs) > _carried_count(site)
    return has_scan_outputs and not (site.has(0) and runs_every_trip(site.node) and site[0].origin < Origin.DATA)


def _trips_are_unusable(site: Site) -> bool:
    """The parsers read a trip count of INT32_MAX or more as none, and then provide no iteration number."""
    if site.has(0):
        return (site[0].ints or (0,))[0] >= INT32_MAX
    return use_count(site.attr("body").inputs[0]) > 0


def _lacks_condition(site: Site) -> bool:
    needs_one = use_count(site.attr("body").inputs[1]) or not runs_every_trip(site.node) or not _carried_count(site)
    return bool(needs_one) and not site.has(1)


def _scans_negative_axis(site: Site) -> bool:
    return any(axis < 0 for side in ("input", "output") for axis in site.attr(f"scan_{side}_axes", ()))


def _directions_differ(site: Site) -> bool:
    names = list(site.attr("activations", ()))
    return site.attr("direction") == "bidirectional" and names[: len(names) // 2] != names[len(names) // 2 :]


def _may_keep_initial_state(site: Site) -> bool:
    has_state = site.has(5) or site.has(6)
    return site.has(4) and has_state and uses_result(1)(site) and known(site[4].value_range)[0] < 1


def _misreads_activations(site: Site) -> bool:
    native = _PLAIN_ACTIVATIONS if site.node.op_type == "RNN" else _PLAIN_ACTIVATIONS | _SAME_DEFAULTS
    return given("activation_alpha", "activation_beta")(site) or not native.issuperset(site.attr("activations", ()))


# fmt: off
LIMITS = (
    Limit("If", before(8, 2), computed(0), "the condition must be a constant (an initializer)"),
    Limit("If", every, _ranks_differ, "the outputs of then_branch and else_branch must have the same rank"),
    Limit("If", every, _sizes_differ, "the outputs of then_branch and else_branch must have the same shape"),
    Limit("If", every, branches_exclude_each_other,
          "the shapes of both branches are checked on every run, and no input shape satisfies both"),
    Limit("If", rtx, _tests_shape_tensor, "the build fails if an input of the condition is also a shape tensor"),
    Limit("Elu Selu", rtx, _is_in_branch, "the build can fail inside an If branch"),
    Limit(f"{_RNNS} Scan", every, _drops_scan_output_in_branch, "in an If branch, the per-step output must be used"),
    Limit("Squeeze", every, _squeezes_in_branch,
          "inside an If branch, the squeezed dimension must be 1 even when the other branch runs"),
    Limit("Pad", rtx, _pads_slice_in_branch, "the build fails inside an If branch on non-constant pads after a Slice"),
    Limit("Loop Scan", every, _carried_shape_changes, "a loop-carried tensor must keep its shape across iterations"),
    Limit("Loop Scan", every, _sizes_vary, "shapes in the body must not change between iterations"),
    Limit("Loop", every, _scan_length_is_unknown, "a scan output needs a trip count that is known in advance"),
    Limit("Loop", every, _trips_are_unusable, "the loop needs a trip count that fits in int32"),
    Limit("Loop", every, _lacks_condition, "the cond input is required"),
    Limit("Loop", rtx, _counts_in_branch,
          "the build fails inside an If branch if the body reads the iteration number and the trip count is constant"),
    Limit("Loop", rtx, unread_in_branch, "in an If branch, the final value of a loop-carried tensor must be used"),
    Limit("Conv ConvTranspose Pad Resize", before(10, 0), _is_in_loop,
          "Myelin compiles every loop, and cannot build this operator there"),
    Limit("AveragePool", before(10, 0), lambda s: s.attr("count_include_pad") and _is_in_loop(s),
          "Myelin compiles every loop, and has no count_include_pad"),
    Limit("Scan", every, lambda s: not _carried_count(s), "at least one state variable is required"),
    Limit("Scan", every, _scans_negative_axis, "negative scan_input_axes and scan_output_axes are misread"),
    Limit(_RNNS, every, given("layout"), "the layout attribute is ignored"),
    Limit(_RNNS, every, lambda s: not given("hidden_size")(s), "the hidden_size attribute is required"),
    Limit(_RNNS, every, _directions_differ, "both directions must have the same activations"),
    Limit(_RNNS, every, _misreads_activations, "this activation is not supported, or its alpha and beta are misread"),
    Limit(_RNNS, every, lambda s: s.has(4) and s[0].dtype != F32, "sequence_lens is supported only with float32 data"),
    Limit("Elu", rtx, _follows_recurrence, "the build can fail after an RNN, GRU or LSTM"),
    Limit(_RNNS, every, _may_keep_initial_state, "a sequence length of 0 gives the initial state, not zeros"),
    Limit("LSTM", every, given("input_forget"), "input_forget=1 is not supported"),
    Limit("LSTM", every, given("clip"), "clip is applied to the cell state too, unlike in onnxruntime"),
)
# fmt: on
