"""Operators of other makers, as their exporters write them: in any domain, and with results of no declared type."""

import numpy as np
from converter_cases import Case


class Undeclared(Case):
    def model(self):
        model = super().model()
        for output in model.graph.output:
            output.ClearField("type")
        return model


def case(inputs, body):
    return Undeclared(inputs, body)


def weights(*shape):
    """As a tensor attribute."""
    elements = np.random.default_rng(shape).standard_normal(shape).round(2).ravel().tolist()
    return f"float{list(shape)} {{{str(elements)[1:-1]}}}"


DETECTIONS = "float[n, 30, 4] b<0..4>, float[n, 30, 3] s<0..1>"
EFFICIENT = "score_threshold=0.4, iou_threshold=0.3, max_output_boxes=9"
REQUIRED = 'background_class=-1, score_activation=0, box_coding=0, plugin_version="1"'
LEVELS = "float[n, m, 2, 2, 3, 2] at<0..1>, float[n, m, 2, 2, 3] w"
REGIONS = "float[2, 3, 8, 8] x, float[m, 5] given<0..1>"
BINS = "output_height=2, output_width=3"
LIDAR = "point_cloud_range=[0.0, 0.0, -1.0, 3.0, 2.0, 3.0]"
SPREAD = "a = Mul(given, #[1.9, 4.0, 4.0, 4.0, 4.0])  r = Add(a, #[0.0, 0.0, 0.0, 4.0, 4.0])"

