"""Holding every inferred fact against what onnxruntime computes."""

import functools

import numpy as np
import onnx

from trtc.analysis import dims
from trtc.errors import RunError
from trtc.ir.dtypes import UNDEFINED
from trtc.ir.nodes import describe, use_count
from trtc.onnx_io.emit import Part, emit_part
from trtc.onnx_io.save import to_proto
from trtc.runtime.host import Reference
from trtc.support.worker import CrashError


@functools.lru_cache(maxsize=1)
def _loaded(model):
    return Reference(onnx.load_from_string(model), threads=1)


def _run(model, feed):
    return _loaded(model).run(feed)


class FactChecker:
    """Runs the model in `worker`, as some of onnxruntime's kernels crash on empty tensors."""

    def __init__(self, program, worker):
        self.worker = worker
        self.program = program
        program.refresh()
        self.values = [
            value
            for node in program.graph
            for value in node.outputs
            if use_count(value) and program.fact(value).is_tensor and program.fact(value).dtype != UNDEFINED
        ]
        graph = program.graph
        inputs, outputs = ({value.name: value for value in side} for side in (graph.inputs, graph.outputs))
        probes = {f"probe{index}": value for index, value in enumerate(self.values)}
        self.model = to_proto(emit_part(program, Part(inputs, list(graph), outputs | probes, []))).SerializeToString()

    def check(self, feed):
        """Assert that the facts hold for `feed`. False if the model does not accept it."""
        sizes = {}
        for value in self.program.graph.inputs:
            self._bind(self.program.fact(value), feed[value.name], sizes)
        if not all(symbol.lo <= size <= symbol.hi for symbol, size in sizes.items()):
            return False
        try:
            results = self.worker.call(_run, self.model, feed, what="onnxruntime")
        except (RunError, CrashError):
            return False
        for index, value in enumerate(self.values):
            fact, array = self.program.fact(value), results[f"probe{index}"]
            where = f"{describe(value.producer())} is said to be {fact!r} at {sizes}, and is {array.shape}"
            assert array.dtype == fact.dtype.numpy(), where
            assert fact.rank in (None, array.ndim), where
            self._bind(fact, array, sizes)
            for dim, actual in self._pairs(fact, array):
                assert dims.evaluate(dim, sizes) == actual, where
                assert all(symbol.lo <= sizes[symbol] <= symbol.hi for symbol in dims.symbols(dim)), where
            if fact.bounds and array.size:
                assert fact.bounds[0] <= array.min().item() and array.max().item() <= fact.bounds[1], where
        return True

    def _pairs(self, fact, array):
        yield from zip(fact.shape or (), array.shape)
        if fact.content is not None:
            yield from zip(fact.content, map(int, np.ravel(array)), strict=True)

    def _bind(self, fact, array, sizes):
        for dim, actual in self._pairs(fact, array):
            if symbol := dims.as_symbol(dim):
                sizes.setdefault(symbol, actual)
