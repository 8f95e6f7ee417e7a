"""Writes integer_grid.onnx: a small model with the INT32 MatMul that keras-ocr's spatial transformer has.

Stock TensorRT refuses it. It picks pixels from each image of a batch by flat index.
"""

import numpy as np
import onnx
import onnx.parser

GRAPH = """
<ir_version: 8, opset_import: ["": 17]>
sampler (float[batch, 8, 8] images) => (float[batch, 4] corners)
    <int32 zero = {0}, int32 one = {1}, int32 area = {64}, int64 first = {0},
     int64[1] flat = {-1}, int64[2] column = {-1, 1}>
{
    shape   = Shape(images)
    size    = Gather(shape, first)
    count   = Cast<to = 6>(size)
    rows    = Range(zero, count, one)
    starts  = Mul(rows, area)
    tall    = Reshape(starts, column)
    bases   = MatMul(tall, ones)
    indices = Add(bases, offsets)
    pixels  = Reshape(images, flat)
    corners = Gather(pixels, indices)
}
"""

model = onnx.parser.parse_model(GRAPH)
for name, array in {"ones": [[1, 1, 1, 1]], "offsets": [0, 7, 56, 63]}.items():
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.array(array, np.int32), name))
onnx.save(model, "integer_grid.onnx")
