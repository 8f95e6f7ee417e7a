"""`python -m trtc.bench corpus DIR...`: case folders, through trtc and through stock TensorRT."""

from __future__ import annotations

import argparse
from pathlib import Path

from trtc.bench import scoring
from trtc.errors import UsageError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    about = "a folder with model.onnx and feed*.npz, or one that holds such folders at any depth"
    parser.add_argument("folders", nargs="+", type=Path, metavar="DIR", help=about)
    scoring.add_arguments(parser)


def main(args: argparse.Namespace) -> int:
    cases = []
    for folder in args.folders:
        if not (found := sorted(model.parent.resolve() for model in folder.rglob("model.onnx"))):
            raise UsageError(f"{folder} holds no case: there is no model.onnx in it")
        cases += found
    return scoring.score(cases, args)
