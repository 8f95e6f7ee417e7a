"""If, Loop and Scan."""

from __future__ import annotations

from collections.abc import Sequence

import onnx_ir as ir

from trtc.analysis.dims import Origin
from trtc.analysis.ops.control import runs_every_trip
from trtc.backend.tensorrt.api import Layer, Tensor
from trtc.backend.tensorrt.network import Network, Result, converts
from trtc.ir.dtypes import I32, I64, INT32_MAX
from trtc.ir.nodes import attribute, captures, operand, use_count
from trtc.rewrite.builder import Builder, Decline


def _captured(net: Network, b: Builder, node: ir.Node) -> dict[ir.Value, Tensor]:
    """The data that the node's subgraphs read from outside. Sizes need no way in."""
    return {value: net[value] for value in captures(node) if b.fact(value).origin == Origin.DATA}


@converts("If")
def if_(net: Network, b: Builder, node: ir.Node) -> list[Result]:
    if decided := b.fact(node.inputs[0]).ints:
        return net.subgraph(attribute(node, "then_branch" if decided[0] else "else_branch"), _captured(net, b, node))
    conditional = net.layer("if_conditional")
    net.adopt(conditional.set_condition(net.scalar(node.inputs[0])))
    inside = {value: net.adopt(conditional.add_input(t)).get_output(0) for value, t in _captured(net, b, node).items()}
    branches = [net.subgraph(attribute(node, name), inside) for name in ("then_branch", "else_branch")]
    # A branch must compute its result, even if it only passes a tensor on.
    pairs = [[net.add("identity", tensor) for tensor in pair] for pair in zip(*branches)]
    return [net.adopt(conditional.add_output(*pair)).get_output(0) for pair in pairs]


class _Loop:
    def __init__(self, net: Network) -> None:
        self._net = net
        self._loop = net.layer("loop")

    def limit(self, kind: str, tensor: Tensor) -> None:
        self._net.adopt(self._loop.add_trip_limit(tensor, getattr(self._net.trt.TripLimit, kind)))

    def carry(self, initial: Tensor) -> Layer:
        return self._net.adopt(self._loop.add_recurrence(initial))

    def iterate(self, tensor: Tensor, axis: int, reverse: bool) -> Tensor:
        return self._net.adopt(self._loop.add_iterator(tensor, axis, reverse)).get_output(0)

    def close(self, carried: Sequence[Layer], updates: Sequence[Tensor]) -> list[Tensor]:
        """Feed `updates` to the next trip. Returns the values after the last."""
        for layer, update in zip(carried, updates):
            _ = update.dtype  # once the cycle is closed, TensorRT may fail to infer it
            layer.set_input(1, update)
        last = self._net.trt.LoopOutput.LAST_VALUE
        return [self._net.adopt(self._loop.add_loop_output(each.get_output(0), last)).get_output(0) for each in carried]

    def stack(self, tensor: Tensor, count: Tensor, axis: int = 0, reverse: bool = False) -> Tensor:
        kinds = self._net.trt.LoopOutput
        layer = self._net.adopt(
            self._loop.add_loop_output(tensor, kinds.REVERSE if reverse else kinds.CONCATENATE, axis)
        )
        layer.set_input(1, count)
        return layer.get_output(0)


@converts("Loop")
def loop(net: Network, b: Builder, node: ir.Node) -> list[Result]:
    body, trips, condition = attribute(node, "body"), operand(node, 0), operand(node, 1)
    index, still_going, *states = body.inputs
    count = net.scalar(b.Max(b.Min(trips, INT32_MAX), 0) if trips else b.constant(INT32_MAX), I32)
    bound = _captured(net, b, node)
    initial = [net[value] for value in node.inputs[2:]]
    made, zero = _Loop(net), net[b.constant(0, I32)]
    counter, carried = made.carry(zero), [made.carry(tensor) for tensor in initial]
    following = net.elementwise("SUM", counter.get_output(0), net[b.constant(1, I32)])
    counter.set_input(1, following)
    bound[index] = net.cast(counter.get_output(0), I32, I64)
    bound[still_going] = net.at_rank(b.constant(True), len(b.shape(still_going)))
    bound.update(zip(states, (layer.get_output(0) for layer in carried)))
    goes_on, *results = net.subgraph(body, bound)
    if trips and runs_every_trip(node):
        made.limit("COUNT", count)
    elif any(map(use_count, node.outputs[len(states) :])):
        raise Decline("a scan output needs a length that is known before the loop runs")
    else:
        starts = net.scalar(condition or b.constant(True))
        going = made.carry(net.elementwise("AND", starts, net.elementwise("LESS", zero, count)))
        goes_on = net.reshape(goes_on, b.shape(body.outputs[0]), ())
        going.set_input(1, net.elementwise("AND", goes_on, net.elementwise("LESS", following, count)))
        made.limit("WHILE", going.get_output(0))
        return made.close(carried, results)
    return made.close(carried, results) + [made.stack(tensor, count) for tensor in results[len(states) :]]


@converts("Scan")
def scan(net: Network, b: Builder, node: ir.Node) -> list[Result]:
    body, kept = attribute(node, "body"), len(node.inputs) - attribute(node, "num_scan_inputs")

    def scanned(side: str, values: Sequence[ir.Value | None]) -> list[tuple[int, bool]]:
        axes, directions = (
            attribute(node, f"scan_{side}_{each}", [0] * len(values)) for each in ("axes", "directions")
        )
        return [(axis % len(b.shape(value)), bool(back)) for value, axis, back in zip(values, axes, directions)]

    reading, writing = scanned("input", node.inputs[kept:]), scanned("output", node.outputs[kept:])
    count = net[b.constant(b.shape(node.inputs[kept])[reading[0][0]], I32)]
    bound, tensors = _captured(net, b, node), [net[value] for value in node.inputs]
    made = _Loop(net)
    made.limit("COUNT", count)
    carried = [made.carry(tensor) for tensor in tensors[:kept]]
    slices = [made.iterate(tensor, *way) for tensor, way in zip(tensors[kept:], reading)]
    bound.update(zip(body.inputs, [*(layer.get_output(0) for layer in carried), *slices]))
    results = net.subgraph(body, bound)
    return made.close(carried, results) + [made.stack(each, count, *way) for each, way in zip(results[kept:], writing)]
