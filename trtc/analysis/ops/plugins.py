"""The results of published plugins, whose exporters often declare no shapes, or wrong ones."""

from __future__ import annotations

import attrs
import numpy as np

from trtc.analysis.context import Site, infers, known
from trtc.analysis.dims import Origin
from trtc.analysis.facts import Fact
from trtc.ir.dtypes import F16, F32, I32, I64
from trtc.ir.plugins import SUPPRESSIONS

DEFORMABLE_CONVOLUTIONS = "ModulatedDeformConv2d MMCVDeformConv2d MMCVModulatedDeformConv2d"
DEFORMABLE_ATTENTIONS = "MultiscaleDeformableAttnPlugin_TRT MMCVMultiScaleDeformableAttention"
LIKE_INPUT = (
    "Clip_TRT CustomGeluPluginDynamic GroupNormalizationPlugin InstanceNormalization_TRT LReLU_TRT MMCVCornerPool "
    "TRTInstanceNormalization"
)


@infers(LIKE_INPUT, "CustomSkipLayerNormPluginDynamic")
def like_input(site: Site) -> Fact:
    return Fact(site[0].dtype, site[0].shape)


@infers("CustomEmbLayerNormPluginDynamic")
def embed_layer_norm(site: Site) -> list[Fact]:
    tokens, batch = (site.same(site.same(*pair), last) for *pair, last in zip(*map(site.shape, range(3))))
    channels, dtype = np.size(known(site.attr("bert_embeddings_layernorm_gamma"))), site.attr("output_fp16")
    return [Fact(F16 if dtype else F32, (tokens, batch, channels, 1, 1)), Fact(I32, (batch, 1))]


