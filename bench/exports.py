"""Exporting Hugging Face checkpoints with PyTorch. It needs torch, transformers and timm."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import torch
import transformers

_OPSET = 16  # the newest whose transformers TensorRT 8.5's own parser takes: it has no LayerNormalization
_ARCHITECTURES = {
    # The class, the input's name and shape, and the outputs.
    "classifier": ("AutoModelForImageClassification", "pixel_values", (2, 3, 224, 224), ["logits"]),
    "backbone": ("AutoModel", "pixel_values", (2, 3, 224, 224), ["last_hidden_state"]),
    "detector": ("AutoModelForObjectDetection", "pixel_values", (2, 3, 480, 640), ["logits", "pred_boxes"]),
    "speech encoder": ("AutoModel", "input_features", (2, 80, 3000), ["last_hidden_state"]),
    "language model": ("AutoModelForCausalLM", "input_ids", (2, 8), ["logits"]),
}


def export(repository: str, architecture: str, path: Path) -> None:
    """The batch is dynamic, and so is a language model's length."""
    loader, name, shape, outputs = _ARCHITECTURES[architecture]
    is_text = architecture == "language model"
    model = getattr(transformers, loader).from_pretrained(repository, dtype=torch.float32).eval()
    model.config.use_cache = False
    model = model.encoder if architecture == "speech encoder" else model

    def forward(self: Any, x: Any) -> tuple[Any, ...]:
        results = self.model(x, **({"attention_mask": torch.ones_like(x)} if is_text else {}))
        return tuple(results[each] for each in outputs)

    wrapper = type("Wrapper", (torch.nn.Module,), {"forward": forward})().eval()
    wrapper.model = model
    example = torch.ones(shape, dtype=torch.int64) if is_text else torch.randn(shape)
    axes = {each: dict(enumerate(["batch", "tokens"] if is_text else ["batch"])) for each in (name, *outputs)}
    with torch.no_grad():
        torch.onnx.export(
            wrapper,
            (example,),
            path,
            input_names=[name],
            output_names=outputs,
            dynamic_axes=axes,
            opset_version=_OPSET,
            dynamo=False,
        )
