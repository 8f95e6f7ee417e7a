"""The configuration of DeepStream's `nvinferserver`, for a model that takes one image."""

from __future__ import annotations

from trtc.errors import TrtcError
from trtc.runtime.manifest import Manifest
from trtc.serving.pbtxt import Enum, Message
from trtc.serving.triton import served

FILE_NAME = "config_nvinferserver.txt"
_FORMATS = {1: "IMAGE_FORMAT_GRAY", 3: "IMAGE_FORMAT_RGB"}
_ORDERS = {1: "TENSOR_ORDER_LINEAR", 3: "TENSOR_ORDER_NHWC"}  # by the axis of the channels
_LACKING_TYPES = ("bool", "bfloat16")
_LARGEST_BATCH = 1024


def config(manifest: Manifest, name: str, max_batch_size: int) -> Message:
    """For a file in the model's own folder. The outputs are attached to each frame as they are."""
    inputs, outputs = served(manifest)
    if len(inputs) != 1:
        names = ", ".join(f'"{each.name}"' for each in inputs)
        raise TrtcError(f"--deepstream: nvinferserver feeds one image, and the model takes {names}; see --fix-input")
    (image,) = inputs
    channels = next((axis for axis in _ORDERS if len(image.dims) == 4 and image.dims[axis] in _FORMATS), None)
    if channels is None:
        raise TrtcError(f'--deepstream: "{image.name}" is {list(image.dims)}, not NCHW or NHWC with 1 or 3 channels')
    if odd := [each for each in (image, *outputs) if each.dtype in _LACKING_TYPES]:
        raise TrtcError(f'--deepstream: "{odd[0].name}" is {odd[0].dtype}, which nvinferserver lacks')
    extents = next(each for stage in manifest.stages for each in stage.inputs if each.name == image.tensor).extents
    single = next((each for each in extents if each.min[0] <= 1), None)
    if single is None:
        raise TrtcError("--deepstream: a batch may hold a single frame, which no profile takes; use --batch 1:OPT:MAX")
    return {
        "infer_config": {
            "unique_id": 1,
            "gpu_ids": [0],
            "max_batch_size": min(max(max_batch_size, 1), _LARGEST_BATCH),
            "backend": {
                "inputs": {"name": image.name, "dims": single.opt[1:]},
                "triton": {
                    "model_name": name,
                    "version": -1,
                    "model_repo": {"root": "..", "strict_model_config": True},
                },
            },
            "preprocess": {
                "network_format": Enum(_FORMATS[image.dims[channels]]),
                "tensor_order": Enum(_ORDERS[channels]),
                "tensor_name": image.name,
                "normalize": {
                    "scale_factor": 1 / 255 if image.dtype.startswith("float") else 1.0,
                    "channel_offsets": [0.0] * image.dims[channels],
                },
            },
            "postprocess": {"other": {}},
        },
        "input_control": {"process_mode": Enum("PROCESS_MODE_FULL_FRAME")},
        "output_control": {"output_tensor_meta": True},
    }
