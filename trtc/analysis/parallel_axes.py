"""Along which axes an operator treats every position on its own.

A lane is one such axis, followed from the operands to the results. Position i of a result depends on position i of the
lane's operands and on the whole of the others, and neither on i nor on how many positions there are. So positions can
be added, dropped or reordered before the node as well as after it. An operand that gives the result's shape
(Reshape's, Expand's, Slice's, Resize's) still has to be told the new length.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TypeAlias

import attrs
import onnx_ir as ir

from trtc.analysis.context import NotInferable, Site, known
from trtc.analysis.dims import at_most, product
from trtc.analysis.facts import Shape
from trtc.analysis.ops.plugins import DEFORMABLE_ATTENTIONS, LIKE_INPUT
from trtc.analysis.ops.reduction import reduced_axes
from trtc.analysis.solver import Analysis
from trtc.ir.plugins import SUPPRESSIONS, plain_name, plain_op
from trtc.ir.traits import BROADCASTING, REDUCTIONS, RESHAPES, UNARY
from trtc.support.registry import ByOperator


@attrs.frozen
class Lane:
    operands: Mapping[int, int]  # the axis, by operand index; an operand that is broadcast along it is left out
    results: Sequence[int]  # the axis in each result
    broadcast: Mapping[int, int] = attrs.field(factory=dict)  # the axis of each operand that has length 1 there


def has_lanes(op: str) -> bool:
    """Whether this module knows the operator."""
    return plain_name(op) in _FINDERS


def lanes(analysis: Analysis, node: ir.Node) -> list[Lane]:
    """The node's lanes. One that cannot be proved is left out."""
    finder = _FINDERS.get(plain_op(node))
    try:
        return list(finder(Site(analysis, node))) if finder else []
    except (NotInferable, IndexError):
        return []


def follow(analysis: Analysis, node: ir.Node, axes: Mapping[int, int]) -> Lane | None:
    """The lane through these axes, given by operand index. It may run through further operands."""
    return next((lane for lane in lanes(analysis, node) if axes.items() <= lane.operands.items()), None)


_Finder: TypeAlias = Callable[[Site], Iterable[Lane]]
_FINDERS: ByOperator[_Finder] = ByOperator()
_lanes_of = _FINDERS.register


def _result(site: Site) -> Shape:
    return known(site.result.shape)


def _in_place(site: Site, axes: Iterable[int], operands: Iterable[int] = (0,)) -> list[Lane]:
    """Lanes that have the same axis in these operands and in every result."""
    return [Lane(dict.fromkeys(operands, axis), [axis] * len(site.node.outputs)) for axis in axes]


def _other_axes(site: Site, *busy: int) -> list[int]:
    rank = len(site.shape())
    return sorted(set(range(rank)) - {site.axis(axis, rank) for axis in busy})


def _aligned(site: Site, operands: Iterable[int], from_end: int, units: bool = False) -> dict[int, int]:
    shapes = {index: site.shape(index) for index in operands if site.has(index)}
    axes = {index: len(shape) - from_end for index, shape in shapes.items() if len(shape) >= from_end}
    return {index: axis for index, axis in axes.items() if (shapes[index][axis] == 1) == units}


def _broadcast(site: Site, operands: Sequence[int], skip_last: int = 0) -> list[Lane]:
    rank = len(_result(site))
    return [
        Lane(_aligned(site, operands, rank - axis), [axis], _aligned(site, operands, rank - axis, units=True))
        for axis in range(rank - skip_last)
    ]


@_lanes_of(*BROADCASTING)
def _elementwise(site: Site) -> list[Lane]:
    return _broadcast(site, range(len(site.node.inputs)))


@_lanes_of(*UNARY, "Identity Cast CastLike Clip")
def _unary(site: Site) -> list[Lane]:
    return _in_place(site, _other_axes(site))


@_lanes_of("Expand")
def _expand(site: Site) -> list[Lane]:
    return _broadcast(site, [0])


@_lanes_of("ConstantOfShape")
def _fill(site: Site) -> list[Lane]:
    return _in_place(site, range(len(_result(site))), ())


@_lanes_of("QuantizeLinear DequantizeLinear")
def _quantization(site: Site) -> list[Lane]:
    if site.attr("block_size"):
        return []
    return _in_place(site, _other_axes(site, *([] if site[1].size == 1 else [site.attr("axis")])))


@_lanes_of("Softmax LogSoftmax Hardmax LpNormalization TopK Split")
def _along_one_axis(site: Site) -> list[Lane]:
    return _in_place(site, _other_axes(site, site.attr("axis")))


