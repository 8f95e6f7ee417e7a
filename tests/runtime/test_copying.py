import numpy as np
import pytest

from trtc.runtime import copying


@pytest.mark.parametrize("dtype", [np.uint8, np.float32, bool])
@pytest.mark.parametrize("view", [np.s_[:], np.s_[..., ::-1], np.s_[:0], np.s_[0, 0, 0, ...]], ids=str)
def test_every_element_arrives_however_the_array_is_split(monkeypatch, dtype, view):
    monkeypatch.setattr(copying, "_BYTES_A_THREAD", 50)
    monkeypatch.setattr(copying, "_MOST_THREADS", 4)
    source = np.random.default_rng(0).integers(1, 200, (7, 11, 3)).astype(dtype)[view]
    target = np.zeros(source.shape, dtype)
    copying.copy_into(target, source)
    np.testing.assert_array_equal(target, source)
