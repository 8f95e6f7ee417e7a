"""Speak with a Piper voice.

    trtc compile en_US-ljspeech-medium.onnx --target orin -o voice
    trtc build voice                                       # on the device
    python examples/piper_to_wav.py voice hello.wav 1 0 20 0 59 0 24 0 120 0 27 0 100 0 2

The ids are those of `phoneme_id_map` in the voice's .onnx.json. With no engine or no GPU it runs in onnxruntime.
"""

import argparse
import wave

import numpy as np

import trtc


def main() -> None:
    parser = argparse.ArgumentParser(description="Phoneme ids to a WAV file.")
    parser.add_argument("folder", help="what `trtc compile` wrote")
    parser.add_argument("wav")
    parser.add_argument("ids", type=int, nargs="+")
    parser.add_argument("--length-scale", type=float, default=1.0, help="above 1 is slower")
    parser.add_argument("--rate", type=int, default=22050, help="the voice's sample rate")
    args = parser.parse_args()

    voice = trtc.load(args.folder)
    # The scales are the noise in the sound, the length, and the noise in the durations.
    feed = {"input": [args.ids], "input_lengths": [len(args.ids)], "scales": [0.667, args.length_scale, 0.8]}
    audio = voice.run(feed)["output"].ravel()

    with wave.open(args.wav, "wb") as file:
        file.setnchannels(1)
        file.setsampwidth(2)
        file.setframerate(args.rate)
        file.writeframes((np.clip(audio, -1, 1) * 32767).astype("<i2").tobytes())
    print(f"{args.wav}: {len(audio) / args.rate:.2f} s, from {voice.backend}")


if __name__ == "__main__":
    main()
