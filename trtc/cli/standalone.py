"""The program in `trtc.pyz`."""

from __future__ import annotations

import argparse
import sys
from typing import NoReturn

from trtc import cli
from trtc.cli.interrupts import interruptibly


def run() -> NoReturn:
    about = "Build, run and profile a folder that `trtc compile --standalone` made."
    parser = argparse.ArgumentParser(prog="trtc.pyz", description=about)
    commands = {name: cli._COMMANDS[name] for name in ("build", "run", "profile")}
    sys.exit(interruptibly(lambda: cli.dispatch(parser, cli.__name__, commands, None)))
