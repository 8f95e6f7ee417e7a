"""The published TensorRT plugins that trtc knows. TensorRT finds a plugin by its type, so exporters give any domain."""

from __future__ import annotations

import onnx_ir as ir

from trtc.ir.nodes import op_of


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


SUPPRESSIONS = _names("EfficientNMS_TRT BatchedNMS_TRT BatchedNMSDynamic_TRT TRTBatchedNMS TRTBatchedRotatedNMS")
PLUGINS = SUPPRESSIONS | _names(
    """Clip_TRT CropAndResize CropAndResizeDynamic CustomGeluPluginDynamic CustomSkipLayerNormPluginDynamic
    GroupNormalizationPlugin InstanceNormalization_TRT LReLU_TRT ModulatedDeformConv2d
    MultiscaleDeformableAttnPlugin_TRT PillarScatterPlugin PyramidROIAlign_TRT ROIAlign_TRT
    CustomEmbLayerNormPluginDynamic CustomFCPluginDynamic CustomQKVToContextPluginDynamic DisentangledAttention_TRT
    DecodeBbox3DPlugin VoxelGeneratorPlugin MMCVCARAFE MMCVCARAFENaive NMSRotated SoftNonMaxSuppression
    GatherTopk GridPriorsTRT MMCVCornerPool MMCVDeformConv2d MMCVModulatedDeformConv2d
    MMCVMultiLevelRoiAlign MMCVMultiScaleDeformableAttention MMCVRoiAlign MMCVRoIAlignRotated
    MMCVMultiLevelRotatedRoiAlign
    ScaledDotProductAttentionTRT TRTBicubicInterpolate TRTInstanceNormalization GridSample3D mmdeploy.grid_sampler"""
)
# A rule cannot name an operator that has neither a capital nor a domain.
_BY_TYPE = {each.rpartition(".")[2]: each for each in PLUGINS}
_HAVE_NAMESAKES = ("aten", "com.microsoft")


def plain_name(op: str) -> str:
    """The name that the shipped rules know the operator by. PyTorch's own have two domains."""
    domain, _, name = op.rpartition(".")
    if domain == "org.pytorch.aten" and name != "ATen":
        return f"aten.{name}"
    return op if domain in _HAVE_NAMESAKES else _BY_TYPE.get(name, op)


def plain_op(node: ir.Node) -> str:
    return plain_name(op_of(node)) if node.domain or node.op_type in _BY_TYPE else node.op_type
