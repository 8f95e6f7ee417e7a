"""Seeded random graphs. Each node is tried in onnxruntime as it is added, so every graph is valid at three sizes."""

import random

import attrs
import numpy as np
import onnx
from onnx import helper, numpy_helper

from trtc.reference import Reference, RunError

SIZES = ({"n": 2, "t": 5}, {"n": 3, "t": 8}, {"n": 1, "t": 4})
F32, I32, I64, BOOL = map(np.dtype, ("float32", "int32", "int64", "bool"))
FAR = 2**63 - 1


@attrs.frozen(eq=False)
class Tensor:
    name: str
    arrays: list  # one for each of SIZES
    exact: bool = True  # free of rounding, so a comparison or a Floor cannot tip over

    @property
    def dtype(self):
        return self.arrays[0].dtype

    @property
    def shape(self):
        return self.arrays[0].shape

    @property
    def rank(self):
        return len(self.shape)


class Invalid(Exception):
    pass


class Generator:
    def __init__(self, seed):
        self.rng, self.numbers = random.Random(seed), np.random.default_rng(seed)
        self.opset = self.rng.choice([13, 14, 17, 18, 20])
        self.nodes, self.weights, self.inputs, self.pool = [], [], [], []
        for dtype in (F32, self.rng.choice([F32, I32, I64, BOOL])):
            shape = self.rng.choice(
                [["n", "t"], ["n", "t", 4], ["n", 2, "t"], ["n", 2, "t", 4], ["t"], ["n", 1, 4], [3, 4]]
            )
            name = f"x{len(self.inputs)}"
            self.inputs.append(helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(dtype), shape))
            self.pool.append(Tensor(name, [self.sample([sizes.get(d, d) for d in shape], dtype) for sizes in SIZES]))
        self.feeds = [{each.name: each.arrays[index] for each in self.pool} for index in range(len(SIZES))]

    def generate(self):
        """The model, and the tensors that are its outputs."""
        for _ in range(self.rng.randint(3, 16)):
            try:
                self.pool.append(self.rng.choice(STEPS)(self))
            except Invalid:
                continue
        read = {name for node in self.nodes for name in node.input}
        outputs = [each for each in self.pool[2:] if each.name not in read][-4:] or [self.op("Identity", self.pool[0])]
        return self.model(self.nodes, self.inputs, [each.name for each in outputs], self.weights), outputs

    def model(self, nodes, inputs, outputs, weights=()):
        graph = helper.make_graph(nodes, "g", inputs, [onnx.ValueInfoProto(name=name) for name in outputs], weights)
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", self.opset)], ir_version=9)

    def sample(self, shape, dtype):
        whole = self.numbers.integers(-6, 7, shape)
        return np.asarray(whole > 0 if dtype == BOOL else whole / 2 if dtype == F32 else whole, dtype)

    def constant(self, value, dtype=I64):
        array = np.asarray(value, dtype)
        self.weights.append(numpy_helper.from_array(array, f"w{len(self.weights)}"))
        return Tensor(self.weights[-1].name, [array] * len(SIZES))

    def pick(self, *dtypes, ranks=range(6), exact=False):
        fitting = [t for t in self.pool if t.dtype in (dtypes or (t.dtype,)) and t.rank in ranks and t.exact >= exact]
        if not fitting:
            raise Invalid
        return fitting[-1] if self.rng.random() < 0.6 else self.rng.choice(fitting)

    def partner(self, x, exact=False):
        """Something of x's type that is likely to broadcast with it."""
        roll = self.rng.random()
        if roll < 0.3:
            return self.constant(np.full([1] * self.rng.randint(0, 2), self.rng.choice([0, 1, 1, -1, 2])), x.dtype)
        if roll < 0.5:
            shape = [
                d if len({a.shape[i] for a in x.arrays}) == 1 and self.flip() else 1 for i, d in enumerate(x.shape)
            ]
            return self.constant(self.sample(shape, x.dtype), x.dtype)
        return self.rng.choice([t for t in self.pool if t.dtype == x.dtype and t.exact >= exact] or [x])

    def flip(self):
        return self.rng.random() < 0.5

    def axis(self, rank):
        return self.rng.randrange(-rank, rank)

    def axes(self, rank):
        return [axis - rank * self.flip() for axis in self.rng.sample(range(rank), self.rng.randint(1, min(rank, 2)))]

    def size(self, x, axis):
        return self.op("Gather", self.op("Shape", x), self.constant([axis]))

    def op(self, op, *operands, rounds=False, results=1, **attributes):
        operands = [self.constant(each) if isinstance(each, (int, list)) else each for each in operands]
        names = [f"v{len(self.nodes)}_{index}" for index in range(results)]
        node = helper.make_node(op, [each.name if each else "" for each in operands], names, **attributes)
        given = {each.name: each for each in operands if each}
        inputs = [
            helper.make_tensor_value_info(n, helper.np_dtype_to_tensor_dtype(t.dtype), None) for n, t in given.items()
        ]
        chosen = self.rng.choice(names)
        try:
            session = Reference(self.model([node], inputs, [chosen]), threads=1)
            arrays = [session.run({n: t.arrays[i] for n, t in given.items()})[chosen] for i in range(len(SIZES))]
        except RunError:
            raise Invalid from None
        if len({a.ndim for a in arrays}) > 1 or not all(
            0 < a.size < 4000 and np.abs(a * 1.0).max() < 2000 for a in arrays
        ):
            raise Invalid
        self.nodes.append(node)
        is_dyadic = all((a * 256.0 % 1 == 0).all() for a in arrays)
        exact = op in ("Shape", "Size") or (not rounds and is_dyadic and all(each.exact for each in given.values()))
        return Tensor(chosen, arrays, exact)


