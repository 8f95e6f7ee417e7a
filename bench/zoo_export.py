"""One of the zoo's architectures as a case folder. It needs torch, and the architecture's library."""

from __future__ import annotations

import contextlib
import io
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

from trtc.bench.zoo_models import ZOO, Architecture
from trtc.errors import RunError, one_line
from trtc.runtime.host import Reference
from trtc.support.arrays import Feed

_SCRIPT_OPSET = 17  # what most export scripts ask for; the dynamo exporter keeps its default


def export_case(name: str, exporter: str, folder: Path) -> None:
    """Write the case into `folder`. If the exporter fails, there is only `case.json`, which says why."""
    architecture, path = ZOO[name], folder / "model.onnx"
    feeds = [_feed(architecture, index) for index in range(2)]
    example = tuple(torch.from_numpy(array) for array in feeds[0].values())
    about: dict[str, Any] = {"idiom": architecture.field, "source": f"torch {torch.__version__}", "target_only": True}
    with torch.no_grad(), contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        model = _model(architecture)
        model(*example)  # a fault here is the zoo's, and not the exporter's
        try:
            _export(model, example, architecture, exporter, path)
        except Exception as error:  # the exporters raise every kind
            about["export_failure"] = one_line(_first_cause(error))
    if "export_failure" not in about:
        about |= _save_feeds(path, feeds)
    if "export_failure" in about:
        path.unlink(missing_ok=True)
    (folder / "case.json").write_text(json.dumps(about, indent=1) + "\n", encoding="utf-8")


def _first_cause(error: BaseException) -> BaseException:
    return error if error.__cause__ is None else _first_cause(error.__cause__)


def _feed(architecture: Architecture, index: int) -> Feed:
    random = np.random.default_rng(index)
    feed: Feed = {}
    for name, each in architecture.inputs.items():
        shape = [architecture.sizes[size][index] if isinstance(size, str) else size for size in each.shape]
        kinds: Feed = {
            "normal": random.standard_normal(shape, np.float32),
            "uniform": random.random(shape, np.float32),
            "tokens": random.integers(3, 100, shape),
            "ones": np.ones(shape, np.int64),
        }
        feed[name] = kinds[each.values]
    return feed


def _model(architecture: Architecture) -> Any:
    """With positional inputs, a tuple of outputs, and weights that keep activations near 1, as trained ones do."""

    def forward(self: Any, *inputs: Any) -> tuple[Any, ...]:
        result = architecture.call(self.model, **dict(zip(architecture.inputs, inputs, strict=True)))
        if isinstance(result, Mapping):
            names = architecture.outputs.split()
            return tuple(result[name] for name in names) if names[0] in result else tuple(result.values())
        return tuple(result) if isinstance(result, tuple | list) else (result,)

    torch.manual_seed(0)
    wrapper = type("Wrapper", (torch.nn.Module,), {"forward": forward})()
    wrapper.model = architecture.build()
    # The libraries start some layers and codebooks at zero, which would hide whatever feeds them.
    codebooks = [each for each in wrapper.buffers() if each.dim() > 1 and each.is_floating_point() and not each.any()]
    for weight in (*wrapper.parameters(), *codebooks):
        if weight.dim() > 1:
            weight.normal_(std=weight[0].numel() ** -0.5)
        else:
            weight.add_(torch.randn_like(weight), alpha=0.05)
    return wrapper.eval()


def _export(model: Any, example: tuple[Any, ...], architecture: Architecture, exporter: str, path: Path) -> None:
    axes = {
        name: {axis: size for axis, size in enumerate(each.shape) if isinstance(size, str)}
        for name, each in architecture.inputs.items()
    }
    settings: dict[str, Any] = {"input_names": list(axes), "output_names": architecture.outputs.split()}
    if exporter == "script":
        settings |= {"dynamo": False, "dynamic_axes": axes, "opset_version": _SCRIPT_OPSET}
    else:
        settings |= {"dynamo": True, "dynamic_shapes": (tuple(axes.values()),), "external_data": False}
    torch.onnx.export(model, example, path, **settings)


def _save_feeds(path: Path, feeds: list[Feed]) -> dict[str, str]:
    """Those that onnxruntime can run on the export, and what was wrong with the first that it cannot."""
    for index, feed in enumerate(feeds):
        try:
            outputs = Reference(path, threads=1).run(feed)
        except RunError as error:
            return {"one_size_only" if index else "export_failure": one_line(error)}
        if not all(each.size and np.isfinite(each).all() for each in outputs.values()):
            return {"export_failure": "an output is empty or not finite, so a comparison would show nothing"}
        arrays: dict[str, Any] = feed
        np.savez(path.with_name(f"feed{index}.npz"), **arrays)
    return {}
