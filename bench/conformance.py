"""`python -m trtc.bench conformance`: ONNX's own node tests, through trtc and through stock TensorRT."""

from __future__ import annotations

import argparse

from trtc.bench.scoring import add_arguments, score

__all__ = ["add_arguments", "main"]


def main(args: argparse.Namespace) -> int:
    from trtc.bench.node_tests import node_test_folders

    return score(node_test_folders(), args)
