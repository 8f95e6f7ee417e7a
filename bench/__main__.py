"""`python -m trtc.bench`."""

import argparse
import sys

from trtc.cli import dispatch

_COMMANDS = {
    "engines": "build case folders both ways, run them on a GPU if there is one, and compare with onnxruntime",
}

if __name__ == "__main__":
    sys.exit(dispatch(argparse.ArgumentParser(prog="python -m trtc.bench"), "trtc.bench", _COMMANDS, None))
