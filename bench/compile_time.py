"""Whole-process time and peak memory: trtc beside the ONNX simplifiers."""

from __future__ import annotations

import importlib.util
import itertools
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

import attrs
import numpy as np
import onnx
import onnx.parser

from trtc.bench.report import RATIO, Report
from trtc.errors import TrtcError

# What follows `python`, by the peer's module.
PEERS = {
    "onnxslim": ("-m", "onnxslim", "{model}", "{result}"),
    "onnxsim": ("-m", "onnxsim", "{model}", "{result}"),
    "polygraphy": (
        *("-c", "import sys; from polygraphy.tools import main; sys.exit(main())"),
        *("surgeon", "sanitize", "--fold-constants", "{model}", "-o", "{result}"),
    ),
}
SCALING_NODES = (1_000, 10_000, 100_000)

_PATIENCE_SECONDS, _BYTES_PER_FURTHER_SECOND = 30, 50_000  # a peer may never finish
_VERIFIED = "trtc, verified"
# A child's peak memory starts at its parent's, so the parent has to be a small process of its own.
_STOPWATCH = """
import resource, signal, subprocess, sys, time
start = time.perf_counter()
child = subprocess.Popen(sys.argv[2:], stdout=sys.stderr)
signal.signal(signal.SIGALRM, lambda *_: child.kill() or sys.exit(f"error: it did not finish in {sys.argv[1]} s"))
signal.alarm(int(sys.argv[1]))  # wait(timeout) polls, which would round the time up
status = child.wait()
peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
print(time.perf_counter() - start, peak / 1e6)
sys.exit(status)
"""
# Each holds work for the analysis, for constant folding and for the rules.
_BLOCK = """
    s{i} = Shape(x{i})  n{i} = Gather(s{i}, first)  t{i} = Concat<axis=0>(n{i}, rest)  r{i} = Reshape(x{i}, t{i})
    w{i} = Transpose(weights)  m{i} = MatMul(r{i}, w{i})  a{i} = Add(m{i}, x{i})  c{i} = Cast<to=1>(a{i})
    i{i} = Identity(c{i})  x{next} = Tanh(i{i})"""


@attrs.frozen(order=True)
class Cost:
    seconds: float
    megabytes: float


def run_python(arguments: Sequence[str], model: Path | None = None, result: Path | None = None) -> Cost:
    """Run `python` with these arguments in a fresh folder, where no checkout can hide the installed packages."""
    with tempfile.TemporaryDirectory(prefix="trtc-") as scratch:
        paths = {"{model}": str(model and model.absolute()), "{result}": str(result or Path(scratch, "result.onnx"))}
        patience = _PATIENCE_SECONDS + (model.stat().st_size // _BYTES_PER_FURTHER_SECOND if model else 0)
        stopwatch = [sys.executable, "-S", "-c", _STOPWATCH, str(patience)]
        command = [*stopwatch, sys.executable, *(paths.get(a, a) for a in arguments)]
        done = subprocess.run(command, capture_output=True, text=True, errors="replace", cwd=scratch)
    if done.returncode:
        lines = done.stderr.strip().splitlines() or [f"exit status {done.returncode}"]
        raise TrtcError(next((line for line in lines if line.startswith("error: ")), lines[-1]))
    return Cost(*map(float, done.stdout.split()))


def is_installed(peer: str) -> bool:
    return importlib.util.find_spec(peer) is not None


def measure_compile_time(models: Mapping[str, Path], target: str, repeats: int, report: Report) -> None:
    commands: dict[str, Sequence[str]] = {"trtc": _trtc(target, "--no-verify"), _VERIFIED: _trtc(target)}
    for peer, arguments in PEERS.items():
        if is_installed(peer):
            commands[peer] = arguments
        else:
            report.skip(peer, "it is not installed (pip install 'trtc[bench]')")
    for name, model in models.items():
        costs = _best_of(repeats, commands, name, model, report)
        for tool, cost in costs.items():
            report.add("compile time", name, tool, cost.seconds, "s")
            report.add("peak memory", name, tool, cost.megabytes, "MB")
        if "trtc" in costs and (best := min((costs[peer] for peer in PEERS if peer in costs), default=None)):
            report.add("compile time", name, "gain on the fastest peer", best.seconds / costs["trtc"].seconds, RATIO)
            report.add(
                "peak memory", name, "of the fastest peer's", 100 * costs["trtc"].megabytes / best.megabytes, "%"
            )


def measure_scaling(target: str, repeats: int, report: Report, sizes: Sequence[int] = SCALING_NODES) -> None:
    for cost in _best_of(repeats, {"trtc": ("-m", "trtc", "--help")}, "--help", None, report).values():
        report.add("scaling", "--help", "time", cost.seconds, "s")
    seconds = {}
    with tempfile.TemporaryDirectory(prefix="trtc-") as scratch:
        for nodes in sizes:
            row, path = f"{nodes} nodes", Path(scratch, "chain.onnx")
            onnx.save(_chain(nodes), path)
            for cost in _best_of(repeats, {"trtc": _trtc(target, "--no-verify")}, row, path, report).values():
                report.add("scaling", row, "time", cost.seconds, "s")
                report.add("scaling", row, "peak memory", cost.megabytes, "MB")
                seconds[row] = cost.seconds
    for smaller, larger in itertools.pairwise(seconds):
        report.add("scaling", larger, "time over the row above", seconds[larger] / seconds[smaller], "")


def _trtc(target: str, *flags: str) -> Sequence[str]:
    return "-m", "trtc", "compile", "{model}", "--target", target, "--emit", "onnx", "-o", "{result}", *flags


def _best_of(
    repeats: int, commands: Mapping[str, Sequence[str]], name: str, model: Path | None, report: Report
) -> dict[str, Cost]:
    """The tools take turns, so that a busy spell slows them all."""
    costs: dict[str, list[Cost]] = {tool: [] for tool in commands}
    for _ in range(repeats):
        for tool in list(costs):
            try:
                costs[tool].append(run_python(commands[tool], model))
            except TrtcError as error:
                report.skip(f"{tool} on {name}", error)
                del costs[tool]
    return {tool: min(each) for tool, each in costs.items()}


def _chain(nodes: int) -> onnx.ModelProto:
    blocks = nodes // _BLOCK.count(" = ")
    body = "\n".join(_BLOCK.format(i=index, next=index + 1) for index in range(blocks))
    model = onnx.parser.parse_model(
        f"""<ir_version: 8, opset_import: ["": 17]> chain (float[n, 8] x0) => (float[n, 8] x{blocks})
        <int64[1] first = {{0}}, int64[1] rest = {{8}}> {{ {body} }}"""
    )
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.eye(8, k=1, dtype=np.float32), "weights"))
    return model
