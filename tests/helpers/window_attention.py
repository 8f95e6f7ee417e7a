"""A Swin block as PyTorch exports it with a fixed batch: shifted windows, a mask, and the batch merged with both."""

import numpy as np

from support import floats, parse

SIDE, WINDOW, SHIFT, WIDTH, HEADS = 8, 4, 2, 12, 3


def swin(batch):
    across, tokens, head = SIDE // WINDOW, WINDOW**2, WIDTH // HEADS
    windows = across**2
    sizes = {
        "as_grid": [batch, across, WINDOW, across, WINDOW, WIDTH],
        "as_windows": [-1, tokens, WIDTH],
        "as_heads": [batch * windows, tokens, 3, HEADS, head],
        "by_window": [batch, windows, HEADS, tokens, tokens],
        "merged": [-1, HEADS, tokens, tokens],
        "as_tokens": [batch * windows, tokens, WIDTH],
        "as_blocks": [batch, across, across, WINDOW, WINDOW, -1],
        "as_image": [batch, SIDE, SIDE, -1],
        "as_sequence": [batch, SIDE * SIDE, WIDTH],
        **{"start": [0], "end": [2**63 - 1], "forth": [SHIFT], "back": [-SHIFT], "rows": [1], "columns": [2]},
        **{"q_at": 0, "k_at": 1, "v_at": 2},
    }
    return parse(
        f"""swin (float[{batch}, 3, {2 * SIDE}, {2 * SIDE}] image) => (float[{batch}, 5] logits) {{
            patches = Conv<strides = [2, 2]>(image, embedding)
            x = Transpose<perm = [0, 2, 3, 1]>(patches)
            normal = LayerNormalization(x, gain)
            {_roll("normal", "shifted", "forth")}
            grid = Reshape(shifted, as_grid)
            blocks = Transpose<perm = [0, 1, 3, 2, 4, 5]>(grid)
            windows = Reshape(blocks, as_windows)
            packed = MatMul(windows, qkv)
            heads = Reshape(packed, as_heads)
            parts = Transpose<perm = [2, 0, 3, 1, 4]>(heads)
            q = Gather(parts, q_at)
            k = Gather(parts, k_at)
            v = Gather(parts, v_at)
            keys = Transpose<perm = [0, 1, 3, 2]>(k)
            scores = MatMul(q, keys)
            biased = Add(scores, bias)
            apart = Reshape(biased, by_window)
            masked = Add(apart, mask)
            together = Reshape(masked, merged)
            weights = Softmax(together)
            mixed = MatMul(weights, v)
            by_token = Transpose<perm = [0, 2, 1, 3]>(mixed)
            attended = Reshape(by_token, as_tokens)
            tiles = Reshape(attended, as_blocks)
            placed = Transpose<perm = [0, 1, 3, 2, 4, 5]>(tiles)
            whole = Reshape(placed, as_image)
            {_roll("whole", "unshifted", "back")}
            residual = Add(x, unshifted)
            sequence = Reshape(residual, as_sequence)
            pooled = ReduceMax<keepdims = 0>(sequence, rows)
            logits = Gemm(pooled, classes)
        }}""",
        embedding=floats(WIDTH, 3, 2, 2),
        gain=floats(WIDTH, seed=1),
        qkv=floats(WIDTH, 3 * WIDTH, seed=2) / 4,
        bias=floats(1, HEADS, tokens, tokens, seed=3),
        mask=_mask().reshape(1, windows, 1, tokens, tokens),
        classes=floats(WIDTH, 5, seed=4),
        **sizes,
    )


def _roll(source, result, cut):
    steps = [(source, f"{result}_half", "rows", 1), (f"{result}_half", result, "columns", 2)]
    return "\n".join(
        f"""{after}_tail = Slice({before}, {cut}, end, {axes})
            {after}_head = Slice({before}, start, {cut}, {axes})
            {after} = Concat<axis = {axis}>({after}_tail, {after}_head)"""
        for before, after, axes, axis in steps
    )


def _mask():
    """-100 between tokens that the shift brought together from opposite edges."""
    band = np.digitize(np.arange(SIDE), [SIDE - WINDOW, SIDE - SHIFT])
    regions = (
        (band[:, None] * 3 + band).reshape(-1, WINDOW, SIDE // WINDOW, WINDOW).swapaxes(1, 2).reshape(-1, WINDOW**2)
    )
    return np.where(regions[:, :, None] == regions[:, None, :], 0, -100).astype(np.float32)
