"""Continue a text, with the key/value cache on the device.

    trtc compile model.onnx --target orin --state --precision fp16 -o llm     # a decoder exported with its cache
    trtc build llm                                                            # on the device
    python examples/generate_text.py llm tokenizer.json "The capital of France is"

It needs the `tokenizers` package. With no engine or no GPU it runs in onnxruntime.
"""

import argparse

import numpy as np
from tokenizers import Tokenizer

import trtc


def main() -> None:
    parser = argparse.ArgumentParser(description="Greedy decoding.")
    parser.add_argument("folder", help="what `trtc compile --state` wrote")
    parser.add_argument("tokenizer", help="the model's tokenizer.json")
    parser.add_argument("prompt")
    parser.add_argument("--tokens", type=int, default=32, help="the most to generate")
    args = parser.parse_args()

    model, tokenizer = trtc.load(args.folder), Tokenizer.from_file(args.tokenizer)
    session, names = model.session(), {each.name for each in model.manifest.inputs}
    special = {index for index, each in tokenizer.get_added_tokens_decoder().items() if each.special}
    ids = tokenizer.encode(args.prompt).ids
    for _ in range(args.tokens):
        past = session.length
        feed = {
            "input_ids": np.array([ids[past:]]),
            "attention_mask": np.ones((1, len(ids)), np.int64),
            "position_ids": np.arange(past, len(ids))[None],
        }
        logits = session.run({name: array for name, array in feed.items() if name in names})["logits"]
        ids.append(int(logits[0, -1].argmax()))
        if ids[-1] in special:
            break
    print(tokenizer.decode(ids))


if __name__ == "__main__":
    main()
