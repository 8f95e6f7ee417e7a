"""A small image model, and images for it."""

import numpy as np
import onnx
from PIL import Image

from support import floats, parse

MEAN, STD = np.array([0.485, 0.456, 0.406]), np.array([0.229, 0.224, 0.225])


def convolution(shape="batch, 3, 16, 24", pad=1, depth=3, before="t = Identity(x)", dtype="float"):
    graph = f"g ({dtype}[{shape}] x) => (float[] y) {{ {before} c = Conv<pads = [{pad}, {pad}, {pad}, {pad}]>(t, w, b) y = Relu(c) }}"
    model = parse(graph, w=floats(4, depth, 3, 3), b=floats(4))
    model.graph.output[0].type.tensor_type.ClearField("shape")
    return model


def identity(shape, dtype="float"):
    return parse(f"g ({dtype}[{shape}] x) => ({dtype}[{shape}] y) {{ y = Identity(x) }}")


def pixels(*shape, seed=0):
    return np.random.default_rng(seed).integers(0, 256, shape, np.uint8)


def saved(path, array, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(array).save(path, **options)
    return path


def saved_model(folder, model):
    onnx.save(model, folder / "m.onnx")
    return str(folder / "m.onnx")
