"""Transcribe up to 30 seconds of English with Whisper.

    python -m trtc.bench.decoder_exports openai/whisper-tiny whisper     # needs torch and transformers
    trtc compile whisper/encoder.onnx --target orin --precision fp16 -o encoder
    trtc compile whisper/model.onnx --target orin --precision fp16 --state -o decoder
    trtc build encoder && trtc build decoder                             # on the device
    python examples/transcribe.py encoder decoder whisper speech.wav

It needs `transformers`, without torch. With no engine or no GPU it runs in onnxruntime.
"""

import argparse
import wave

import numpy as np
from transformers import WhisperProcessor

import trtc

RATE = 16000
START = ["<|startoftranscript|>", "<|en|>", "<|transcribe|>", "<|notimestamps|>"]


def read_wav(path: str) -> np.ndarray:
    with wave.open(path) as file:
        if file.getsampwidth() != 2:
            raise SystemExit(f"{path} must have 16-bit samples")
        samples = np.frombuffer(file.readframes(file.getnframes()), "<i2").reshape(-1, file.getnchannels()).mean(1)
        times = np.arange(0, len(samples), file.getframerate() / RATE)
    return np.interp(times, np.arange(len(samples)), samples) / 32768


def main() -> None:
    parser = argparse.ArgumentParser(description="A WAV file to text.")
    parser.add_argument("encoder", help="a compiled folder")
    parser.add_argument("decoder", help="a folder compiled with --state")
    parser.add_argument("processor", help="a folder or repository with Whisper's tokenizer and feature extractor")
    parser.add_argument("wav")
    args = parser.parse_args()

    processor, decoder = WhisperProcessor.from_pretrained(args.processor), trtc.load(args.decoder)
    features = processor(read_wav(args.wav), sampling_rate=RATE, return_tensors="np").input_features
    session = decoder.session()
    session.reset(trtc.load(args.encoder).run({"input_features": features}))  # these hold for the whole sequence
    ids = processor.tokenizer.convert_tokens_to_ids(START)
    while ids[-1] != processor.tokenizer.eos_token_id and len(ids) <= decoder.manifest.state.capacity:
        logits = session.run({"input_ids": [ids[session.length :]]})["logits"]
        ids.append(int(logits[0, -1].argmax()))
    print(processor.tokenizer.decode(ids, skip_special_tokens=True).strip())


if __name__ == "__main__":
    main()
