"""The flags and the summary for Triton, DeepStream and trtexec, which `compile` and `build` share."""

from __future__ import annotations

import argparse
import shlex
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from trtc.cli.output import section
from trtc.errors import UsageError

if TYPE_CHECKING:
    import onnx_ir as ir

    from trtc.serving.repository import Repository
    from trtc.serving.trtexec import Command

_MAX_COMMANDS_LENGTH = 600  # five lines of a terminal


def add_serving_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("serving")
    group.add_argument("--triton", type=Path, metavar="FOLDER", help="add the model to this Triton model repository")
    group.add_argument("--deepstream", action="store_true", help="configure nvinfer, and with --triton nvinferserver")
    group.add_argument("--model-name", metavar="NAME", help="its name in the repository (default: that of the file)")


def served_name(args: argparse.Namespace, source: Path, folder: Path) -> str | None:
    """The model's name in Triton, if it is to be served. What would stop that is refused now, before the long work."""
    if args.triton is None:
        if args.model_name is not None:
            raise UsageError("--model-name describes a model repository; give it with --triton FOLDER")
        return None
    from trtc.runtime.manifest import read_manifest
    from trtc.serving.ownership import check_default_name, replaceable
    from trtc.serving.repository import model_name

    name, root, compiled = model_name(args.model_name, source), args.triton.resolve(), folder.resolve()
    if root.is_relative_to(compiled) or compiled.is_relative_to(root):
        raise UsageError(
            f"--triton: keep {args.triton} apart from the compiled folder {folder}; each has its own layout"
        )
    replaceable(args.triton, name, [name])
    if args.model_name is None and source.is_dir():  # a compiled folder says what it is, and a file does once compiled
        check_default_name(args.triton / name, read_manifest(folder).source)
    return name


def serve(
    args: argparse.Namespace, folder: Path, name: str | None, stages: Sequence[ir.Model] = ()
) -> Repository | None:
    if name is None:
        return None
    from trtc.serving.repository import write_triton

    return write_triton(folder, args.triton, name, args.deepstream, stages)


def next_command(folder: Path, has_engines: bool, repository: Repository | None) -> str:
    if repository and has_engines:
        return shlex.join(["tritonserver", f"--model-repository={repository.path.resolve()}"])
    if has_engines:
        return shlex.join(["trtc", "run", str(folder), "--inputs", "feed.npz", "-o", "result.npz"])
    words = ["trtc", "build", str(folder)]
    if repository:
        words += ["--triton", str(repository.path), "--model-name", repository.name]
        if repository.deepstream:
            words.append("--deepstream")
    return shlex.join(words)


def show_repository(repository: Repository | None) -> None:
    if repository is None:
        return
    count, batch = len(repository.plans), repository.max_batch_size
    batching = f"dynamic batches of up to {batch}" if batch else "no batching"
    kind = f"an ensemble of {count} engines" if count > 1 else batching
    lacks = "" if repository.has_plans else "; no plan yet"
    pipeline = [f"DeepStream: {repository.deepstream}"] if repository.deepstream else []
    section("triton", [f"{repository.path / repository.name}: {kind}{lacks}", *pipeline, *repository.notes])


def show_commands(commands: Sequence[Command], folder: Path, repository: Repository | None) -> None:
    """Long commands are left to `inspect`, unless they must write a repository's plans, whose paths it lacks."""
    lines = list(trtexec_lines(commands))
    if sum(map(len, lines)) > _MAX_COMMANDS_LENGTH and (repository is None or repository.has_plans):
        inspect = shlex.join(["trtc", "inspect", str(folder), "--trtexec"])
        oldest = [each for each in commands if commands[0].releases[0] in each.releases]
        lines = [*trtexec_lines(oldest, names_releases=True), f"{inspect}   (prints those for later releases too)"]
        if sum(map(len, lines[:-1])) > _MAX_COMMANDS_LENGTH:
            lines = [f"{inspect}   (prints the trtexec commands)"]
    section("by hand", lines)


def trtexec_lines(commands: Sequence[Command], names_releases: bool = False) -> Iterator[str]:
    """Each command on a line of its own, so that it can be copied whole."""
    for each in commands:
        has_rivals = names_releases or sum(other.onnx == each.onnx for other in commands) > 1
        releases = f"on {', '.join(each.releases)}" if has_rivals else None
        if remarks := ": ".join(filter(None, (releases, each.note))):
            yield f"# {remarks}"
        if each.arguments:
            yield str(each)
