"""The plugins of PointPillars. Where their threads race for rows, the first in the input wins."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from trtc.reference.kernels.layers import sigmoid
from trtc.reference.kernels.table import kernel
from trtc.support.arrays import Array

_F = np.float32


@kernel("VoxelGeneratorPlugin")
def voxel_generator(points: Array, counts: Array, **given: Any) -> tuple[Array, Array, Array]:
    (low, high), sides = np.array(given["point_cloud_range"], _F).reshape(2, 3), np.array(given["voxel_size"], _F)
    columns, rows, _ = np.rint((high - low) / sides).astype(int)
    shape = len(points), given["max_voxels"], given["max_num_points_per_voxel"], given["voxel_feature_num"]
    features, at, totals = np.zeros(shape, _F), np.zeros((*shape[:2], 4), counts.dtype), np.zeros_like(counts.ravel())
    for sample, count in enumerate(counts.ravel().clip(0)):
        own = points[sample, :count]
        own = own[((own[:, :3] >= low) & (own[:, :3] < high)).all(1)]
        pillars: dict[int, list[int]] = {}
        for index, cell in enumerate(np.floor((own[:, :3] - low) / sides).astype(int) @ [1, columns, 0]):
            pillars.setdefault(cell, []).append(index)
        for row, cell in enumerate(sorted(each for each in pillars if each < rows * columns)[: shape[1]]):
            members, (y, x) = own[pillars[cell][: shape[2]]], divmod(cell, columns)
            xyz, centre = members[:, :3], sides / 2 + np.array([x, y, 0], _F) * sides + low
            features[sample, row, : len(xyz)] = np.hstack([members, xyz - xyz.mean(0), xyz - centre])[:, : shape[3]]
            at[sample, row], totals[sample] = (0, 0, y, x), row + 1
    return features, at, totals


@kernel("PillarScatterPlugin")
def pillar_scatter(features: Array, at: Array, counts: Array, *, dense_shape: Sequence[int]) -> Array:
    dense = np.zeros((len(features), features.shape[2], math.prod(dense_shape)), features.dtype)
    for sample, count in enumerate(counts.astype(int).ravel().clip(0)):
        cells = np.ravel_multi_index(tuple(at[sample, :count, 2:].astype(int).T), tuple(dense_shape))
        if len(np.unique(cells)) < np.size(cells):
            raise ValueError("two pillars lie in one cell, where the plugin's threads race")
        dense[sample][:, cells] = features[sample, :count].T
    return dense.reshape(*dense.shape[:2], *dense_shape)


@kernel("DecodeBbox3DPlugin")
def decode_boxes(logits: Array, deltas: Array, directions: Array, **given: Any) -> tuple[Array, Array]:
    anchors, bottoms = np.array(given["anchors"], _F).reshape(-1, 4), np.array(given["anchor_bottom_height"], _F)
    (low, high), grid = np.array(given["point_cloud_range"], _F).reshape(2, 3), (*logits.shape[:3], len(anchors))
    turn, period, threshold = (
        _F(given["dir_offset"]),
        _F(2 * math.pi / given["num_dir_bins"]),
        _F(given["score_thresh"]),
    )
    boxes, totals = np.zeros((grid[0], math.prod(grid[1:]), 9), _F), np.zeros(grid[0], np.int32)
    for sample, own in enumerate(logits.reshape(*grid, -1)):
        row, column, kind = at = np.nonzero(~(own.max(-1) < np.log(threshold / (1 - threshold))))
        delta, direction = (each.reshape(*grid, -1)[sample][at].T for each in (deltas, directions))
        length, breadth, height, angle = anchors[kind].T
        yaw = delta[6] + angle - turn
        yaw -= np.floor(yaw / period + _F(given["dir_limit_offset"])) * period
        found = [
            delta[0] * np.hypot(length, breadth) + low[0] + column * (high[0] - low[0]) / (grid[2] - 1),
            delta[1] * np.hypot(length, breadth) + low[1] + row * (high[1] - low[1]) / (grid[1] - 1),
            delta[2] * height + height / 2 + bottoms[kind // 2],
            *np.exp(delta[3:6]) * (length, breadth, height),
            yaw + turn + period * (direction[0] <= direction[1]),
            own[at].argmax(-1),
            sigmoid(own[at].max(-1)),
        ]
        boxes[sample, : len(kind)], totals[sample] = np.transpose(found), len(kind)
    return boxes, totals