def arithmetic(g):
    x = g.pick(F32, I32, I64)
    operands = [x, g.partner(x)]
    return g.op(g.rng.choice(["Add", "Sub", "Mul", "Min", "Max"]), *g.rng.sample(operands, 2))


def divide(g):
    x = g.pick(F32, I32, I64, exact=True)
    divisor = g.constant(g.rng.choice([1, 2, -2, 3, 4]), x.dtype)
    if g.flip():
        return g.op("Div", x, divisor)
    return g.op("Mod", x, divisor, fmod=int(x.dtype == F32 or g.flip()))


def smooth(g):
    op = g.rng.choice(
        [
            "Tanh",
            "Sigmoid",
            "Erf",
            "Softplus",
            "Softsign",
            "HardSigmoid",
            "Elu",
            "LeakyRelu",
            "Gelu",
            "HardSwish",
            "Mish",
            "Softmax",
        ]
    )
    return g.op(op, g.pick(F32, ranks=range(1, 6)), rounds=True)


def stepwise(g):
    return g.op(
        g.rng.choice(["Neg", "Abs", "Relu", "Sign", "Floor", "Ceil", "Round", "Identity"]),
        g.pick(F32, I32, I64, exact=True),
    )


def clip(g):
    x = g.pick(F32, I32, I64)
    return g.op(
        "Clip", x, *(g.constant(g.rng.randint(-2, 2) + shift, x.dtype) if g.flip() else None for shift in (-1, 2))
    )


def comparison(g):
    x = g.pick(F32, I32, I64, exact=True)
    return g.op(
        g.rng.choice(["Less", "Greater", "Equal", "LessOrEqual", "GreaterOrEqual"]), x, g.partner(x, exact=True)
    )


def logic(g):
    x = g.pick(BOOL)
    return g.op("Not", x) if g.flip() else g.op(g.rng.choice(["And", "Or", "Xor", "Equal"]), x, g.partner(x))


def where(g):
    x = g.pick(F32, I32, I64)
    return g.op("Where", g.pick(BOOL) if g.flip() else comparison(g), *g.rng.sample([x, g.partner(x)], 2))


def cast(g):
    return g.op("Cast", g.pick(exact=True), to=g.rng.choice([1, 6, 7, 9]))


def transpose(g):
    x = g.pick(ranks=range(1, 6))
    return (
        g.op("Transpose", x, perm=g.rng.sample(range(x.rank), x.rank)) if g.rng.random() < 0.9 else g.op("Transpose", x)
    )


