"""The plugins at both ends of PointPillars. Where their threads race for rows, these keep the order of the input."""

from __future__ import annotations

import math

import numpy as np
import onnx_ir as ir

from trtc.analysis import dims
from trtc.analysis.dims import Dim
from trtc.ir.dtypes import F32, I64
from trtc.lowering.subgraphs import stack
from trtc.lowering.tensor_ops import padded, positions, sliced
from trtc.passes.contrib.operands import arguments, as_declared, plugin_settings
from trtc.passes.data_dependent.padded_rows import coordinates, sums_before, true_first
from trtc.rewrite.builder import Decline
from trtc.rewrite.patterns import Results, legalize
from trtc.rewrite.program import Edit


@legalize(
    "VoxelGeneratorPlugin",
    example="""(p: f32[n, 40, 4] in -1..3, k: i32[n] in 0..40) => VoxelGeneratorPlugin(p, k, max_voxels=5,
        max_num_points_per_voxel=3, voxel_feature_num=10, voxel_size=[1.0, 0.5, 4.0],
        point_cloud_range=[0.0, 0.0, -1.0, 3.0, 1.0, 3.0])""",
)
def voxel_generator(b: Edit, node: ir.Node) -> Results:
    """Number the cells that hold points, sort the points by that number, and gather the first few of each pillar."""
    names = "point_cloud_range", "voxel_size", "max_voxels", "max_num_points_per_voxel", "voxel_feature_num"
    limits, sides, pillars, depth, features = plugin_settings(node, **dict.fromkeys(names)).values()
    points, counts = arguments(node, 2, 2)
    points, (batch, count, width) = b.cast(points, F32), b.shape(points)
    if (len(limits), len(sides)) != (6, 3) or width not in (4, 5) or features > width + 6:
        raise Decline("it needs a range and a size along 3 axes, 4 or 5 numbers a point, and at most 6 more features")
    low, high, sides = (np.array(each, np.float32) for each in (limits[:3], limits[3:], sides))
    columns, rows, _ = map(int, np.rint((high - low) / sides))
    xyz = sliced(b, points, 2, 0, 3)
    inside = b.And(b.GreaterOrEqual(xyz, low), b.Less(xyz, high))
    steps = b.cast(b.Floor(b.Div(b.Where(inside, b.Sub(xyz, low), 0.0), sides)), I64)
    cell = b.Add(b.Mul(b.Gather(steps, 1, axis=2), columns), b.Gather(steps, 0, axis=2))
    counted = b.Less(positions(b, count, 1, 2), b.reshape(b.cast(counts, I64), [batch, 1]))
    for axis in range(3):
        counted = b.And(counted, b.Gather(inside, axis, axis=2))
    cell = b.Where(counted, b.Min(cell, rows * columns), rows * columns)

    is_occupied = b.Greater(_placed(b, rows * columns, cell, b.Expand(1, [batch, count])), 0)
    numbers, total = _numbered(b, is_occupied)
    pillar = b.Min(b.GatherElements(padded(b, numbers, 1, 0, 1, pillars), cell, axis=1), pillars)
    members = b.reshape(_grouped(b, pillar, pillars, depth), [batch, pillars, depth])
    at = stack(b, coordinates(b, _placed(b, pillars, pillar, cell), (1, 1, rows, columns)), axis=2)

    found = b.Gather(padded(b, b.reshape(points, [batch * count, width]), 0, 1, 0), members)
    is_used, xyz = b.Unsqueeze(b.Greater(members, 0), [3]), sliced(b, found, 3, 0, 3)
    mean = b.Div(b.ReduceSum(xyz, [2]), b.Max(b.ReduceSum(b.Where(is_used, 1.0, 0.0), [2]), 1.0))
    centre = b.Add(b.Add(b.Mul(b.Gather(b.cast(at, F32), [[3, 2, 1]], axis=2), sides), sides / 2), low)
    whole = b.Where(is_used, b.Concat(found, b.Sub(xyz, mean), b.Sub(xyz, centre), axis=3), 0.0)
    return as_declared(b, node, [sliced(b, whole, 3, 0, features), at, b.Min(total, pillars)])


