"""The zoo's architectures, narrowed to a few MB. Their libraries are imported only when one is built."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Mapping
from typing import Any

import attrs


@attrs.frozen
class Input:
    shape: tuple[int | str, ...]  # a name is a dynamic dimension
    values: str = "normal"  # or uniform, tokens, ones


@attrs.frozen
class Architecture:
    field: str
    build: Callable[[], Any]
    inputs: Mapping[str, Input]
    outputs: str  # their names, apart by spaces
    sizes: Mapping[str, tuple[int, int]]  # of each dynamic dimension: where it is traced, and in the second feed
    call: Callable[..., Any] = lambda model, **inputs: model(**inputs)


def _get(path: str) -> Any:
    module, name = path.rsplit(".", 1)
    return getattr(importlib.import_module(module), name)


def _from(path: str, **settings: Any) -> Callable[[], Any]:
    return lambda: _get(path)(**settings)


def _transformers(name: str, **settings: Any) -> Callable[[], Any]:
    def build() -> Any:
        model = _get(f"transformers.{name}")
        return model(model.config_class(**settings))

    return build


def _detector(name: str, **settings: Any) -> Callable[[], Any]:
    """One of torchvision's, with its own resizing and NMS, on a narrow feature pyramid."""

    def build() -> Any:
        body = _get("torchvision.models.mobilenet_v2")(width_mult=0.1).features[:14]
        pyramid = _get("torchvision.models.detection.backbone_utils.BackboneWithFPN")
        backbone = pyramid(body, {"6": "0", "13": "1"}, [body[6].out_channels, body[13].out_channels], 32)
        ratios = (1.0,) if name == "FCOS" else (0.5, 1.0, 2.0)
        anchors = _get("torchvision.models.detection.rpn.AnchorGenerator")(((16,), (32,), (64,)), (ratios,) * 3)
        keyword = "rpn_anchor_generator" if name.endswith("RCNN") else "anchor_generator"
        model = _get(f"torchvision.models.detection.{name}")
        made = {key: value() if callable(value) else value for key, value in settings.items()}
        return model(backbone, min_size=128, max_size=192, **{keyword: anchors}, **made)

    return build


def _loftr() -> Any:
    config = _get("kornia.feature.loftr.loftr.default_cfg")
    changes = {
        "resnetfpn": {"initial_dim": 16, "block_dims": [16, 24, 32]},
        "coarse": {"d_model": 32, "d_ffn": 32, "nhead": 2, "layer_names": ["self", "cross"]},
        "match_coarse": {"thr": 0.0},
        "fine": {"d_model": 16, "d_ffn": 16, "nhead": 2},
    }
    return _get("kornia.feature.LoFTR")(None, config | {key: config[key] | new for key, new in changes.items()})


def _lightglue(model: Any, **inputs: Any) -> Any:
    size = inputs["keypoints0"].new_ones(1, 2)
    return model(
        {
            f"image{i}": {key: inputs[f"{key}{i}"] for key in ("keypoints", "descriptors")} | {"image_size": size}
            for i in (0, 1)
        }
    )


def _warped(model: Any, pixel_values: Any, offsets: Any) -> Any:
    """Features, through the homography that moves the corners of a square by `offsets`."""
    corners = offsets.new_tensor([[0, 0], [31, 0], [31, 31], [0, 31]]).expand_as(offsets)
    homography = _get("kornia.geometry.get_perspective_transform")(corners + 4 * offsets, corners)
    return _get("kornia.geometry.warp_perspective")(model(pixel_values), homography, (32, 32))


def _with_cache(model: Any, past_key: Any, past_value: Any, **inputs: Any) -> Any:
    cache = _get("transformers.DynamicCache")()
    cache.update(past_key, past_value, 0)
    logits = model(**inputs, past_key_values=cache, use_cache=True).logits
    return logits, cache.layers[0].keys, cache.layers[0].values


def _decoder(name: str, heads: int, **settings: Any) -> Architecture:
    """One layer, whose key/value cache of `heads` heads is an input and an output."""
    cache = Input(("batch", heads, "past", 16))
    return Architecture(
        "decoders",
        _transformers(name, **_TEXT | settings),
        {"input_ids": _TOKENS, "attention_mask": Input(("batch", "total"), "ones"), "past_key": cache,
         "past_value": cache},
        "logits present_key present_value",
        _BATCH | {"tokens": (3, 1), "past": (5, 12), "total": (8, 13)},
        _with_cache,
    )  # fmt: skip