# The samples of these are independent, along `n`.
BATCHED = {
    "efficient_nms": case(DETECTIONS, f"c, d, e, f = TRT.EfficientNMS_TRT<{EFFICIENT}, {REQUIRED}>(b, s)"),
    "efficient_nms_anchors": case(
        "float[n, 30, 3, 4] b<0..1>, float[n, 30, 3] s",
        f"""a = Abs(#(1, 30, 4))  c, d, e, f = EfficientNMS_TRT<{EFFICIENT},
            box_coding=1, score_activation=1, class_agnostic=1, background_class=0>(b, s, a)""",
    ),
    "batched_nms": case(
        "float[n, m, 1, 4] b<0..4>, float[n, m, 3] s<0..1>",
        """c, d, e, f = BatchedNMSDynamic_TRT<shareLocation=1, backgroundLabelId=1, numClasses=3, topK=8, keepTopK=6,
            scoreThreshold=0.2, iouThreshold=0.4, isNormalized=0, clipBoxes=0>(b, s)""",
    ),
    "mmdeploy_nms": case(
        "float[n, 30, 3, 4] given<0..4>, float[n, 30, 3] s<0..1>",
        """b = Add(given, #[0.0, 0.0, 3.0, 3.0])  d, e, i = mmdeploy.TRTBatchedNMS<num_classes=3, topk=12, keep_topk=10,
            score_threshold=0.2, iou_threshold=0.3, is_normalized=0, clip_boxes=0, return_index=1>(b, s)""",
    ),
    "rotated_nms": case(
        "float[n, 30, 1, 5] given<0..4>, float[n, 30, 2] s<0..1>",
        """b = Abs(given)  d, e = mmdeploy.TRTBatchedRotatedNMS<num_classes=2, topk=20, keep_topk=20,
            score_threshold=0.2, iou_threshold=0.1, is_normalized=0, clip_boxes=0>(b, s)""",
    ),
    "deformable_attention": case(
        f"float[n, 8, 2, 4] v, {LEVELS}",
        "y = mmdeploy.MMCVMultiScaleDeformableAttention<im2col_step=64>(v, #[[2, 3], [1, 2]], #[0, 6], at, w)",
    ),
    "deformable_convolutions": case(
        "float[n, 4, 5, 5] x, float[n, 18, 5, 5] d, float[n, 9, 5, 5] g<0..1>",
        """a = mmcv.MMCVDeformConv2d<padding=[1, 1], bias=0, im2col_step=32>(x, d, #(4, 4, 3, 3))
        y = ModulatedDeformConv2d<padding=[1, 1], group=2, deformable_group=1>(a, d, g, #(6, 2, 3, 3), #(6,))""",
    ),
    "grid_sample_3d": case(
        "float[n, 2, 3, 4, m] x, float[n, 2, 3, 2, 3] grid<-1..1>",
        'y = GridSample3D<mode="linear", padding_mode="zeros", align_corners=0>(x, grid)',
    ),
    "crop_and_resize": case(
        "float[n, 2, 6, m] x, float[n, 3, 4, 1] r<0..1>", "y = CropAndResizeDynamic<crop_height=3, crop_width=2>(x, r)"
    ),
    "pyramid": case(
        "float[n, 5, 4] r<0..1>, float[n, 2, 8, 8] a, float[n, 2, 4, 4] b",
        """c = Neg(a)  d = Neg(b)
        y = PyramidROIAlign_TRT<pooled_size=2, image_size=[32, 32], fpn_scale=8, roi_coords_absolute=0>(r, a, b, c, d)""",
    ),
    "pillars": case(
        "float[n, 3, 4] x, int32[n] count<0..3>",
        """size = Shape(x)  at = Expand(#i32([[0, 0, 1, 2], [0, 0, 0, 1], [0, 0, 2, 0]]), size)
        y = PillarScatterPlugin<dense_shape=[3, 4]>(x, at, count)""",
    ),
    "point_pillars": case(
        "float[n, 60, 4] p<-1..4>, int32[n] count<20..60>",
        f"""v, at, used = VoxelGeneratorPlugin<{LIDAR}, voxel_size=[1.0, 0.5, 4.0], max_voxels=9,
            max_num_points_per_voxel=2, voxel_feature_num=10>(p, count)
        w = MatMul(v, #(10, 32))  f = ReduceMax<axes=[2], keepdims=0>(w)
        map = PillarScatterPlugin<dense_shape=[4, 3]>(f, at, used)  heads = Transpose<perm=[0, 2, 3, 1]>(map)
        s, turns = Split<axis=3>(heads, #[8, 24])  d = MatMul(turns, #(24, 28))  a = Neg(s)
        boxes, found = DecodeBbox3DPlugin<{LIDAR}, anchor_bottom_height=[-1.0, -0.5], dir_offset=0.8, num_dir_bins=2,
            anchors={[4.0, 2.0, 1.0, 0.0, 4.0, 2.0, 1.0, 1.5] * 2}, dir_limit_offset=0.0, score_thresh=0.6>(s, d, a)""",
    ),
    "carafe": case(
        "float[n, 4, 3, 5] x, float[n, 18, 6, 10] masks<0..1>",
        "y = mmcv.MMCVCARAFE<kernel_size=3, group_size=2, scale_factor=2.0>(x, masks)",
    ),
    "deberta": case(
        "float[n, m, m] a, float[n, m, 8] b, float[n, m, 8] c",
        "y = DisentangledAttention_TRT<span=4, factor=0.5>(a, b, c)",
    ),
    "layers": case(
        "float[n, 4, 3, m] x",
        """a = GroupNormalizationPlugin<num_groups=2, eps=0.001>(x, #(4,), #(4,))
        b = mmdeploy.TRTBicubicInterpolate<scale_factor=[2.0, 2.0]>(a)  c = trt.plugins.LReLU_TRT<negSlope=0.1>(b)
        y = InstanceNormalization_TRT<epsilon=0.001, scales=[1.0, 2.0, 3.0, 4.0], bias=[0.0, 1.0, 0.0, 1.0]>(c)""",
    ),
    "top_k_rows": case("float[n, 9, 4] x, float[n, 9] s", "best, at = TopK(s, #[3])  y = mmdeploy.GatherTopk(x, at)"),
    "diffusion": case(
        "float[n, 3, 4, 8] x, float[n, 8] t",
        """a = com.microsoft.NhwcConv<pads=[1, 1, 1, 1]>(x, #(8, 3, 3, 8))
        b, sum = com.microsoft.SkipGroupNorm<groups=2, activation=1>(a, #(8,), #(8,), t, #(8,))
        c = Reshape(b, #[0, 12, 8])  d = MatMul(c, #(8, 24))  qkv = Reshape(d, #[0, 0, 2, 3, 4])
        e = com.microsoft.MultiHeadAttention<num_heads=2>(qkv)  f = com.microsoft.BiasAdd(e, #(8,), c)
        y = com.microsoft.BiasSplitGelu(f, #(8,))""",
    ),
    "aten": case(
        "float[n, 4, 5, m] x",
        """a = ATen<operator="group_norm", num_groups=2, eps=0.001, cudnn_enabled=1>(x, #(4,), #(4,))
        b = org.pytorch.aten.adaptive_avg_pool2d(a, #[3, 3])
        c = org.pytorch.aten.ATen<operator="scaled_dot_product_attention">(b, b, b, "", #f64(0.0), #True, "", #False)
        y = aten.expm1(c)""",
    ),
    "scikit_learn": case(
        "float[n, 2] x",
        """a = ai.onnx.ml.Scaler<offset=[1.0, 2.0], scale=[0.5, 2.0]>(x)
        label, p = ai.onnx.ml.LinearClassifier<coefficients=[1.0, 2.0, -1.0, -2.0], intercepts=[3.0, -3.0],
            classlabels_ints=[4, 9], post_transform="LOGISTIC">(a)  y = ai.onnx.ml.Normalizer<norm="L1">(p)""",
    ),
}