def reshape(g):
    x = g.pick(ranks=range(1, 5))
    if g.flip():
        return g.op("Reshape", x, g.rng.choice([[-1], [0, -1], [-1, 2], [0, 0, -1], [1, -1, 1], [0, -1, 2], [-1, 0]]))
    sizes = [g.size(x, axis) for axis in g.rng.sample(range(x.rank), x.rank)]
    sizes[g.rng.randrange(x.rank)] = g.constant([-1]) if g.flip() else sizes[0]
    return g.op("Reshape", x, g.op("Concat", *sizes, *[[1]] * g.flip(), axis=0))


def add_or_drop_axes(g):
    x = g.pick(ranks=range(5))
    if x.rank and 1 in x.shape and g.flip():
        return g.op("Squeeze", x, [x.shape.index(1)])
    return (
        g.op("Flatten", x, axis=g.axis(x.rank))
        if x.rank and g.rng.random() < 0.2
        else g.op("Unsqueeze", x, [g.axis(x.rank + 1)])
    )


def slice_(g):
    x = g.pick(ranks=range(1, 6))
    axis, step = g.axis(x.rank), g.rng.choice([1, 1, 1, 2, -1, -2])
    start, end = g.rng.choice([0, 0, 1, -1, -2, -3]), g.rng.choice([FAR if step > 0 else -FAR, -1, 2, 3, 0])
    bound = size_arithmetic(g) if g.rng.random() < 0.25 else [end]
    return g.op("Slice", x, [start], bound, [axis], [step])


def size_arithmetic(g):
    x = g.pick(ranks=range(1, 6))
    size = g.size(x, g.axis(x.rank))
    for _ in range(g.rng.randint(0, 3)):
        op = g.rng.choice(["Add", "Sub", "Mul", "Div", "Mod", "Min", "Max"])
        by_size = op not in ("Div", "Mod") and g.flip()
        size = g.op(op, size, g.size(x, g.axis(x.rank)) if by_size else [g.rng.choice([1, 2, 3])])
    return size


def from_sizes(g):
    size = size_arithmetic(g)
    if g.flip():
        return g.op("Range", g.rng.choice([0, 1]), g.op("Squeeze", size, [0]), g.rng.choice([1, 2]))
    fill = numpy_helper.from_array(np.array([g.rng.choice([0, 1, 2])], g.rng.choice([F32, I64, BOOL])))
    return g.op("ConstantOfShape", g.op("Shape", g.pick()) if g.flip() else size, value=fill)


def repeat(g):
    x = g.pick(ranks=range(1, 5))
    return (
        g.op("Expand", x, g.op("Shape", g.pick())) if g.flip() else g.op("Tile", x, g.rng.choices([1, 1, 2], k=x.rank))
    )


def concat(g):
    x = g.pick(ranks=range(1, 6))
    return g.op("Concat", x, g.partner(x) if g.flip() else x, axis=g.axis(x.rank))


def split(g):
    x = g.pick(ranks=range(1, 6))
    return g.op("Split", x, results=2, axis=g.axis(x.rank), **({"num_outputs": 2} if g.opset >= 18 else {}))


def pad(g):
    x = g.pick(F32, I32, I64, ranks=range(1, 5))
    mode = g.rng.choice(["constant", "constant", "edge", "reflect"])
    amounts = g.rng.choices([0, 0, 0, 1, 2] + [-1] * (mode == "constant"), k=2 * x.rank)
    least = [n + 1 if mode == "reflect" else 3 if n < 0 else 0 for n in amounts]
    if any(a.shape[i % x.rank] < least[i] for a in x.arrays for i in range(2 * x.rank)):
        raise Invalid
    pads = g.op("Concat", amounts[:-1], size_arithmetic(g), axis=0) if mode == "constant" and g.flip() else amounts
    return g.op("Pad", x, pads, g.constant(g.rng.choice([0, 1]), x.dtype) if g.flip() else None, mode=mode)


def gather(g):
    x = g.pick(ranks=range(1, 5))
    return g.op("Gather", x, g.rng.choice([0, -1, [0], [1, 0], [[0, -1]], [-1, 0, 0]]), axis=g.axis(x.rank))