@_lanes_of("CumSum")
def _cumulative(site: Site) -> list[Lane]:
    return _in_place(site, _other_axes(site, *site.ints(1)))


@_lanes_of("Concat GatherElements ScatterElements")
def _side_by_side(site: Site) -> list[Lane]:
    # Indices that are shorter than the data reach only its first positions.
    axes = _other_axes(site, site.attr("axis"))
    if site.node.op_type != "Concat":
        axes = [axis for axis in axes if site.shape(0)[axis] == site.shape(1)[axis]]
    return _in_place(site, axes, range(len(site.node.inputs)))


@_lanes_of("LayerNormalization RMSNormalization")
def _over_last_axes(site: Site) -> list[Lane]:
    rank = len(site.shape())
    axes = range(site.axis(site.attr("axis"), rank))
    return _in_place(site, [axis for axis in axes if not _aligned(site, (1, 2), rank - axis)])


@_lanes_of("Trilu Det")
def _over_matrices(site: Site) -> list[Lane]:
    return _in_place(site, range(len(site.shape()) - 2))


@_lanes_of(
    "Conv ConvTranspose ConvInteger QLinearConv AveragePool LpPool MaxPool GlobalAveragePool GlobalLpPool",
    "GlobalMaxPool BatchNormalization InstanceNormalization GroupNormalization LRN DepthToSpace SpaceToDepth",
    LIKE_INPUT,
    "TRTBicubicInterpolate",
)
def _over_samples(site: Site) -> list[Lane]:
    # A second result is MaxPool's positions in the whole batch, or statistics of the whole batch.
    return _in_place(site, [0]) if len(site.node.outputs) == 1 and not site.attr("training_mode") else []


@_lanes_of("GridSample mmdeploy.grid_sampler GridSample3D CropAndResize CropAndResizeDynamic MMCVDeformConv2d")
def _grid_sample(site: Site) -> list[Lane]:
    return _in_place(site, [0], (0, 1))


@_lanes_of("ModulatedDeformConv2d MMCVModulatedDeformConv2d")
def _modulated_convolution(site: Site) -> list[Lane]:
    return _in_place(site, [0], (0, 1, 2))


@_lanes_of("DeformConv")
def _deformable_convolution(site: Site) -> list[Lane]:
    return _in_place(site, [0], filter(site.has, (0, 2, 4)))


@_lanes_of(DEFORMABLE_ATTENTIONS)
def _deformable_attention(site: Site) -> list[Lane]:
    return _in_place(site, [0], (0, 3, 4))


@_lanes_of(
    *SUPPRESSIONS,
    "PillarScatterPlugin PyramidROIAlign_TRT GatherTopk CustomSkipLayerNormPluginDynamic DisentangledAttention_TRT",
    "VoxelGeneratorPlugin DecodeBbox3DPlugin MMCVCARAFE MMCVCARAFENaive",
)
def _sample_by_sample(site: Site) -> list[Lane]:
    shares_anchors = site.node.op_type == "EfficientNMS_TRT" and site.has(2) and site.shape(2)[0] == 1
    return _in_place(site, [0], range(2 if shares_anchors else len(site.node.inputs)))


@_lanes_of("ScaledDotProductAttentionTRT")
def _plugin_attention(site: Site) -> list[Lane]:
    return _in_place(site, [0], [0, 1, 2, *_aligned(site, [3], 3)])


@_lanes_of("RoiAlign")
def _roi_align(site: Site) -> list[Lane]:
    return _in_place(site, [0], (1, 2))


@_lanes_of("RNN GRU LSTM")
def _recurrent(site: Site) -> list[Lane]:
    axis = 0 if site.attr("layout") else 1
    operands = {index: at for index, at in {0: axis, 4: 0, 5: axis, 6: axis}.items() if site.has(index)}
    return [Lane(operands, [2 * axis, axis, axis][: len(site.node.outputs)])]


@_lanes_of(*REDUCTIONS, "ArgMax ArgMin")
def _reduction(site: Site) -> list[Lane]:
    kept = _other_axes(site, *reduced_axes(site))
    return [Lane({0: axis}, [axis if site.attr("keepdims") else place]) for place, axis in enumerate(kept)]


@_lanes_of("Transpose")
def _transpose(site: Site) -> list[Lane]:
    order = site.attr("perm") or reversed(range(len(site.shape())))
    return [Lane({0: axis}, [place]) for place, axis in enumerate(order)]