def _first_image(model: Any, image: Any) -> Any:
    return model([image])[0]


_BATCH = {"batch": (2, 1)}
_AREA = {"height": (128, 160), "width": (192, 128)}
_IMAGES = _BATCH | _AREA
_PIXELS = {"pixel_values": Input(("batch", 3, "height", "width"))}
_IMAGE = {"image": Input((3, "height", "width"), "uniform")}
_GRAY = Input((1, 1, "height", "width"), "uniform")
_TOKENS = Input(("batch", "tokens"), "tokens")
_WAVE, _SAMPLES = {"input_values": Input(("batch", "samples"))}, _BATCH | {"samples": (4000, 6400)}
_LATENT = _BATCH | {"height": (16, 32), "width": (24, 16)}
_CLOUD, _POINTS = {"points": Input(("batch", "points", 3), "uniform")}, _BATCH | {"points": (200, 333)}

_SMALL = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
_TEXT = _SMALL | {"vocab_size": 128, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
_STAGES = {"hidden_sizes": [8, 16, 24, 32], "depths": [1, 1, 1, 1]}
_FEATURES = ["stage1", "stage2", "stage3", "stage4"]
_WAV2VEC = _TEXT | {"conv_dim": [16] * 7, "num_conv_pos_embeddings": 16, "num_conv_pos_embedding_groups": 2}
_DETR = {"d_model": 32, "encoder_layers": 1, "decoder_layers": 2, "encoder_ffn_dim": 32, "decoder_ffn_dim": 32}
_RESNET = {"model_type": "resnet", "embedding_size": 8, "layer_type": "basic", "out_features": _FEATURES[1:]} | _STAGES
_TWO_STAGE = {
    "rpn_post_nms_top_n_test": 30,
    "rpn_pre_nms_top_n_test": 100,
    "box_detections_per_img": 5,
    "box_head": lambda: _get("torchvision.models.detection.faster_rcnn.TwoMLPHead")(32 * 7 * 7, 32),
    "box_predictor": lambda: _get("torchvision.models.detection.faster_rcnn.FastRCNNPredictor")(32, 3),
}

# fmt: off
ZOO = {
    "retinanet": Architecture(
        "detection",
        _detector("RetinaNet", num_classes=3, score_thresh=0.01, topk_candidates=100, detections_per_img=20),
        _IMAGE, "boxes scores labels", _AREA, _first_image),
    "fcos": Architecture(
        "detection", _detector("FCOS", num_classes=3, score_thresh=0.05, topk_candidates=100, detections_per_img=20),
        _IMAGE, "boxes scores labels", _AREA, _first_image),
    "deformable-detr": Architecture(
        "detection",
        _transformers("DeformableDetrForObjectDetection", **_DETR, backbone_config=_RESNET, num_queries=10),
        _PIXELS, "logits pred_boxes", _IMAGES),
    "yolos": Architecture(
        "detection", _transformers("YolosForObjectDetection", **_SMALL | {"num_hidden_layers": 2}, image_size=[96, 96],
                                   num_detection_tokens=10),
        _PIXELS, "logits pred_boxes", _IMAGES),
    "owlv2": Architecture(
        "detection",
        _transformers("Owlv2ForObjectDetection", text_config=_TEXT, vision_config=_SMALL | {"image_size": 96},
                      projection_dim=32),
        {"input_ids": Input(("queries", 16), "tokens"), "pixel_values": Input((1, 3, 96, 96))},
        "logits pred_boxes", {"queries": (3, 2)}),
    "keypoint-rcnn": Architecture(
        "detection",
        _detector(
            "KeypointRCNN", **_TWO_STAGE,
            keypoint_head=lambda: _get("torchvision.models.detection.keypoint_rcnn.KeypointRCNNHeads")(32, [16]),
            keypoint_predictor=lambda: _get("torchvision.models.detection.keypoint_rcnn.KeypointRCNNPredictor")(16, 4)),
        _IMAGE, "boxes scores keypoints keypoints_scores", _AREA, _first_image),
    "d-fine": Architecture(
        "detection",
        _transformers("DFineForObjectDetection", **_DETR, backbone_config=_RESNET, encoder_in_channels=[16, 24, 32],
                      encoder_hidden_dim=32, decoder_in_channels=[32] * 3, num_queries=20, num_denoising=0),
        _PIXELS, "logits pred_boxes", _IMAGES),
    "mask-rcnn": Architecture(
        "segmentation",
        _detector(
            "MaskRCNN", **_TWO_STAGE,
            mask_head=_from("torchvision.models.detection.mask_rcnn.MaskRCNNHeads", in_channels=32, layers=[16],
                            dilation=1),
            mask_predictor=_from("torchvision.models.detection.mask_rcnn.MaskRCNNPredictor", in_channels=16,
                                 dim_reduced=8,
                                 num_classes=3)),
        _IMAGE, "boxes scores labels masks", _AREA, _first_image),
    "segformer": Architecture(
        "segmentation",
        _transformers("SegformerForSemanticSegmentation", **_STAGES, num_attention_heads=[1, 1, 2, 2],
                      decoder_hidden_size=16),
        _PIXELS, "logits", _IMAGES),
    "upernet-convnext": Architecture(
        "segmentation",
        _transformers("UperNetForSemanticSegmentation", hidden_size=16, use_auxiliary_head=False,
                      backbone_config={"model_type": "convnext", "out_features": _FEATURES} | _STAGES),
        {"pixel_values": Input(("batch", 3, 192, 192))}, "logits", _BATCH),
    "sam": Architecture(
        "segmentation",
        _transformers(
            "SamModel",
            vision_config=_SMALL | {"num_hidden_layers": 2, "image_size": 128, "output_channels": 32, "window_size": 3,
                                    "global_attn_indexes": [1], "num_pos_feats": 16, "mlp_dim": 64},
            prompt_encoder_config={"hidden_size": 32, "image_size": 128},
            mask_decoder_config={"hidden_size": 32, "mlp_dim": 64, "num_attention_heads": 2,
                                 "iou_head_hidden_dim": 32}),
        {"pixel_values": Input((1, 3, 128, 128)), "input_points": Input((1, "prompts", "points", 2), "uniform"),
         "input_labels": Input((1, "prompts", "points"), "ones")},
        "iou_scores pred_masks", {"prompts": (2, 1), "points": (3, 2)}),
    "swin": Architecture(
        "segmentation",
        _transformers("SwinBackbone", embed_dim=16, depths=[2, 2], num_heads=[1, 2], window_size=7,
                      out_features=["stage2"]),
        _PIXELS, "features", _IMAGES, lambda model, pixel_values: model(pixel_values).feature_maps),
    "maxvit": Architecture(
        "segmentation",
        lambda: _get("timm.models.maxxvit.MaxxVit")(
            _get("timm.models.maxxvit.MaxxVitCfg")(embed_dim=(32, 32), depths=(1, 1), block_type=("M", "M"),
                                                   stem_width=16),
            img_size=128),
        {"x": Input(("batch", 3, 128, 128))}, "features", _BATCH, lambda model, x: model.forward_features(x)),
    "depth-anything": Architecture(
        "segmentation",
        _transformers(
            "DepthAnythingForDepthEstimation", reassemble_hidden_size=32, neck_hidden_sizes=[8, 8, 16, 16],
            fusion_hidden_size=16, head_hidden_size=8,
            backbone_config={"model_type": "dinov2", "hidden_size": 32, "num_hidden_layers": 4,
                             "num_attention_heads": 2,
                             "image_size": 70, "out_features": _FEATURES, "reshape_hidden_states": False}),
        _PIXELS, "predicted_depth", _BATCH | {"height": (112, 140), "width": (154, 126)}),
    "beit": Architecture(
        "segmentation", _transformers("BeitModel", **_SMALL, image_size=64, use_relative_position_bias=True),
        _PIXELS, "last_hidden_state", _IMAGES),
    "swin2sr": Architecture(
        "segmentation", _transformers("Swin2SRModel", embed_dim=16, depths=[2], num_heads=[2]),
        _PIXELS, "last_hidden_state", _BATCH | {"height": (32, 40), "width": (48, 24)}),
    "superpoint": Architecture(
        "matching", _from("trtc.bench.zoo_networks.SuperPoint"),
        {"image": _GRAY}, "keypoints scores descriptors", _AREA),
    "lightglue": Architecture(
        "matching",
        _from("kornia.feature.LightGlue", features=None, input_dim=32, descriptor_dim=32, n_layers=2, num_heads=2,
              depth_confidence=-1, width_confidence=-1, filter_threshold=0.0),
        {"keypoints0": Input((1, "m", 2), "uniform"), "descriptors0": Input((1, "m", 32)),
         "keypoints1": Input((1, "n", 2), "uniform"), "descriptors1": Input((1, "n", 32))},
        "matches0 matching_scores0", {"m": (40, 64), "n": (50, 30)}, _lightglue),
    "loftr": Architecture(
        "matching", _loftr, {"image0": _GRAY, "image1": _GRAY}, "keypoints0 keypoints1 confidence", _AREA,
        lambda model, **images: model(images)),
    "efficient-loftr": Architecture(
        "matching",
        _transformers("EfficientLoFTRForKeypointMatching", stage_num_blocks=[1] * 4, out_features=[16, 16, 16, 32],
                      hidden_size=32, num_attention_layers=1, num_attention_heads=8, coarse_matching_threshold=0.0),
        {"pixel_values": Input(("batch", 2, 3, "height", "width"), "uniform")}, "matches matching_scores keypoints",
        _IMAGES),
    "homography-warp": Architecture(
        "matching", _from("torch.nn.Conv2d", in_channels=3, out_channels=4, kernel_size=3),
        _PIXELS | {"offsets": Input(("batch", 4, 2), "uniform")}, "warped", _IMAGES, _warped),
    "raft": Architecture(
        "optical flow", _from("torchvision.models.optical_flow.raft_small"),
        dict.fromkeys(["image1", "image2"], _PIXELS["pixel_values"]), "flow", _IMAGES,
        lambda model, **images: model(**images, num_flow_updates=2)[-1]),
    "pwc-net": Architecture(
        "optical flow", _from("trtc.bench.zoo_networks.PwcNet"),
        dict.fromkeys(["image1", "image2"], _PIXELS["pixel_values"]), "flow", _IMAGES),
    "wavlm": Architecture("speech", _transformers("WavLMForCTC", **_WAV2VEC), _WAVE, "logits", _SAMPLES),
    "parakeet": Architecture(
        "speech",
        _transformers("ParakeetForCTC", vocab_size=32, pad_token_id=0,
                      encoder_config=_SMALL | {"subsampling_conv_channels": 8}),
        {"input_features": Input(("batch", "frames", 80)), "attention_mask": Input(("batch", "frames"), "ones")},
        "logits", _BATCH | {"frames": (100, 163)}),
    "moonshine": Architecture(
        "speech",
        _transformers("MoonshineForConditionalGeneration", vocab_size=128, hidden_size=32, intermediate_size=64,
                      encoder_num_hidden_layers=1, decoder_num_hidden_layers=1, encoder_num_attention_heads=2,
                      decoder_num_attention_heads=2, use_cache=False),
        _WAVE | {"decoder_input_ids": _TOKENS}, "logits", _SAMPLES | {"tokens": (5, 9)}),
    "encodec": Architecture(
        "speech",
        _transformers("EncodecModel", hidden_size=16, num_filters=4, codebook_size=64, codebook_dim=16,
                      num_lstm_layers=1,
                      target_bandwidths=[1.5]),
        {"input_values": Input(("batch", 1, "samples"))}, "audio_codes audio_values", _SAMPLES),
    "fastspeech2": Architecture(
        "speech",
        _transformers("FastSpeech2ConformerModel", hidden_size=32, vocab_size=128, encoder_layers=1, decoder_layers=1,
                      encoder_linear_units=32, decoder_linear_units=32, speech_decoder_postnet_units=16,
                      duration_predictor_channels=16, energy_predictor_channels=16, pitch_predictor_channels=16,
                      pitch_predictor_layers=2, speech_decoder_postnet_layers=2),
        {"input_ids": Input((1, "tokens"), "tokens")}, "spectrogram", {"tokens": (12, 20)}),
    "mimi": Architecture(
        "speech",
        _transformers("MimiModel", **_SMALL, num_key_value_heads=2, head_dim=16, num_filters=4, codebook_size=64,
                      codebook_dim=16, vector_quantization_hidden_dimension=16, num_quantizers=3, upsample_groups=32),
        {"input_values": Input(("batch", 1, "samples"))}, "audio_codes audio_values", _SAMPLES),
    "conformer": Architecture(
        "speech", _transformers("Wav2Vec2ConformerForCTC", **_WAV2VEC, max_source_positions=2000), _WAVE, "logits",
        _SAMPLES),
    "sd-unet": Architecture(
        "diffusion",
        _from("diffusers.UNet2DConditionModel", block_out_channels=(16, 32), layers_per_block=1, norm_num_groups=8,
              down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
              up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
              cross_attention_dim=16, attention_head_dim=2),
        {"sample": Input(("batch", 4, "height", "width")), "timestep": Input(("batch",), "tokens"),
         "encoder_hidden_states": Input(("batch", "tokens", 16))},
        "noise", _LATENT | {"tokens": (7, 11)}),
    "sd-vae-decoder": Architecture(
        "diffusion",
        _from("diffusers.AutoencoderKL", block_out_channels=(16, 32), norm_num_groups=8,
              down_block_types=("DownEncoderBlock2D",) * 2, up_block_types=("UpDecoderBlock2D",) * 2),
        {"latent": Input(("batch", 4, "height", "width"))}, "image", _LATENT, lambda model,
        latent: model.decode(latent)),
    "sd3": Architecture(
        "diffusion",
        _from("diffusers.SD3Transformer2DModel", sample_size=32, in_channels=4, out_channels=4, num_layers=2,
              attention_head_dim=16, num_attention_heads=2, joint_attention_dim=16, caption_projection_dim=32,
              pooled_projection_dim=16, pos_embed_max_size=48),
        {"hidden_states": Input(("batch", 4, "height", "width")),
         "encoder_hidden_states": Input(("batch", "tokens", 16)),
         "pooled_projections": Input(("batch", 16)), "timestep": Input(("batch",), "uniform")},
        "noise", _LATENT | {"tokens": (7, 11)}),
    "flux": Architecture(
        "diffusion",
        _from("diffusers.FluxTransformer2DModel", in_channels=8, num_layers=1, num_single_layers=1,
              attention_head_dim=16,
              num_attention_heads=2, joint_attention_dim=16, pooled_projection_dim=16, axes_dims_rope=(4, 6, 6)),
        {"hidden_states": Input(("batch", "patches", 8)), "encoder_hidden_states": Input(("batch", "tokens", 16)),
         "pooled_projections": Input(("batch", 16)), "timestep": Input(("batch",), "uniform"),
         "img_ids": Input(("patches", 3), "uniform"), "txt_ids": Input(("tokens", 3), "uniform")},
        "noise", _BATCH | {"patches": (24, 64), "tokens": (7, 11)}),
    "wan-video": Architecture(
        "diffusion",
        _from("diffusers.WanTransformer3DModel", num_attention_heads=2, attention_head_dim=12, in_channels=4,
              out_channels=4,
              text_dim=16, freq_dim=16, ffn_dim=32, num_layers=1, rope_max_seq_len=32),
        {"hidden_states": Input(("batch", 4, "frames", "height", "width")), "timestep": Input(("batch",), "tokens"),
         "encoder_hidden_states": Input(("batch", "tokens", 16))},
        "noise", _LATENT | {"frames": (3, 2), "tokens": (7, 11)}),
    "pointnet2": Architecture("point clouds", _from("trtc.bench.zoo_networks.PointNet2"), _CLOUD, "logits", _POINTS),
    "dgcnn": Architecture("point clouds", _from("trtc.bench.zoo_networks.Dgcnn"), _CLOUD, "logits", _POINTS),
    "gemma3": _decoder("Gemma3ForCausalLM", 1, num_key_value_heads=1, head_dim=16, sliding_window=6),
    "bloom": _decoder("BloomForCausalLM", 2),
    "mixtral": _decoder("MixtralForCausalLM", 1, num_key_value_heads=1, num_local_experts=4,
                        experts_implementation="batched_mm"),
    "t5": Architecture(
        "decoders",
        _transformers("T5ForConditionalGeneration", vocab_size=128, d_model=32, d_kv=16, d_ff=64, num_layers=1,
                      num_heads=2,
                      use_cache=False),
        {"input_ids": _TOKENS, "attention_mask": Input(("batch", "tokens"), "ones"),
         "decoder_input_ids": Input(("batch", "decoded"), "tokens")},
        "logits", _BATCH | {"tokens": (9, 30), "decoded": (4, 1)}),
    "long-t5": Architecture(
        "decoders",
        _transformers("LongT5ForConditionalGeneration", vocab_size=128, d_model=32, d_kv=16, d_ff=64, num_layers=1,
                      num_heads=2, use_cache=False, encoder_attention_type="transient-global", local_radius=7,
                      global_block_size=4),
        {"input_ids": _TOKENS, "attention_mask": Input(("batch", "tokens"), "ones"),
         "decoder_input_ids": Input(("batch", "decoded"), "tokens")},
        "logits", _BATCH | {"tokens": (19, 30), "decoded": (4, 1)}),
    "mamba": Architecture(
        "decoders",
        _transformers("MambaForCausalLM", vocab_size=128, hidden_size=32, num_hidden_layers=1, use_cache=False),
        {"input_ids": Input(("batch", 8), "tokens")}, "logits", _BATCH),
}
# fmt: on
