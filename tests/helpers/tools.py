"""Where `.ci/prepare` put a real Python 3.8 and a Triton server."""

import os
from pathlib import Path

import pytest


def tool(path):
    found = Path(os.environ.get("TRTC_TOOLS", Path(__file__).parents[2] / ".venv" / "tools"), path)
    return found if found.exists() else pytest.skip(f"there is no {found}; run `.ci/prepare`")
