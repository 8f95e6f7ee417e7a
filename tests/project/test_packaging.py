"""trtc works wherever it is installed from, outside the checkout."""

import os
import re
import shutil
import subprocess
import sys

import pytest

from support import ROOT

SOURCES = ("pyproject.toml", "README.md", "trtc", "passes", "patterns", "bench", "examples")
PIP = [sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check"]
OFFLINE = ["--no-deps", "--no-build-isolation", "--no-index"]


@pytest.fixture
def clone(tmp_path):
    folder = tmp_path / "clone"
    folder.mkdir()
    for name in SOURCES:
        if (ROOT / name).is_dir():
            shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__"))
        else:
            shutil.copy(ROOT / name, folder)
    return folder


def as_wheel(clone):
    subprocess.run([*PIP, "wheel", *OFFLINE, "--wheel-dir", clone.parent, clone], check=True)
    (wheel,) = clone.parent.glob("*.whl")
    return wheel


def as_git_url(clone):
    if not shutil.which("git"):
        pytest.skip("git is not installed")
    for arguments in ("init -q", "add .", "-c user.name=test -c user.email=test@example.invalid commit -qm test"):
        subprocess.run(["git", *arguments.split()], cwd=clone, check=True)
    return f"git+{clone.as_uri()}"


@pytest.mark.parametrize("packed", [as_wheel, as_git_url])
def test_the_main_job_runs_from_an_installed_copy(packed, clone, tmp_path):
    site = tmp_path / "site"
    subprocess.run([*PIP, "install", *OFFLINE, "--target", site, packed(clone)], check=True)

    installed = {path.relative_to(site / "trtc") for path in (site / "trtc").rglob("*")}
    sources = [(root, path) for root in ("trtc", "passes", "patterns", "bench") for path in (clone / root).rglob("*.*")]
    wanted = {path.relative_to(clone / "trtc" if root == "trtc" else clone) for root, path in sources}
    assert wanted - installed == set()

    def python(*arguments):
        env = os.environ | {"PYTHONPATH": str(site)}
        return subprocess.run(
            [sys.executable, *arguments], cwd=tmp_path, env=env, check=True, capture_output=True, text=True
        ).stdout

    python(clone / "examples" / "integer_grid.py")
    assert "verified  matches" in python(site / "bin" / "trtc", "compile", "integer_grid.onnx", "--target", "orin")


@pytest.mark.download
def test_the_readmes_first_command_ends_in_an_engine(clone):
    command = re.search(
        r"^python3 -m venv .* compile .*", (ROOT / "README.md").read_text(encoding="utf-8"), re.MULTILINE
    )
    subprocess.run(command[0], shell=True, cwd=clone, check=True)
    assert (clone / "integer_grid.trtc" / "model.engine").stat().st_size > 0
