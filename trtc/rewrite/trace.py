"""Watching a compilation: what each rewrite did, the graph after each phase, and where the time went."""

from __future__ import annotations

import time
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

import attrs
import onnx_ir as ir

from trtc.analysis.printer import format_graph, format_node
from trtc.files.atomic import replacing_file

if TYPE_CHECKING:
    from trtc.rewrite.program import Program, Rewrite


@attrs.define
class Trace:
    """Pass one as `trace=`. `write` gets each rewrite by a rule in `print_after`, or by any rule for "all"."""

    print_after: Collection[str] = ()
    write: Callable[[str], None] = print
    dump_dir: Path | None = attrs.field(default=None, converter=attrs.converters.optional(Path))
    fired: Counter[str] = attrs.field(init=False, factory=Counter)
    tried: Counter[str] = attrs.field(init=False, factory=Counter)
    seconds: dict[str, float] = attrs.field(init=False, factory=lambda: defaultdict(float))
    _dumps: int = attrs.field(init=False, default=0)

    @contextmanager
    def timing(self, name: str) -> Iterator[None]:
        start = time.perf_counter()
        try:
            yield
        finally:
            self.tried[name] += 1
            self.seconds[name] += time.perf_counter() - start

    def rewriting(self, program: Program, rewrite: Rewrite, old: Iterable[ir.Node], new: Iterable[ir.Node]) -> None:
        """Called just before `new` takes the place of `old`."""
        self.fired[rewrite.rule] += 1
        if rewrite.rule in self.print_after or "all" in self.print_after:
            changes = [("-", node) for node in dict.fromkeys(old)] + [("+", node) for node in new]
            lines = (f"{sign} {format_node(node, program.fact)}" for sign, node in changes if node.graph is not None)
            self.write("\n".join([f"// {rewrite.rule} at {rewrite.node}", *lines]))

    def finished(self, program: Program, phase: str) -> None:
        if self.dump_dir is not None:
            program.refresh()
            with replacing_file(self.dump_dir / f"{self._dumps:02}-{phase}.txt") as path:
                path.write_text("\n".join(format_graph(program.graph, program.fact)) + "\n", encoding="utf-8")
            self._dumps += 1
