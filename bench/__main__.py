"""`python -m trtc.bench`."""

import argparse
import sys

from trtc.cli import dispatch

_COMMANDS = {
    "speed": "(the default) measure compile time, time to an engine and latency, each beside its peers",
    "tokens": "measure tokens a second in a session, beside a stock engine whose cache grows",
    "overhead": "measure what a call on GPU tensors costs over replaying the engine",
    "frames": "measure requests a second from uint8 frames, beside OpenCV and a stock engine",
    "int8": "measure INT8's accuracy and latency, and calibration's time and memory, beside other quantizers",
    "conformance": "build ONNX's own node tests with and without trtc, run them if there is a GPU, and compare",
    "corpus": "do the same for case folders",
    "zoo": "do the same for architectures that it exports from PyTorch, with no flag but the target",
}

if __name__ == "__main__":
    is_named = any(first in (*_COMMANDS, "-h", "--help") for first in sys.argv[1:2])
    arguments = sys.argv[1:] if is_named else ["speed", *sys.argv[1:]]
    sys.exit(dispatch(argparse.ArgumentParser(prog="python -m trtc.bench"), "trtc.bench", _COMMANDS, arguments))
