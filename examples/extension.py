"""Everything that can be added in Python: `trtc compile model.onnx --target orin --rules examples/extension.py`."""

from pathlib import Path

import attrs
import onnx_ir as ir

import trtc


def is_positive(b: trtc.Builder, x: ir.Value) -> bool:
    """A helper for `.pat` rules. Its annotations are its signature there."""
    bounds = b.fact(x).bounds
    return bounds is not None and bounds[0] > 0


@trtc.legalize("acme.Cube")
def cube(b: trtc.Edit, node: ir.Node) -> ir.Value:
    """A pattern: it returns what replaces the node."""
    (x,) = node.inputs
    return b.Mul(b.Mul(x, x), x)


@attrs.frozen
class DropProbes(trtc.Pass):
    """A pass: it may look at the whole graph, and changes it through `edit`."""

    def run(self, program: trtc.Program) -> None:
        for node in program.nodes("Probe"):
            with program.edit(node, "drop_probes") as edit:
                edit.replace_node(node, node.inputs)


extension = trtc.Extension(
    rules=[Path(__file__).with_name("snake.pat")], helpers=[is_positive], patterns=[cube], passes=[DropProbes()]
)
