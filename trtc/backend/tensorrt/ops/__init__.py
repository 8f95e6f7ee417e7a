"""The converters, a family of operators a file. Importing this registers them."""

from trtc.backend.tensorrt.ops import (  # noqa: F401
    composite,
    control,
    convolution,
    creation,
    elementwise,
    indexing,
    layout,
    linear,
    normalization,
    plugins,
    quantization,
    recurrent,
    reduction,
    vision,
)
