"""Compiling a small model and running it as a user would, with the original's types."""

import tempfile
from pathlib import Path

import numpy as np

import trtc
from support import assert_same, run, saved_and_loaded
from trtc.targets import find_target

TARGETS = ["orin", "rtx"]


def answers(compiled, **feed):
    with tempfile.TemporaryDirectory() as scratch:
        return list(saved_and_loaded(compiled, Path(scratch)).run(feed).values())


def check(model, target, expected=None, tolerance=1e-5, **feed):
    """Compile, and compare with `expected`, or else with the original in onnxruntime."""
    compiled = trtc.compile(model, target, verify=False)
    expected = run(model, **feed) if expected is None else [np.asarray(each) for each in expected]
    assert_same(answers(compiled, **feed), expected, tolerance)
    return compiled


def integers(dtype, *shape, seed=0, target=None):
    """Over the type's whole range, with both ends of it; or over nearly all of 32 bits, if the target has no more."""
    if target and not find_target(target).has_int64 and np.dtype(dtype).itemsize == 8:
        narrow = integers("int32", *shape, seed=seed).clip(999 - 2**31, 2**31 - 999)
        return (abs(narrow) if dtype == "uint64" else narrow).astype(dtype)
    limits = np.iinfo(dtype)
    array = np.random.default_rng(seed).integers(limits.min, limits.max, shape, dtype, endpoint=True)
    array.flat[seed % array.size], array.flat[(seed + 1) % array.size] = limits.min, limits.max
    return array
