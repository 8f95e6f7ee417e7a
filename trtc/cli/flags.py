"""The flags that `compile`, `check` and `rules explain` share."""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from trtc.options import Settings


def add_model_flags(parser: argparse.ArgumentParser, default_target: str | None = None) -> None:
    parser.add_argument("model", help="an ONNX file")
    parser.add_argument(
        "-t",
        "--target",
        required=default_target is None,
        default=default_target,
        help="a device or release: see `trtc targets`",
    )
    parser.add_argument(
        "--rules", action="append", default=[], metavar="FILE", help="a .pat file, a folder of them, or a .py extension"
    )
    parser.add_argument(
        "--disable", action="append", default=[], metavar="RULE", help="switch off a rule, or a file of them by name"
    )
    parser.add_argument(
        "--fix-input", action="append", default=[], metavar="NAME=VALUE", help="freeze an input, as in sr=16000"
    )
    parser.add_argument(
        "--plugin",
        action="append",
        default=[],
        metavar="DOMAIN.OP",
        help="a custom operator that you supply as a plugin",
    )
    shapes = parser.add_argument_group("shapes", "Every free dimension gets a default range; these change it.")
    shapes.add_argument(
        "--dim", action="append", default=[], metavar="NAME=MIN:OPT:MAX", help="the range of a named dimension"
    )
    for corner, meaning in (("min", "smallest"), ("opt", "most usual"), ("max", "largest")):
        shapes.add_argument(
            f"--{corner}-shapes",
            f"--{corner}Shapes",
            action="append",
            default=[],
            metavar="SHAPES",
            help=f"the {meaning} shapes, as in a:1x3x8,b:1",
        )
    shapes.add_argument(
        "--shapes", action="append", default=[], metavar="SHAPES", help="one fixed shape for each input named"
    )


def add_plugin_library_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--plugin-library", action="append", default=[], metavar="LIB.so", help="a library of TensorRT plugins to load"
    )


def add_report_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--report", type=Path, metavar="FILE.html", help="write one self-contained page about the result"
    )


def settings(args: argparse.Namespace) -> Settings:
    return {
        "min_shapes": ",".join(args.min_shapes or args.shapes),
        "opt_shapes": ",".join(args.opt_shapes or args.shapes),
        "max_shapes": ",".join(args.max_shapes or args.shapes),
        "dims": args.dim,
        "rules": args.rules,
        "disable": args.disable,
        "fix_inputs": args.fix_input,
        "plugins": args.plugin,
    }
