"""The runtime's kernel, and exchanging tensors. On a GPU these need only the driver, and no TensorRT."""

import numpy as np
import pytest

from fake_cuda import FakeCuda
from trtc.errors import UsageError
from trtc.runtime.cuda import Stream
from trtc.runtime.device_array import DeviceArray, borrowed, stream_handle
from trtc.runtime.driver import Driver
from trtc.runtime.kernels import Check, Move, Mover
from trtc.runtime.tensorrt import has_gpu

needs_driver = pytest.mark.skipif(not has_gpu(), reason="there is no GPU")


@pytest.fixture(params=["fake", pytest.param("driver", marks=[pytest.mark.gpu, needs_driver])])
def stream(request):
    return Stream(Driver(FakeCuda()) if request.param == "fake" else None)


def uploaded(stream, array):
    (there := DeviceArray.empty(stream.cuda, array.shape, array.dtype)).write(array)
    return there


def alarms_after(stream, moves, at=0):
    mover = Mover(stream, 2)
    with stream.cuda:
        mover.prepare(moves)(at)
        stream.wait()
    return mover.alarms.tolist()


@pytest.mark.parametrize("dtypes", ["f4 f2", "f2 f4", "i8 i4", "i4 i8", "i1 i4", "u1 i4", "f8 f8", "? ?"])
def test_types_are_converted_as_numpy_does(stream, dtypes):
    source, target = dtypes.split()
    x = np.linspace(0 if source == "u1" else -120, 120, 700).astype(source)
    y = uploaded(stream, np.zeros(701, target))
    assert alarms_after(stream, [Move(uploaded(stream, x), y)]) == [0, 0]
    assert np.asarray(y).tolist() == [*x.astype(target).tolist(), 0]


def test_rows_are_appended_to_many_caches_at_once(stream):
    rows = [np.arange(2 * 3 * (1 + at % 3) * 5, dtype=np.float32).reshape(2, 3, -1, 5) + at for at in range(65)]
    caches = [uploaded(stream, np.zeros((2, 3, 9, 5), np.float16)) for _ in rows]
    alarms_after(stream, [Move(uploaded(stream, x), cache, None, 2) for x, cache in zip(rows, caches)], at=4)
    for x, cache in zip(rows, caches):
        np.testing.assert_array_equal(np.asarray(cache), np.pad(x, [(0, 0), (0, 0), (4, 5 - x.shape[2]), (0, 0)]))


@pytest.mark.parametrize(
    ("last", "check", "is_raised"),
    [
        (np.float32(2), (-2, 2), False),
        (np.float32(0.1), (-2, 0.1), True),  # float32's 0.1 is a little more
        (np.float16(-3), (-2, 2), True),
        (np.float32("nan"), (-2, 2), True),
        (np.float32("nan"), (-2, 2, 1), False),
        (np.float32("-inf"), (-2, 2, 1), True),
        (np.float32("-inf"), (-2, 2, 3), False),
        (np.int64(2**32), (-5, 5), True),
        (np.int32(-5), (-5, 5), False),
    ],
)
def test_one_element_raises_the_alarm(stream, last, check, is_raised):
    x = np.zeros(1000, last.dtype)
    x[-1] = last
    assert alarms_after(stream, [Move(uploaded(stream, x), None, Check(1, *check))]) == [0, is_raised]


@pytest.mark.gpu
@needs_driver
@pytest.mark.parametrize("library", ["torch", "cupy"])
@pytest.mark.parametrize("dtype", ["float32", "float16", "int64", "uint8", "bool"])
def test_other_libraries_share_memory_both_ways(library, dtype):
    xp, stream, x = pytest.importorskip(library), Stream(), (np.arange(12).reshape(3, 4) % 3).astype(dtype)
    wrap = (lambda x: xp.as_tensor(x, device="cuda")) if library == "torch" else xp.asarray
    address = (lambda x: x.data_ptr()) if library == "torch" else (lambda x: x.data.ptr)
    theirs, ours, side = wrap(x), uploaded(stream, x), xp.cuda.Stream()
    for handle in (None, stream_handle(side)):
        found = borrowed("x", theirs, stream.cuda, handle)
        assert (found.address, found.dtype, np.asarray(found).tolist()) == (address(theirs), x.dtype, x.tolist())
        with pytest.raises(UsageError, match="not contiguous"):
            borrowed("x", theirs.T, stream.cuda, handle)
    for taken in (xp.from_dlpack(ours), wrap(ours)):
        assert (address(taken), taken.dtype, taken.tolist()) == (ours.address, theirs.dtype, x.tolist())