CASES = BATCHED | {
    "many_candidates": case(
        "float[n, 2000, 4] b<0..99>, float[n, 2000, 3] s<0..1>",
        "c, d, e, f = EfficientNMS_TRT<score_threshold=0.01, iou_threshold=0.001, max_output_boxes=99, class_agnostic=1>(b, s)",
    ),
    "mmcv_nms": case(
        "float[m, 4] b<0..4>, float[m] s", "y = mmcv.NonMaxSuppression<iou_threshold=0.1, offset=1>(b, s)"
    ),
    "soft_nms": case(
        "float[m, 4] given<0..4>, float[m] s<0..1>",
        """b = Add(given, #[0.0, 0.0, 4.0, 4.0])
        y, i = mmcv.SoftNonMaxSuppression<iou_threshold=0.3, sigma=0.5, min_score=0.2, method=2, offset=0>(b, s)""",
    ),
    "rotated_nms_rows": case(
        "float[n, m, 5] given<0..4>, float[n, 2, m] s<0..1>",
        "b = Abs(given)  y = mmdeploy.NMSRotated<iou_threshold=0.1, score_threshold=0.2>(b, s)",
    ),
    "bert": case(
        "int32[m, n] ids<0..4>, int32[m, n] kinds<0..1>, int32[m, n] mask<0..6>",
        f"""x, lengths = CustomEmbLayerNormPluginDynamic<bert_embeddings_word_embeddings={weights(5, 8)},
            bert_embeddings_token_type_embeddings={weights(2, 8)}, bert_embeddings_position_embeddings={weights(12, 8)},
            bert_embeddings_layernorm_gamma={weights(8)}, bert_embeddings_layernorm_beta={weights(1, 8)}>(ids, kinds, mask)
        qkv = CustomFCPluginDynamic<out_dims=24, type_id=0, W={weights(8, 24)}>(x)
        c = CustomQKVToContextPluginDynamic<type_id=0, hidden_size=8, num_heads=2, has_mask=1>(qkv, lengths)
        s = CustomSkipLayerNormPluginDynamic<ld=8, type_id=0, gamma={weights(8)}, beta={weights(8, 1)}>(c, x)
        y = CustomGeluPluginDynamic<type_id=0, bias={weights(8)}>(s)""",
    ),
    "levels_from_data": case(
        f"float[n, 12, 2, 4] v, int32[2, 2] sides<1..3>, {LEVELS}",
        "y = MultiscaleDeformableAttnPlugin_TRT(v, sides, #i32([0, 3]), at, w)",
    ),
    "roi_align": case(REGIONS, f"{SPREAD}  y = mmcv.MMCVRoiAlign<{BINS}, sampling_ratio=2, aligned=1>(x, r)"),
    "multi_level_roi_align": case(
        f"{REGIONS}, float[2, 3, 4, 4] coarse",
        f"""{SPREAD}  y = mmdeploy.MMCVMultiLevelRoiAlign<{BINS}, sampling_ratio=0, aligned=1, pool_mode=1,
            finest_scale=2, featmap_strides=[1.0, 2.0]>(r, x, coarse)""",
    ),
    "rotated_roi_align": case(
        "float[2, 3, 8, 8] x, float[m, 6] r<0..1>",
        f"""y = mmdeploy.MMCVRoIAlignRotated<{BINS}, sampling_ratio=2, spatial_scale=8.0>(x, r)
        z = mmdeploy.MMCVMultiLevelRotatedRoiAlign<{BINS}, featmap_strides=[0.125]>(r, x)""",
    ),
    "position_bias": case(
        "float[n, m, 8] x",
        """size = Shape(x)  length = Gather(size, #1)
        p = com.microsoft.RelativePositionBias<max_distance=8, is_bidirectional=1>(#(8, 2), length, length)
        y = com.microsoft.Attention<num_heads=2, do_rotary=1>(x, #(8, 24), #(24,), "", "", p)""",
    ),
}
