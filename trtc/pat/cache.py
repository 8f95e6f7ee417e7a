"""The shipped rules, parsed and checked once. They are kept in `__pycache__`, as Python keeps bytecode."""

from __future__ import annotations

import contextlib
import pickle
import sys
from pathlib import Path

import onnx

from trtc.errors import UsageError
from trtc.files.atomic import replacing_file
from trtc.pat.load import load_rules
from trtc.pat.rule import Rule


def load_cached(folder: Path) -> list[Rule]:
    path = folder / "__pycache__" / f"rules.{sys.implementation.cache_tag}.pickle"
    sources = sorted([*folder.glob("*.pat"), *Path(__file__).parent.glob("*.*")])
    stamp = repr([onnx.__version__, *((str(each), each.stat().st_mtime_ns) for each in sources)]).encode()
    with contextlib.suppress(OSError), path.open("rb") as stored:
        if stored.readline() == stamp + b"\n":
            rules: list[Rule] = pickle.load(stored)
            return rules
    rules = load_rules([folder])
    with contextlib.suppress(UsageError), replacing_file(path) as fresh:  # a read-only install is only slower
        fresh.write_bytes(stamp + b"\n" + pickle.dumps(rules))
    return rules