def reduce(g):
    x = g.pick(F32, I32, I64, ranks=range(1, 6))
    op = g.rng.choice(
        ["ReduceSum", "ReduceMax", "ReduceMin", "ReduceL1"] + ["ReduceMean", "ReduceL2"] * (x.dtype == F32)
    )
    options = {"keepdims": int(g.flip()), "rounds": op in ("ReduceMean", "ReduceL2")}
    if op == "ReduceSum" or g.opset >= 18:
        return g.op(op, x, g.axes(x.rank) if g.rng.random() < 0.8 else None, **options)
    return g.op(op, x, axes=g.axes(x.rank), **options)


def order(g):
    x = g.pick(F32, I32, ranks=range(1, 5), exact=True)
    if g.flip():
        return g.op("TopK", x, [g.rng.choice([1, 2])], results=2, axis=g.axis(x.rank), largest=int(g.flip()))
    return g.op(
        g.rng.choice(["ArgMax", "ArgMin"]),
        x,
        axis=g.axis(x.rank),
        keepdims=int(g.flip()),
        select_last_index=int(g.flip()),
    )


def accumulate(g):
    x = g.pick(F32, I32, I64, ranks=range(1, 5))
    return g.op("CumSum", x, g.axis(x.rank), exclusive=int(g.flip()), reverse=int(g.flip()))


def matmul(g):
    x = g.pick(F32, I32, I64, ranks=range(1, 5))
    if x.rank > 1 and g.flip():
        return g.op("MatMul", x, g.op("Transpose", x, perm=[*range(x.rank - 2), x.rank - 1, x.rank - 2]))
    if len({array.shape[-1] for array in x.arrays}) > 1:
        raise Invalid  # onnxruntime 1.23 does not check a vector's length
    return g.op("MatMul", x, g.constant(g.sample([x.shape[-1], 3][: g.rng.randint(1, 2)], x.dtype), x.dtype))


def window(g):
    x = g.pick(F32, ranks=(3, 4))
    spatial, kernel = x.rank - 2, g.rng.choice([1, 2, 3])
    options = {"strides": [g.rng.choice([1, 2])] * spatial, "pads": g.rng.choices(range(min(kernel, 2)), k=2 * spatial)}
    if any(size < kernel for a in x.arrays for size in a.shape[2:]):
        raise Invalid
    op = g.rng.choice(["Conv", "Conv", "ConvTranspose", "MaxPool", "AveragePool"])
    if "Pool" in op:
        return g.op(
            op,
            x,
            kernel_shape=[kernel] * spatial,
            ceil_mode=int(g.flip() and kernel > 1 + any(options["pads"])),
            rounds=op != "MaxPool",
            **options,
        )
    channels = [2, x.shape[1]] if op == "Conv" else [x.shape[1], 2]
    weight, bias = g.sample(channels + [kernel] * spatial, F32), g.sample([2], F32)
    return g.op(op, x, g.constant(weight, F32), g.constant(bias, F32) if g.flip() else None, **options)


def normalize(g):
    x = g.pick(F32, ranks=range(2, 5), exact=True)
    if g.flip():
        return g.op("LayerNormalization", x, g.constant(g.sample(x.shape[-1:], F32), F32), epsilon=0.01, rounds=True)
    statistics = [g.constant(np.abs(g.sample(x.shape[1:2], F32)) + 1, F32) for _ in range(4)]
    return g.op("BatchNormalization", x, *statistics, rounds=True)


def masked_update(g):
    x = g.pick(F32, ranks=range(1, 4), exact=True)
    rows = g.op("Transpose", g.op("NonZero", g.op("Greater", x, g.constant(-1, F32))))
    return g.op("ScatterND", x, rows, g.op("Mul", g.op("GatherND", x, rows), g.constant(2, F32)))


STEPS = [
    *[arithmetic, transpose, reshape, slice_, add_or_drop_axes, cast] * 2,
    divide, smooth, stepwise, clip, comparison, logic, where, size_arithmetic, from_sizes, repeat, concat, split, pad,
    gather, reduce, order, accumulate, matmul, window, window, normalize, masked_update,
]  # fmt: skip
