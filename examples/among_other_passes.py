"""trtc's pipeline as one pass in an `onnx_ir.passes.PassManager`, between other people's."""

import onnx_ir as ir
from onnx_ir.passes import common

import trtc

model = ir.from_onnx_text("""
<ir_version: 9, opset_import: ["": 20]>
block (float[batch, 8] x, float[8] scale) => (float[batch, 8] y)
{
    normal = LayerNormalization(x, scale)
    y      = Gelu(normal)
}
""")

manager = ir.passes.PassManager(
    [common.RemoveUnusedNodesPass(), trtc.default_pipeline("orin"), common.CheckerPass(full_check=True)]
)
legal = manager(model).model

assert not trtc.check(legal, "orin").fixed
print(f"opset {legal.opset_imports['']}:", *(node.op_type for node in legal.graph))
