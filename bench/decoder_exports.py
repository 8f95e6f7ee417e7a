"""Exporting decoders with their key/value cache, under the names that Optimum uses. It needs torch and transformers."""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

_OPSET = 16  # the newest whose transformers TensorRT 8.5's own parser takes
_BATCH, _TOKENS, _PAST = 2, 3, 5  # all different, so that the trace ties none to another
_TEXT_PROMPT = "The history of the steam engine begins in the first century, when"
_SPEECH_PROMPT = ["<|startoftranscript|>", "<|en|>", "<|transcribe|>", "<|notimestamps|>"]


def export(repository: str, folder: Path) -> None:
    """Writes model.onnx, a first feed.npz for it and the tokenizer; and for Whisper, encoder.onnx."""
    folder.mkdir(parents=True, exist_ok=True)
    processor = transformers.AutoProcessor.from_pretrained(repository)
    processor.save_pretrained(folder)
    if transformers.AutoConfig.from_pretrained(repository).is_encoder_decoder:
        model = transformers.AutoModelForSpeechSeq2Seq.from_pretrained(repository, dtype=torch.float32).eval()
        feed = export_speech_model(model, folder / "encoder.onnx", folder / "model.onnx")
        ids = processor.tokenizer.convert_tokens_to_ids(_SPEECH_PROMPT)
    else:
        model = transformers.AutoModelForCausalLM.from_pretrained(repository, dtype=torch.float32).eval()
        export_language_model(model, folder / "model.onnx")
        feed, ids = {}, processor(_TEXT_PROMPT).input_ids
    np.savez(folder / "feed.npz", input_ids=np.array([ids]), **feed)


def export_language_model(model: Any, path: Path) -> None:
    """`input_ids`, `attention_mask`, `position_ids` and `past_key_values.*` give `logits` and `present.*`."""

    def forward(ids: Any, mask: Any, positions: Any, *past: Any) -> tuple[Any, ...]:
        found = model(ids, attention_mask=mask, position_ids=positions, past_key_values=_cache(past), use_cache=True)
        return found.logits, *_flat(found.past_key_values)

    ones = torch.ones(_BATCH, _PAST + _TOKENS, dtype=torch.int64)
    inputs = {
        "input_ids": (ones[:, :_TOKENS], {0: "batch", 1: "tokens"}),
        "attention_mask": (ones, {0: "batch", 1: "past + tokens"}),
        "position_ids": (ones[:, :_TOKENS].cumsum(1) + _PAST - 1, {0: "batch", 1: "tokens"}),
    }
    past = _flat(model(ones[:, :_PAST], use_cache=True).past_key_values)
    _export_step(model, forward, inputs, past, path)


def export_speech_model(model: Any, encoder: Path, decoder: Path) -> dict[str, Any]:
    """The encoder gives the decoder `encoder.*`, the keys and values of cross-attention. Returns a sample of them."""
    config = model.config

    def encode(features: Any) -> tuple[Any, ...]:
        hidden = model.model.encoder(features).last_hidden_state
        layers = [each.encoder_attn for each in model.model.decoder.layers]
        projected = [project(hidden) for each in layers for project in (each.k_proj, each.v_proj)]
        heads = (-1, config.max_source_positions, layers[0].num_heads, layers[0].head_dim)
        return tuple(each.reshape(heads).transpose(1, 2) for each in projected)

    def forward(ids: Any, *tensors: Any) -> tuple[Any, ...]:
        cross, past = tensors[: len(tensors) // 2], tensors[len(tensors) // 2 :]
        cache = transformers.EncoderDecoderCache(_cache(past), _cache(cross))
        unread = torch.zeros(1, 1, config.d_model)  # it only says that there is cross-attention
        hidden = model.model.decoder(ids, encoder_hidden_states=unread, past_key_values=cache, use_cache=True)
        return model.proj_out(hidden.last_hidden_state), *_flat(cache.self_attention_cache)

    features = torch.zeros(_BATCH, config.num_mel_bins, 2 * config.max_source_positions)
    cross = dict(zip(_names("encoder", 2 * config.decoder_layers), encode(features)))
    batched = {name: (each, {0: "batch"}) for name, each in cross.items()}
    _export(
        model, encode, {"input_features": (features, {0: "batch"})}, {name: {0: "batch"} for name in cross}, encoder
    )
    ids = torch.ones(_BATCH, _TOKENS, dtype=torch.int64), {0: "batch", 1: "tokens"}
    _export_step(
        model, forward, {"input_ids": ids, **batched}, [each[:, :, :_PAST] for each in cross.values()], decoder
    )
    return {name: each[:1].detach().numpy() for name, each in cross.items()}


def _export_step(model: Any, forward: Any, inputs: dict[str, Any], past: list[Any], path: Path) -> None:
    given = {name: (each, {0: "batch", 2: "past"}) for name, each in zip(_names("past_key_values", len(past)), past)}
    present = {name: {0: "batch", 2: "past + tokens"} for name in _names("present", len(past))}
    _export(model, forward, inputs | given, {"logits": {0: "batch", 1: "tokens"}, **present}, path)


def _export(model: Any, forward: Any, inputs: dict[str, Any], outputs: dict[str, Any], path: Path) -> None:
    """`inputs` has an example and the dynamic axes of each, and `outputs` the dynamic axes."""
    wrapper = type("Wrapper", (torch.nn.Module,), {"forward": lambda _, *given: forward(*given)})().eval()
    wrapper.model = model
    with torch.no_grad():
        torch.onnx.export(
            wrapper,
            tuple(example.detach().clone() for example, _ in inputs.values()),
            path,
            input_names=list(inputs),
            output_names=list(outputs),
            dynamic_axes={name: axes for name, (_, axes) in inputs.items()} | outputs,
            opset_version=_OPSET,
            dynamo=False,
        )


def _names(prefix: str, count: int) -> list[str]:
    return [f"{prefix}.{at // 2}.{'value' if at % 2 else 'key'}" for at in range(count)]


def _cache(tensors: Any) -> Any:
    return transformers.DynamicCache(list(zip(tensors[::2], tensors[1::2])))


def _flat(cache: Any) -> list[Any]:
    return [each for layer in cache.layers for each in (layer.keys, layer.values)]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=export.__doc__)
    parser.add_argument("repository")
    parser.add_argument("folder", type=Path)
    export(**vars(parser.parse_args()))
