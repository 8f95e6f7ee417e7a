"""What the tests of element types share."""

import numpy as np

from support import compiled_alike
from trtc.targets import find_target

TARGETS = ["orin", "rtx"]


def check(model, target, expected=None, tolerance=1e-5, **feed):
    """`compiled_alike` for one feed, and unverified: onnxruntime lacks or gets wrong many of these types."""
    return compiled_alike(model, feed, target=target, expected=expected, tolerance=tolerance, verify=False)


def integers(dtype, *shape, seed=0, target=None):
    """Over the type's whole range, with both ends of it; or over nearly all of 32 bits, if the target has no more."""
    if target and not find_target(target).has_int64 and np.dtype(dtype).itemsize == 8:
        narrow = integers("int32", *shape, seed=seed).clip(999 - 2**31, 2**31 - 999)
        return (abs(narrow) if dtype == "uint64" else narrow).astype(dtype)
    limits = np.iinfo(dtype)
    array = np.random.default_rng(seed).integers(limits.min, limits.max, shape, dtype, endpoint=True)
    array.flat[seed % array.size], array.flat[(seed + 1) % array.size] = limits.min, limits.max
    return array
