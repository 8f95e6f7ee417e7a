import contextlib
import os

import pytest

from trtc.support.worker import Worker


def pytest_runtest_setup(item):
    if item.get_closest_marker("download") and not os.environ.get("TRTC_DOWNLOAD"):
        pytest.skip("it fetches a trained model; set TRTC_DOWNLOAD=1")


@pytest.fixture
def as_if_shipped(monkeypatch):
    """A test's own rules are not checked where they fire, so that only the whole model can show them wrong."""
    monkeypatch.setattr("trtc.verify.per_rewrite.recorder.Recorder.watching", lambda self, pipeline: pipeline)


@pytest.fixture(scope="module")
def worker():
    """A child process, for native code that may crash."""
    with contextlib.closing(Worker()) as made:
        yield made
