import os

import pytest


def pytest_runtest_setup(item):
    if item.get_closest_marker("download") and not os.environ.get("TRTC_DOWNLOAD"):
        pytest.skip("it fetches a trained model; set TRTC_DOWNLOAD=1")
