"""Copying a large array on the host. One core takes longer over a batch of frames than the GPU does over the model."""

from __future__ import annotations

import os
import threading

import numpy as np

from trtc.support.arrays import Array

_BYTES_A_THREAD = 2 << 20  # fewer take less time than starting it does
_MOST_THREADS = min(os.cpu_count() or 1, 6)  # which fill the memory's bandwidth


def copy_into(target: Array, source: Array) -> None:
    """Both have one shape and type, and `target` is contiguous."""
    count = min(source.nbytes // _BYTES_A_THREAD, _MOST_THREADS)
    if count < 2 or not source.flags.c_contiguous:
        target[...] = source
        return
    own, *others = zip(*(np.array_split(each.reshape(-1).view(np.uint8), count) for each in (target, source)))
    threads = [threading.Thread(target=np.copyto, args=pair) for pair in others]
    for thread in threads:
        thread.start()
    np.copyto(*own)
    for thread in threads:
        thread.join()
