"""The `trtc` program: what a process of our own may do to be quick, and a library may not."""

from __future__ import annotations

import gc
import importlib
import os
import sys
from types import ModuleType
from typing import Any, NoReturn

from trtc.cli import main
from trtc.cli.interrupts import interruptibly

# onnx-ir imports sympy for arithmetic on dimensions that trtc does itself. It takes longer than a small compilation.
_SELDOM_NEEDED = ("sympy", "onnx_ir._symbolic_shapes")
# A graph is a great many small objects that stay alive, which the collector would otherwise scan again and again.
_OBJECTS_BETWEEN_COLLECTIONS = 1_000_000


def run() -> NoReturn:
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    # numpy would start a thread for each core, which spin while we load, for GEMMs that we seldom need.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    for name in _SELDOM_NEEDED:
        sys.modules.setdefault(name, _Deferred(name))
    status = interruptibly(main)
    # An interrupt inside `exec`, as in making a class, has Python kill itself on exit, unless a later `exec` ends well.
    exec("")
    gc.freeze()  # nor need it take the graph apart on the way out
    sys.exit(status)


class _Deferred(ModuleType):
    """Stands for a module, and imports it when something in it is first used."""

    def __getattr__(self, name: str) -> Any:
        if sys.modules.get(self.__name__) is self:
            del sys.modules[self.__name__]
        return getattr(importlib.import_module(self.__name__), name)
