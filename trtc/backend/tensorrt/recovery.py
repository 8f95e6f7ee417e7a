"""A build that fails for no known reason is tried the other way, and then narrowed to the few nodes that fail."""

from __future__ import annotations

import re
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import attrs
import onnx_ir as ir

from trtc.backend.tensorrt.building.engines import Engine, Engines
from trtc.backend.tensorrt.excerpt import Excerpt, data_nodes, excerpt
from trtc.errors import TrtcError, UsageError, listed, one_line, trying_to
from trtc.ir.flow import upstream
from trtc.onnx_io.save import save_model
from trtc.runtime.manifest import Manifest
from trtc.support.worker import CrashError

MOST_BUILDS, MOST_SECONDS = 48, 300  # for narrowing down; a build that has begun is not cut short

_REFUSAL = re.compile(r"TensorRT\S*( [\d.]+)? cannot (build|parse|take) ")
# Neither another way nor a smaller model says more than these do.
_KNOWN_CAUSE = re.compile(r"out ?of ?memory|insufficient (memory|workspace)|\(Killed\)|plugin", re.IGNORECASE)


def recovering(engines: Engines, index: int, build: Callable[[int, bool], Engine]) -> Engine:
    """The engine of one stage. `build(index, parser)` builds it through NVIDIA's parser, or directly."""
    parser = engines.options.parser
    try:
        return build(index, parser)
    except TrtcError as error:
        if not _is_unexplained(error):
            raise
        first = error
    ways = {True: "through NVIDIA's parser", False: "directly"}
    try:
        engine = build(index, not parser)
    except TrtcError as second:
        if isinstance(second, UsageError):
            raise
        other = "in the same way" if _symptom(second) == _symptom(first) else f"with: {_first_words(second)}"
        lines = [str(first), f"built {ways[not parser]}, it fails {other}", *_report(engines, index, first)]
        raise TrtcError("\n  ".join(lines)) from None
    change = f"built {ways[not parser]}, as {ways[parser]} it fails with: {_first_words(first)}"
    return attrs.evolve(engine, stage=attrs.evolve(engine.stage, repairs=[change, *(engine.stage.repairs or ())]))


def _is_unexplained(error: TrtcError) -> bool:
    return bool(isinstance(error, CrashError) or _REFUSAL.match(str(error))) and not _KNOWN_CAUSE.search(str(error))


def _first_words(error: TrtcError) -> str:
    """The first thing that TensorRT logged, or else all that is known."""
    return str(error).split("\n")[:2][-1].strip()


def _symptom(error: TrtcError) -> object:
    """What stays the same of a failure in a smaller model, whose layers and sizes have other names and numbers."""
    words = _first_words(error)
    marks = (re.search(pattern, words) for pattern in (r"crashed \(.*?\)", r"Error Code \d+", r"\w+\.(cpp|h):\S*\d"))
    return _is_unexplained(error), [found and found[0] for found in marks]


def _report(engines: Engines, index: int, failure: TrtcError) -> list[str]:
    try:
        search = _Search(engines, index, _symptom(failure))
        if (found := search.smallest()) is None:
            return ["no part of the model fails in that way on its own"]
        with trying_to("save the nodes that fail"):
            folder = Path(tempfile.mkdtemp(prefix="trtc-failure-"))
            _save(engines, found, folder)
    except TrtcError as error:  # which must not hide the failure of the build
        return [f"it could not be narrowed down: {one_line(error)}"]
    program = engines.host.programs[index]
    named = [f'{node.op_type} "{(program.sources.of([node]) or [node.name or ""])[0]}"' for node in found.nodes]
    return [
        f"it still fails with only {listed(named)}",
        f"help: {folder} holds those nodes and their weights, for a bug report; "
        f"`trtc build {folder}{' --parser' * engines.options.parser}` fails on it too",
    ]


def _save(engines: Engines, found: Excerpt, folder: Path) -> None:
    """As a compiled folder, so that it has its profile."""
    whole, stage = engines.host.manifest, found.stage
    save_model(found.model, folder / stage.name)
    Manifest(
        target=whole.target,
        precision=whole.precision,
        plugins=whole.plugins,
        inputs=found.inputs,
        outputs=stage.outputs,
        stages=[stage],
    ).write(folder)


@attrs.define
class _Search:
    """Bisects for the shortest run of nodes that fails, and then leaves out those in it that do not matter."""

    engines: Engines
    index: int
    symptom: object
    _best: Excerpt | None = None
    _quick: bool = True
    _builds: int = 0
    _deadline: float = attrs.field(factory=lambda: time.monotonic() + MOST_SECONDS)

    def smallest(self) -> Excerpt | None:
        nodes = data_nodes(self.engines.host.programs[self.index])
        if not self._fails(nodes):
            self._quick = self.engines.options.quick  # the failure may lie in a tactic that a quick build skips
            if self._quick or not self._fails(nodes):
                return None
        nodes = self._shortest(nodes, lambda count: nodes[:count])
        needed = upstream(nodes[-1].outputs, lambda _: True)
        ancestors = [node for node in nodes if not needed.isdisjoint(node.outputs)]
        nodes = ancestors if len(ancestors) < len(nodes) and self._fails(ancestors) else nodes
        nodes = self._shortest(nodes, lambda count: nodes[-count:])
        size = len(nodes)
        while size > 1:
            size = (size + 1) // 2
            for start in reversed(range(1, len(nodes) - 1, size)):
                fewer = [*nodes[:start], *nodes[min(start + size, len(nodes) - 1) :]]
                nodes = fewer if self._fails(fewer) else nodes
        return self._best

    def _shortest(self, nodes: list[ir.Node], take: Callable[[int], list[ir.Node]]) -> list[ir.Node]:
        too_few, enough = 0, len(nodes)
        while enough - too_few > 1:
            middle = (too_few + enough) // 2
            too_few, enough = (too_few, middle) if self._fails(take(middle)) else (middle, enough)
        return take(enough)

    def _fails(self, nodes: Sequence[ir.Node]) -> bool:
        if not nodes or self._builds == MOST_BUILDS or time.monotonic() > self._deadline:
            return False
        engines, self._builds = self.engines, self._builds + 1
        manifest = engines.host.manifest
        whole = manifest.stages[self.index]
        part = excerpt(engines.host.programs[self.index], whole, nodes)
        with trying_to("write a part of the model"):
            save_model(part.model, path := engines.scratch / part.stage.name)
        options = attrs.evolve(engines.options, quick=self._quick, tf32=manifest.allows_tf32(whole))
        step = f"building {len(nodes)} nodes of {whole.name}, to find those that fail"
        try:
            engines.device.build(path, part.stage, options, lambda *_: engines.progress(step, None))
        except TrtcError as error:
            if _symptom(error) == self.symptom:
                self._best = part
        return self._best is part
