"""The command line. Each command is a module with `add_arguments` and `main`, which imports what it needs."""

from __future__ import annotations

import argparse
import contextlib
import importlib
import os
import sys
from collections.abc import Mapping, Sequence
from typing import NoReturn

from trtc.cli.as_json import print_json
from trtc.cli.output import say
from trtc.errors import TrtcError, UsageError

_COMMANDS = {
    "compile": "make a model legal on a target, verify it, and write a compiled folder",
    "check": "list everything that a target cannot run, and what would fix it",
    "inspect": "show the inputs, outputs and dynamic dimensions of a model or a compiled folder",
    "build": "build engines from a compiled folder, on the device itself",
    "run": "run a compiled folder on arrays from an .npz file",
    "profile": "measure a compiled folder's latency, throughput and memory, and each layer's time",
    "rules": "list, test or explain rewrite rules",
    "targets": "list the targets",
}
_INTERRUPTED, _PIPE_CLOSED = 130, 141


class _JsonParser(argparse.ArgumentParser):
    """Reports bad usage as any other error, so that a program gets it as JSON."""

    def error(self, message: str) -> NoReturn:
        raise UsageError(message)


class _PrintVersion(argparse.Action):
    """Looks the version up only when asked, since importing `importlib.metadata` would slow every command."""

    def __call__(self, parser: argparse.ArgumentParser, *unused: object, **more: object) -> NoReturn:
        from importlib.metadata import PackageNotFoundError, version

        try:
            print(f"trtc {version('trtc')}")
        except PackageNotFoundError:
            print("trtc (not installed, so of no known version)")
        parser.exit()


def main(argv: Sequence[str] | None = None) -> int:
    about = "Make ONNX models build on NVIDIA TensorRT, and show that their outputs are unchanged."
    parser = argparse.ArgumentParser(prog="trtc", description=about)
    parser.add_argument("--version", action=_PrintVersion, nargs=0, help="show trtc's version and exit")
    return dispatch(parser, __name__, _COMMANDS, argv)


def dispatch(
    parser: argparse.ArgumentParser, package: str, commands: Mapping[str, str], argv: Sequence[str] | None
) -> int:
    """Run the command that `argv` names, which is a module of `package`, and give the exit status."""
    arguments = list(sys.argv[1:] if argv is None else argv)
    kind = _JsonParser if "--json" in arguments else argparse.ArgumentParser
    choices = parser.add_subparsers(dest="command", required=True, metavar="COMMAND", parser_class=kind)
    for name, summary in commands.items():
        command = choices.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        if arguments[:1] == [name]:
            module = importlib.import_module(f"{package}.{name}")
            module.add_arguments(command)
            command.set_defaults(main=module.main)
    try:
        args, unknown = parser.parse_known_args(arguments)
        if unknown:
            choices.choices[args.command].error(f"unrecognized arguments: {' '.join(unknown)}")
        status: int = args.main(args)
        sys.stdout.flush()
    except TrtcError as error:
        say(f"error: {error}", sys.stderr)
        if "--json" in arguments:
            print_json({}, error)
        return error.exit_status
    except KeyboardInterrupt:
        return interrupted()
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or Python complains again as it exits
        return _PIPE_CLOSED
    return status


def interrupted() -> int:
    with contextlib.suppress(OSError):  # after a hang-up there is no terminal to tell
        print("interrupted", file=sys.stderr)
    return _INTERRUPTED
