"""What DeepStream's two inference elements must know of a model, and the configuration of `nvinferserver`."""

from __future__ import annotations

import attrs

from trtc.errors import TrtcError
from trtc.runtime.manifest import Manifest
from trtc.serving.pbtxt import Enum, Message
from trtc.serving.triton import served

FILE_NAME = "config_nvinferserver.txt"
LARGEST_BATCH = 1024
BILINEAR = 1  # NvBufSurfTransformInter_Bilinear
_FORMATS = {"grey": "IMAGE_FORMAT_GRAY", "rgb": "IMAGE_FORMAT_RGB", "bgr": "IMAGE_FORMAT_BGR"}
_LACKING_TYPES = ("bool", "bfloat16")


@attrs.frozen
class Preparation:
    """DeepStream scales a frame to `dims`, and gives `scale * (pixel - offsets)`."""

    dims: list[int]  # of the input, less its batch
    channels_last: bool
    channels: str
    scale: float
    offsets: list[float]
    letterbox: bool

    @classmethod
    def of(cls, manifest: Manifest) -> Preparation:
        if len(manifest.inputs) != 1:
            names = ", ".join(f'"{each.name}"' for each in manifest.inputs)
            raise TrtcError(f"--deepstream: DeepStream feeds one image, and the model takes {names}; see --fix-input")
        (given,), image = manifest.inputs, manifest.image
        taken = next(each for stage in manifest.stages for each in stage.inputs if each.name == given.name)
        fixed = [lo if lo == hi else -1 for lo, hi in zip(taken.min, taken.max)]
        axis = next((axis for axis in (1, 3) if len(fixed) == 4 and fixed[axis] in (1, 3)), None)
        if axis is None:
            raise TrtcError(f'--deepstream: "{given.name}" is {fixed}, not NCHW or NHWC with 1 or 3 channels')
        single = next((each for each in taken.extents if each.min[0] <= 1), None)
        if single is None:
            raise TrtcError(
                "--deepstream: a batch may hold a single frame, which no profile takes; use --batch 1:OPT:MAX"
            )
        dims, zeros = single.opt[1:], [0.0] * fixed[axis]
        if image is None:
            scale = 1 / 255 if given.dtype.startswith("float") else 1.0
            return cls(dims, axis == 3, "rgb" if fixed[axis] == 3 else "grey", scale, zeros, False)
        frames, letterbox = image.frames, image.fit == "letterbox"
        if image.fit == "crop" and (frames is None or frames.size == image.size):
            raise TrtcError(
                "--deepstream: DeepStream cannot crop the centre of a frame\n"
                "  help: add the camera's size to --image, as in frames=720x1280, and the engine will; or use stretch"
            )
        if frames:
            return cls(dims, frames.layout == "NHWC", frames.channels, 1.0, zeros, letterbox)
        if len(set(image.deviation)) > 1:
            raise TrtcError(
                "--deepstream: DeepStream has one scale for all channels, and this model has one for each\n"
                "  help: give --deepstream to `trtc compile`, which moves them into the engine"
            )
        return cls(dims, image.layout == "NHWC", image.channels, 1 / image.deviation[0], image.mean, letterbox)


def caveats(manifest: Manifest) -> list[str]:
    """Where DeepStream's preparation may not be the model's."""
    if (image := manifest.image) is None:
        return ["DeepStream is set for RGB and a plain scale, which is a guess: say what the model takes with --image"]
    notes = []
    if image.fill:
        notes.append(f"DeepStream pads a letterbox with 0, and not {image.fill}")
    if image.filter != "linear":
        notes.append(f"DeepStream resizes with its linear filter, and not {image.filter}")
    engine_resizes = image.frames is not None and image.frames.size != image.size
    return [] if engine_resizes else [f"{each}; the engine would, with --image frames=HEIGHTxWIDTH" for each in notes]


def config(manifest: Manifest, name: str, max_batch_size: int) -> Message:
    """For a file in the model's own folder. The outputs are attached to each frame as they are."""
    given, ((image,), outputs) = Preparation.of(manifest), served(manifest)
    if odd := [each for each in (image, *outputs) if each.dtype in _LACKING_TYPES]:
        raise TrtcError(f'--deepstream: "{odd[0].name}" is {odd[0].dtype}, which nvinferserver lacks')
    return {
        "infer_config": {
            "unique_id": 1,
            "gpu_ids": [0],
            "max_batch_size": min(max(max_batch_size, 1), LARGEST_BATCH),
            "backend": {
                "inputs": {"name": image.name, "dims": given.dims},
                "triton": {
                    "model_name": name,
                    "version": -1,
                    "model_repo": {"root": "..", "strict_model_config": True},
                },
            },
            "preprocess": {
                "network_format": Enum(_FORMATS[given.channels]),
                "tensor_order": Enum("TENSOR_ORDER_NHWC" if given.channels_last else "TENSOR_ORDER_LINEAR"),
                "tensor_name": image.name,
                "maintain_aspect_ratio": int(given.letterbox),
                "symmetric_padding": int(given.letterbox),
                "frame_scaling_filter": BILINEAR,
                "normalize": {"scale_factor": given.scale, "channel_offsets": given.offsets},
            },
            "postprocess": {"other": {}},
        },
        "input_control": {"process_mode": Enum("PROCESS_MODE_FULL_FRAME")},
        "output_control": {"output_tensor_meta": True},
    }
