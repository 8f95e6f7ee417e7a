"""`python -m trtc.bench`."""

import argparse
import sys

from trtc.cli import dispatch

_COMMANDS = {
    "conformance": "build ONNX's own node tests with and without trtc, run them if there is a GPU, and compare",
    "corpus": "do the same for case folders",
}

if __name__ == "__main__":
    sys.exit(dispatch(argparse.ArgumentParser(prog="python -m trtc.bench"), "trtc.bench", _COMMANDS, None))