@infers("CustomQKVToContextPluginDynamic")
def qkv_to_context(site: Site) -> Fact:
    tokens, batch, channels, *units = site.shape()
    batch = site.same(batch, site.shape(1)[0]) if site.has(1) else batch
    return Fact(site[0].dtype, (tokens, batch, channels // 3, *units))


@infers("CustomFCPluginDynamic")
def fully_connected(site: Site) -> Fact:
    return Fact(site[0].dtype, (*site.shape()[:2], known(site.attr("out_dims")), 1, 1))


@infers("DisentangledAttention_TRT")
def disentangled_attention(site: Site) -> Fact:
    batch, tokens = (site.same(site.same(*pair), last) for *pair, last in zip(*(site.shape(i)[:2] for i in range(3))))
    return Fact(site[0].dtype, (batch, tokens, site.same(tokens, site.shape()[2])))


@infers("NMSRotated")
def rotated_suppression(site: Site) -> Fact:
    (batch, count, _), (images, _, boxes) = site.shape(0), site.shape(1)
    site.same(batch, images)
    site.same(count, boxes)
    return Fact(I64, (site.unknown(Origin.DATA), 3))


@infers("SoftNonMaxSuppression")
def soft_suppression(site: Site) -> list[Fact]:
    site.same(site.shape(0)[0], site.shape(1)[0])
    count = site.unknown(Origin.DATA)
    return [Fact(site[0].dtype, (count, 5)), Fact(I64, (count,))]


@infers(*SUPPRESSIONS)
def suppression(site: Site) -> list[Fact]:
    """What follows was written for the types that the exporter declares, so those hold."""
    op, dtype, batch = site.node.op_type, site[0].dtype, site.same(site.shape(0)[0], site.shape(1)[0])
    site.same(site.shape(0)[1], site.shape(1)[1])
    if op == "EfficientNMS_TRT":
        rows = batch, known(site.attr("max_output_boxes"))
        results = [Fact(I32, (batch, 1)), Fact(dtype, (*rows, 4)), Fact(dtype, rows), Fact(I32, rows)]
    elif op.startswith("TRT"):
        rows = batch, known(site.attr("keep_topk"))
        results = [Fact(dtype, (*rows, 6 if "Rotated" in op else 5)), Fact(I32, rows), Fact(I32, rows)]
    else:
        rows, counts = (batch, known(site.attr("keepTopK"))), (batch,) if op == "BatchedNMS_TRT" else (batch, 1)
        results = [Fact(I32, counts), Fact(dtype, (*rows, 4)), Fact(dtype, rows), Fact(dtype, rows)]
    return [attrs.evolve(fact, dtype=value.dtype or fact.dtype) for fact, value in zip(results, site.node.outputs)]


@infers(DEFORMABLE_ATTENTIONS)
def deformable_attention(site: Site) -> Fact:
    batch, _, heads, width = site.shape()
    batch = site.same(site.same(batch, site.shape(3)[0]), site.shape(4)[0])
    queries = site.same(site.shape(3)[1], site.shape(4)[1])
    channels = (heads, width) if site.node.op_type.endswith("_TRT") else (heads * width,)
    return Fact(site[0].dtype, (batch, queries, *channels))


@infers(DEFORMABLE_CONVOLUTIONS)
def deformable_convolution(site: Site) -> Fact:
    filters = site.shape(2 if site.node.op_type == "MMCVDeformConv2d" else 3)[0]
    return Fact(site[0].dtype, (site.same(site.shape(0)[0], site.shape(1)[0]), filters, *site.shape(1)[2:]))


@infers("mmdeploy.grid_sampler GridSample3D")
def grid_sampler(site: Site) -> Fact:
    return Fact(site[0].dtype, (site.same(site.shape(0)[0], site.shape(1)[0]), site.shape()[1], *site.shape(1)[1:-1]))


@infers("ROIAlign_TRT MMCVRoiAlign MMCVRoIAlignRotated MMCVMultiLevelRoiAlign MMCVMultiLevelRotatedRoiAlign")
def roi_align(site: Site) -> Fact:
    image, regions = (1, 0) if "MultiLevel" in site.node.op_type else (0, 1)
    bins = known(site.attr("output_height")), known(site.attr("output_width"))
    return Fact(site[image].dtype, (site.shape(regions)[0], site.shape(image)[1], *bins))


@infers("PyramidROIAlign_TRT")
def pyramid_roi_align(site: Site) -> Fact:
    batch, size = site.same(site.shape(0)[0], site.shape(1)[0]), site.attr("pooled_size", 7)
    return Fact(site[1].dtype, (batch, site.shape(0)[1], site.shape(1)[1], size, size))


@infers("CropAndResize CropAndResizeDynamic")
def crop_and_resize(site: Site) -> Fact:
    batch, size = site.same(site.shape(0)[0], site.shape(1)[0]), (site.attr("crop_height"), site.attr("crop_width"))
    return Fact(site[0].dtype, (batch, site.shape(1)[1], site.shape(0)[1], *map(known, size)))


@infers("MMCVCARAFE MMCVCARAFENaive")
def carafe(site: Site) -> Fact:
    (batch, channels, *sizes), scale = site.shape(), int(site.attr("scale_factor", 1))
    grown = (site.same(size * scale, given) for size, given in zip(sizes, site.shape(1)[2:]))
    return Fact(site[0].dtype, (site.same(batch, site.shape(1)[0]), channels, *grown))


@infers("VoxelGeneratorPlugin")
def voxel_generator(site: Site) -> list[Fact]:
    pillars, *point = (
        known(site.attr(each)) for each in ("max_voxels", "max_num_points_per_voxel", "voxel_feature_num")
    )
    (batch, _, _), integers = site.shape(), site[1].dtype
    batch = site.same(batch, site.shape(1)[0])
    return [
        Fact(site[0].dtype, (batch, pillars, *point)),
        Fact(integers, (batch, pillars, 4)),
        Fact(integers, (batch,)),
    ]


@infers("DecodeBbox3DPlugin")
def decode_boxes(site: Site) -> list[Fact]:
    grid = (site.same(site.same(*pair), last) for *pair, last in zip(*(site.shape(i)[:3] for i in range(3))))
    (batch, rows, columns), anchors = grid, 2 * np.size(known(site.attr("anchor_bottom_height")))
    return [Fact(site[0].dtype, (batch, rows * columns * anchors, 9)), Fact(I32, (batch,))]


@infers("PillarScatterPlugin")
def pillar_scatter(site: Site) -> Fact:
    batch, pillars, channels = site.shape()
    site.same(pillars, site.shape(1)[1])
    batch = site.same(site.same(batch, site.shape(1)[0]), site.shape(2)[0])
    return Fact(site[0].dtype, (batch, channels, *known(site.attr("dense_shape"))))


@infers("GatherTopk")
def gather_top_k(site: Site) -> Fact:
    return Fact(site[0].dtype, (*site.shape(1), *site.shape(0)[len(site.shape(1)) :]))


@infers("GridPriorsTRT")
def grid_priors(site: Site) -> Fact:
    return Fact(site[0].dtype, (site.shape(0)[0] * site.shape(1)[0] * site.shape(2)[0], 4))


@infers("TRTBicubicInterpolate")
def bicubic(site: Site) -> Fact:
    sizes = (size * int(scale) for size, scale in zip(site.shape()[2:], known(site.attr("scale_factor"))))
    return Fact(site[0].dtype, (*site.shape()[:2], *sizes))


@infers("ScaledDotProductAttentionTRT")
def attention(site: Site) -> list[Fact]:
    return [Fact(site[0].dtype, site.shape()), Fact(site[0].dtype, (*site.shape()[:2], site.shape(1)[1]))]