@legalize(
    "DecodeBbox3DPlugin",
    example="""(s: f32[n, 2, 3, 2], d: f32[n, 2, 3, 14], a: f32[n, 2, 3, 4]) => DecodeBbox3DPlugin(s, d, a,
        point_cloud_range=[0.0, -4.0, -1.0, 9.0, 4.0, 3.0], anchors=[4.0, 2.0, 1.0, 0.0, 4.0, 2.0, 1.0, 1.5],
        anchor_bottom_height=[-1.0], dir_offset=0.8, dir_limit_offset=0.0, num_dir_bins=2, score_thresh=0.4)""",
)
def decode_boxes_3d(b: Edit, node: ir.Node) -> Results:
    """Decode the box of every anchor, and gather those that score high enough."""
    names = "point_cloud_range", "anchors", "anchor_bottom_height", "dir_offset", "dir_limit_offset", "num_dir_bins"
    given = plugin_settings(node, **dict.fromkeys((*names, "score_thresh"))).values()
    limits, anchors, bottoms, turn, limit_offset, bins, threshold = (np.array(each, np.float32) for each in given)
    (batch, rows, columns, _), kinds = b.shape(node.inputs[0]), 2 * bottoms.size
    if (limits.size, anchors.size) != (6, 4 * kinds):
        raise Decline("it needs a range along 3 axes, and two anchors for each class")
    logits, deltas, directions = (
        b.reshape(b.cast(x, F32), [batch, rows, columns, kinds, width])
        for x, width in zip(arguments(node, 3, 3), (bottoms.size, 7, 2))
    )
    length, breadth, height, angle = anchors.reshape(kinds, 4).T
    x, y = (
        b.Add(b.Div(b.Mul(positions(b, size, 2 - at, 4, F32), limits[at + 3] - limits[at]), size - 1), limits[at])
        for at, size in enumerate((columns, rows))
    )
    delta = [b.Gather(deltas, at, axis=4) for at in range(7)]
    diagonal, z = np.hypot(length, breadth), height / 2 + bottoms.repeat(2)
    box = [b.Add(b.Mul(*pair), at) for *pair, at in zip(delta, (diagonal, diagonal, height), (x, y, z))]
    box += [b.Mul(b.Exp(each), side) for each, side in zip(delta[3:], (length, breadth, height))]
    period, yaw = np.float32(2 * math.pi / bins), b.Sub(b.Add(delta[6], angle), turn)
    yaw = b.Add(b.Sub(yaw, b.Mul(b.Floor(b.Add(b.Div(yaw, period), limit_offset)), period)), turn)
    box.append(b.Where(b.Greater(*(b.Gather(directions, at, axis=4) for at in range(2))), yaw, b.Add(yaw, period)))
    best, count = b.ReduceMax(logits, [4], keepdims=0), rows * columns * kinds
    labels = b.Where(b.Less(logits, b.Unsqueeze(best, [4])), float(kinds), positions(b, bottoms.size, dtype=F32))
    table = stack(b, [*box, b.ReduceMin(labels, [4], keepdims=0), b.Sigmoid(best)], axis=4)

    with np.errstate(divide="ignore"):
        least = np.nan_to_num(np.log(threshold.clip(0, 1) / (1 - threshold.clip(0, 1))))
    passes = b.reshape(b.GreaterOrEqual(best, least), [batch, count])
    numbers, total = _numbered(b, passes)
    sources = b.reshape(b.Range(1, batch * count + 1, 1), [batch, count])
    chosen = _placed(b, count, b.Where(passes, numbers, count), sources)
    return as_declared(b, node, [b.Gather(padded(b, b.reshape(table, [batch * count, 9]), 0, 1, 0), chosen), total])


def _numbered(b: Edit, flags: ir.Value) -> tuple[ir.Value, ir.Value]:
    """How many of its row are true before each element of a matrix; and in all."""
    shape = b.shape(flags)
    before = b.reshape(sums_before(b, b.reshape(flags, [dims.product(shape)])), shape)
    return b.Sub(before, sliced(b, before, 1, 0, 1)), b.ReduceSum(b.cast(flags, I64), [1])


def _placed(b: Edit, length: Dim, places: ir.Value, numbers: ir.Value) -> ir.Value:
    """Zeros, with `numbers` at their `places` along the last axis. Those whose place is `length` are dropped."""
    zeros = b.Expand(0, [*b.shape(places)[:-1], length + 1])
    return sliced(b, b.ScatterElements(zeros, b.Max(places, 0), numbers, axis=-1), -1, 0, length)


def _grouped(b: Edit, groups: ir.Value, count: int, depth: int) -> ir.Value:
    """For each row's `count` groups, the first `depth` members, counted from 1 over all rows; then zeros."""
    batch, length = b.shape(groups)
    size, spare = batch * length, batch * count
    keys = b.reshape(
        b.Where(b.Less(groups, count), b.Add(groups, b.Mul(positions(b, batch, 0, 2), count)), spare), [size]
    )
    digits, order = b.reshape(groups, [size]), (places := positions(b, size))
    for _ in range(count.bit_length()):  # a radix sort, which is stable, so the rows need no sorting
        halves = b.Div(digits, 2)
        moves = true_first(b, b.Equal(b.Mul(halves, 2), digits))[0]
        digits, order = b.Gather(halves, moves), b.Gather(order, moves)
    keys = b.Gather(keys, order)
    continues = b.Equal(keys, sliced(b, padded(b, keys, 0, 1, 0, -1), 0, 0, size))
    starts = _placed(b, spare + 1, b.Where(continues, spare + 1, keys), places)
    ranks = b.Sub(places, b.Gather(starts, keys))
    slots = b.Where(b.Less(ranks, depth), b.Add(b.Mul(keys, depth), ranks), spare * depth)
    return _placed(b, spare * depth, b.Min(slots, spare * depth), b.Add(order, 1))
