"""The flags that `compile`, `check` and `rules explain` share."""

from __future__ import annotations

import argparse
import functools
from collections import defaultdict
from typing import TYPE_CHECKING, Any, cast

from trtc.errors import UsageError

if TYPE_CHECKING:
    from trtc.compiler.options import Settings
    from trtc.profiles.request import ProfileSettings


def add_repeatable(parser: argparse._ActionsContainer, flag: str, metavar: str, help: str) -> None:
    parser.add_argument(flag, action="append", default=[], metavar=metavar, help=help)


def add_model_flags(parser: argparse.ArgumentParser, default_target: str | None = None) -> None:
    parser.add_argument("model", help="an ONNX file")
    parser.add_argument(
        "-t",
        "--target",
        required=default_target is None,
        default=default_target,
        help="a device or release: see `trtc targets`",
    )
    add_repeatable(parser, "--rules", "FILE", "a .pat file, a folder of them, or a .py extension")
    add_repeatable(parser, "--disable", "RULE", "switch off a rule, a pass or a group, by name")
    add_repeatable(parser, "--fix-input", "NAME=VALUE", "freeze an input, as in sr=16000")
    add_repeatable(parser, "--plugin", "DOMAIN.OP", "a custom operator that you supply as a plugin")
    parser.add_argument(
        "--state",
        action="append",
        nargs="?",
        const="",
        metavar="INPUT=OUTPUT",
        help="keep the outputs that feed the next call on the device; with no value, the graph says which",
    )
    parser.add_argument("--capacity", type=positive, metavar="TOKENS", help="the most that a cache of --state holds")
    shapes = parser.add_argument_group("shapes", "Every dynamic dimension gets a default range; these change it.")
    add = functools.partial(shapes.add_argument, action=_InOrder, dest="shape_flags", default=[])
    add("--batch", metavar="MIN:OPT:MAX", help="the range of the batch size; makes a fixed batch dynamic")
    add("--dim", metavar="NAME=MIN:OPT:MAX", help="the range of a named dimension")
    for corner, meaning in (("min", "smallest"), ("opt", "optimum"), ("max", "largest")):
        add(f"--{corner}-shapes", f"--{corner}Shapes", metavar="SHAPES", help=f"{meaning} shapes, as in a:1x3x8,b:1")
    add("--shapes", metavar="SHAPES", help="one fixed shape for each input named")
    add("--profile", metavar="INDEX", help="start profile 0, 1, ...: the shape flags after it are its own")


def add_accuracy_flag(parser: argparse._ActionsContainer) -> None:
    parser.add_argument(
        "--accuracy",
        action="append",
        metavar="[OUTPUT=]DB",
        help="the minimum signal-to-noise ratio, in dB, of each output, or of the one named",
    )


def add_plugin_library_flag(parser: argparse.ArgumentParser) -> None:
    add_repeatable(parser, "--plugin-library", "LIB.so", "a library of TensorRT plugins to load")


def settings(args: argparse.Namespace) -> Settings:
    common, *profiles = map(_profile, _sections(args.shape_flags))
    return {
        **cast("Settings", common),
        "profiles": profiles,
        "rules": args.rules,
        "disable": args.disable,
        "fix_inputs": args.fix_input,
        "plugins": args.plugin,
        "state": args.state,
        "capacity": args.capacity,
    }


class _InOrder(argparse.Action):
    """Keeps flags with their values in the order given, since `--profile` divides them."""

    def __call__(
        self, parser: object, namespace: argparse.Namespace, values: Any, option_string: object = None
    ) -> None:
        setattr(namespace, self.dest, [*getattr(namespace, self.dest), (self.option_strings[0], values)])


def _sections(flags: list[tuple[str, str]]) -> list[dict[str, list[str]]]:
    """The values of each flag: before the first `--profile`, and then after each."""
    sections: list[dict[str, list[str]]] = [defaultdict(list)]
    for flag, value in flags:
        if flag != "--profile":
            sections[-1][flag].append(value)
        elif value == str(len(sections) - 1):
            sections.append(defaultdict(list))
        else:
            raise UsageError(
                f"--profile {value}: number the profiles in order, so that this one is {len(sections) - 1}"
            )
    return sections


def _profile(given: dict[str, list[str]]) -> ProfileSettings:
    if len(given["--batch"]) > 1:
        raise UsageError("--batch is given twice; for several profiles, put --profile 0, --profile 1, ... before each")
    smallest, usual, largest = (",".join(given[f"--{c}-shapes"] or given["--shapes"]) for c in ("min", "opt", "max"))
    batch = next(iter(given["--batch"]), None)
    return {"min_shapes": smallest, "opt_shapes": usual, "max_shapes": largest, "dims": given["--dim"], "batch": batch}


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f'"{text}" is not a positive whole number')
    return int(text)
