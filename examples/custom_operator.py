"""Writes snake.onnx: a model with a custom operator, acme.Snake(x, alpha) = x + sin(alpha * x)**2 / alpha."""

import onnx
import onnx.parser

GRAPH = """
<ir_version: 8, opset_import: ["": 17, "acme": 1]>
vocoder (float[batch, 4, frames] x) => (float[batch, 4, frames] y)
{
    wave = acme.Snake<alpha = 2.0>(x)
    y    = Tanh(wave)
}
"""

onnx.save(onnx.parser.parse_model(GRAPH), "snake.onnx")