@_lanes_of(*RESHAPES)
def _reshape(site: Site) -> list[Lane]:
    before, after = site.shape(), _result(site)
    places = {(product(after[:place]), size): place for place, size in enumerate(after)}
    keys = [(product(before[:axis]), size) for axis, size in enumerate(before)]
    return [Lane({0: axis}, [places[key]]) for axis, key in enumerate(keys) if key in places and key[1] != 1]


@_lanes_of("Slice")
def _slice(site: Site) -> list[Lane]:
    before, after, count = site.shape(), _result(site), len(site.dims(1))
    axes = site.ints(3) if site.has(3) else range(count)
    steps = site.dims(4) if site.has(4) else (1,) * count
    cut = [axis for axis, step in zip(axes, steps) if before[axis] != after[axis] or not at_most(1, step)]
    return _in_place(site, _other_axes(site, *cut))


@_lanes_of("Pad")
def _pad(site: Site) -> list[Lane]:
    pads, axes = site.dims(1), site.ints(3) if site.has(3) else range(len(site.shape()))
    padded = [axis for axis, *amounts in zip(axes, pads, pads[len(axes) :]) if amounts != [0, 0]]
    return _in_place(site, _other_axes(site, *padded))


@_lanes_of("Tile")
def _tile(site: Site) -> list[Lane]:
    return _in_place(site, [axis for axis, repeats in enumerate(site.dims(1)) if repeats == 1])


@_lanes_of("Resize")
def _resize(site: Site) -> list[Lane]:
    if site.attr("coordinate_transformation_mode") == "tf_crop_and_resize" or site.attr("axes"):
        return []
    scales = [1] * len(site.shape()) if site.has(3) else known(site.constant(2)).tolist()
    sizes = zip(site.shape(), _result(site), scales)
    return _in_place(site, [axis for axis, (old, new, scale) in enumerate(sizes) if old == new and scale == 1])


@_lanes_of("Gather")
def _gather(site: Site) -> Iterator[Lane]:
    axis, added = site.axis(site.attr("axis"), len(site.shape())), len(site.shape(1))
    yield from (Lane({0: each}, [each if each < axis else each + added - 1]) for each in _other_axes(site, axis))
    yield from (Lane({1: each}, [axis + each]) for each in range(added))


@_lanes_of("GatherND")
def _gather_nd(site: Site) -> Iterator[Lane]:
    batch, lead, rank = site.attr("batch_dims"), len(site.shape(1)) - 1, len(_result(site))
    yield from _in_place(site, range(batch), (0, 1))
    yield from _in_place(site, range(batch, lead), (1,))
    yield from (Lane({0: len(site.shape()) - rank + each}, [each]) for each in range(lead, rank))


@_lanes_of("OneHot")
def _one_hot(site: Site) -> list[Lane]:
    rank = len(site.shape())
    added = site.axis(site.attr("axis"), rank + 1)
    return [Lane({0: axis}, [axis + (axis >= added)]) for axis in range(rank)]


@_lanes_of("MatMul")
def _matmul(site: Site) -> Iterator[Lane]:
    left, right, rank = len(site.shape(0)), len(site.shape(1)), len(_result(site))
    if right == 1:
        yield from _in_place(site, range(left - 1))
    elif left == 1:
        yield from _in_place(site, range(right - 2), (1,))
    else:
        yield from _broadcast(site, (0, 1), skip_last=2)
        yield Lane({0: left - 2}, [rank - 2])
    if right > 1:
        yield Lane({1: right - 1}, [rank - 1])


@_lanes_of("Gemm")
def _gemm(site: Site) -> list[Lane]:
    return [
        Lane({0: site.attr("transA"), **_aligned(site, [2], 2)}, [0], _aligned(site, [2], 2, units=True)),
        Lane({1: 1 - site.attr("transB"), **_aligned(site, [2], 1)}, [1]),
    ]


@_lanes_of("Einsum")
def _einsum(site: Site) -> Iterator[Lane]:
    left, _, result = site.attr("equation").replace(" ", "").partition("->")
    terms = left.split(",")
    for place, label in enumerate(result if "." not in left else ""):
        if all(term.count(label) <= 1 for term in terms):
            axes = {index: term.index(label) for index, term in enumerate(terms) if label in term}
            units = {index: axis for index, axis in axes.items() if site.shape(index)[axis] == 1}
            yield Lane({index: axis for index, axis in axes.items() if index not in units}, [place], units)
