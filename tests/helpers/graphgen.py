"""Seeded random graphs. Each node is tried in onnxruntime as it is added, so every graph is valid at all its sizes."""

import random

import attrs
import numpy as np
import onnx
import onnx.parser
from onnx import helper, numpy_helper

from trtc.errors import RunError
from trtc.runtime.host import Reference

SIZES = ({"n": 2, "t": 5}, {"n": 3, "t": 8}, {"n": 1, "t": 4})
# Every other graph is also run further up its profile, where float32 rounds sizes and positions differently.
LONG = (14, 20, 26, 50, 97, 128, 192, 250)
MAX_ELEMENTS = 100_000
SELECTIONS = ("Compress", "Loop", "NonZero", "Unique")  # their results may have a size that depends on data
F32, I32, I64, BOOL = map(np.dtype, ("float32", "int32", "int64", "bool"))
FAR = 2**63 - 1


@attrs.frozen(eq=False)
class Tensor:
    name: str
    arrays: list  # one for each of the graph's sizes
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
        self.opset = self.rng.choice([13, 14, 17, 18, 19, 20])
        self.nodes, self.weights, self.inputs, self.pool = [], [], [], []
        self.sizes = [*SIZES, *({"n": n, "t": self.rng.choice(LONG)} for n in (1, 6) if seed % 4 > 1)]
        self.may_be_refused = False  # it has a step that TensorRT has no form for
        for dtype in (F32, self.rng.choice([F32, I32, I64, BOOL])):
            shape = self.rng.choice(
                [["n", "t"], ["n", "t", 4], ["n", 2, "t"], ["n", 2, "t", 4], ["t"], ["n", 1, 4], [3, 4]]
            )
            name = f"x{len(self.inputs)}"
            self.inputs.append(helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(dtype), shape))
            arrays = [self.sample([sizes.get(d, d) for d in shape], dtype) for sizes in self.sizes]
            self.pool.append(Tensor(name, arrays))
        self.feeds = [{each.name: each.arrays[index] for each in self.pool} for index in range(len(self.sizes))]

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
        return Tensor(self.weights[-1].name, [array] * len(self.sizes))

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

    def op(self, op, *operands, rounds=False, results=1, captures=(), **attributes):
        operands = [self.constant(each) if isinstance(each, (int, list)) else each for each in operands]
        names = [f"v{len(self.nodes)}_{index}" for index in range(results)]
        node = helper.make_node(op, [each.name if each else "" for each in operands], names, **attributes)
        given = {each.name: each for each in (*operands, *captures) if each}
        inputs = [
            helper.make_tensor_value_info(n, helper.np_dtype_to_tensor_dtype(t.dtype), None) for n, t in given.items()
        ]
        chosen = self.rng.choice(names)
        try:
            session = Reference(self.model([node], inputs, [chosen]), threads=1)
            arrays = [session.run({n: t.arrays[i] for n, t in given.items()})[chosen] for i in range(len(self.sizes))]
        except RunError:
            raise Invalid from None
        if len({a.ndim for a in arrays}) > 1 or not all(
            0 < a.size < MAX_ELEMENTS and np.abs(a * 1.0).max() < 2000 for a in arrays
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


def resize(g):
    x = g.pick(F32, I32, ranks=range(1, 5))
    count = min(x.rank, g.rng.randint(1, 2))
    mode = g.rng.choice(["nearest", "nearest", "linear", "cubic"]) if x.dtype == F32 else "nearest"
    places = ["half_pixel", "pytorch_half_pixel", "asymmetric", "align_corners", "half_pixel_symmetric"]
    options = {"mode": mode, "coordinate_transformation_mode": g.rng.choice(places[: 4 + (g.opset >= 19)])}
    if mode == "nearest":
        options["nearest_mode"] = g.rng.choice(["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"])
    else:
        options |= {"rounds": True} | ({"antialias": 1} if g.opset >= 18 and g.rng.random() < 0.2 else {})
    if g.flip():
        scales = [1] * (x.rank - count) + g.rng.choices([0.5, 0.7, 1, 1.1, 1.3, 1.5, 2, 2.6], k=count)
        return g.op("Resize", x, None, g.constant(scales, F32), **options)
    sizes = [size_arithmetic(g) if g.flip() else [g.rng.choice([1, 3, 6, 20, 65])] for _ in range(count)]
    if g.opset >= 18 and g.flip():
        policy = g.rng.choice(["stretch", "not_larger", "not_smaller"])
        options |= {"axes": list(range(x.rank - count, x.rank)), "keep_aspect_ratio_policy": policy}
    else:
        sizes = [g.size(x, axis) for axis in range(x.rank - count)] + sizes
    return g.op("Resize", x, None, None, g.op("Concat", *sizes, axis=0), **options)


def pool(g):
    x = g.pick(F32, ranks=(3, 4), exact=True)
    op, spatial = g.rng.choice(["MaxPool", "AveragePool", "LpPool"]), x.rank - 2
    kernel = g.rng.choices([1, 2, 3], k=spatial)
    options = {"kernel_shape": kernel, "strides": g.rng.choices([1, 2, 3], k=spatial)}
    if g.rng.random() < 0.3:
        options |= {"auto_pad": g.rng.choice(["SAME_UPPER", "SAME_LOWER"]), "strides": [min(2, k) for k in kernel]}
    else:
        options |= {"pads": [g.rng.randrange(k) for k in kernel * 2]} | ({"ceil_mode": 1} if g.flip() else {})
        options |= {"dilations": g.rng.choices([1, 2], k=spatial)} if g.rng.random() < 0.3 else {}
    reach = [(k - 1) * d + 1 for k, d in zip(kernel, options.get("dilations", [1] * spatial))]
    if any(size < least for a in x.arrays for size, least in zip(a.shape[2:], reach)):
        raise Invalid
    if op == "MaxPool":
        return g.op(op, x, results=g.rng.randint(1, 2), **options)
    extra = {"p": g.rng.choice([1, 2, 3])} if op == "LpPool" else {"count_include_pad": int(g.flip())}
    return g.op(op, x, rounds=True, **options, **extra)


def fourier(g):
    x = g.pick(F32, ranks=(2, 3), exact=True)
    axis, is_real = g.rng.randrange(1, x.rank), g.flip()
    length = g.rng.choice([None, 6, 7, g.size(x, axis), size_arithmetic(g)])
    if isinstance(length, Tensor):
        length = g.op("Squeeze", length, [0])
        if any(not 0 < a <= 256 for a in length.arrays):
            raise Invalid
    g.may_be_refused |= x.shape[axis] > SIZES[0]["t"]  # at the top of the profile it may be too long for 32 bits
    signal = g.op("Unsqueeze", g.op("Div", x, g.constant(64, F32)), [-1])  # onnxruntime's own error grows with it
    signal = signal if is_real else g.op("Concat", signal, g.op("Abs", signal), axis=-1)
    options = {"onesided" if is_real else "inverse": int(g.flip()), "rounds": True}
    if g.opset >= 20:
        return g.op("DFT", signal, length, axis, **options)
    return g.op("DFT", signal, length, axis=axis, **options)


def loop(g):
    """Over the first rows of x: carries a sum, and appends or stacks pieces that may differ in length."""
    x = g.pick(F32, ranks=range(1, 4), exact=True)
    pieces = ["Slice(X, at, next, zero)", "Slice(X, zero, next, zero)", "Compress <axis = 0> (X, above)"]
    piece, axis = g.rng.choice([0, 0, 1, 2]), g.rng.choice([0, 0, -1])
    trips = g.op("Squeeze", g.size(x, 0), [0]) if g.flip() else g.rng.randint(1, min(len(a) for a in x.arrays))
    stops = g.rng.random() < 0.25
    text = f"""body (int64 i, bool going, float[] total, float[] joined)
        => (bool goes_on, float[] sum, float[] longer, float[] stacked) {{
        zero = Constant <value_ints = [0]> ()  one = Constant <value_ints = [1]> ()
        at = Unsqueeze(i, zero)  next = Add(at, one)  row = Gather(X, i)  sum = Add(total, row)  stacked = Abs(sum)
        flat = Flatten(X)  firsts = Gather <axis = 1> (flat, zero)  column = Squeeze(firsts, one)
        own = Gather(column, i)  above = GreaterOrEqual(column, own)  piece = {pieces[piece]}
        longer = Concat <axis = {axis if piece == 0 else 0}> ({g.rng.choice(["joined, piece", "piece, joined"])})
        limit = Constant <value_float = 2.0> ()  goes_on = {"Less(own, limit)" if stops else "Identity(going)"}
    }}"""
    body = onnx.parser.parse_graph(text.replace("X", x.name))
    starts = g.op("Gather", x, 0), g.op("Gather", x, [0])
    is_irregular = piece > 0 or stops or any(node.op_type in SELECTIONS for node in g.nodes)
    result = g.op("Loop", trips, g.constant(True, BOOL), *starts, body=body, results=3, captures=[x])
    g.may_be_refused |= is_irregular
    return result


def select(g):
    x = g.pick(F32, I32, ranks=range(1, 4), exact=True)
    kind = g.rng.choice(["Compress", "GatherND", "NonZero", "Unique"])
    if kind == "Unique":
        rows = {"axis": g.axis(x.rank)} if x.rank > 1 and g.flip() else {}
        if max(a.size for a in x.arrays) > 2000:
            raise Invalid  # its time is quadratic
        g.may_be_refused |= bool(rows)  # if a row may be empty
        return g.op("Unique", x, results=4, sorted=int(g.flip()), **rows)
    mask = g.op("GreaterOrEqual", x, g.op("Gather", g.op("Reshape", x, [-1]), 0))
    if kind == "Compress":
        return g.op("Compress", x, g.op("Reshape", mask, [-1]))
    found = g.op("NonZero", mask)
    return found if kind == "NonZero" else g.op("GatherND", x, g.op("Transpose", found))


STEPS = [
    *[arithmetic, transpose, reshape, slice_, add_or_drop_axes, cast] * 2,
    divide, smooth, stepwise, clip, comparison, logic, where, size_arithmetic, from_sizes, repeat, concat, split, pad,
    gather, reduce, order, accumulate, matmul, window, window, normalize, masked_update,
    resize, resize, pool, fourier, loop, select,
]  # fmt: skip
