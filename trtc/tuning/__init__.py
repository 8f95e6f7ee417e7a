"""Rewrites that make an engine faster on some GPUs and releases. `trtc build` keeps them only if it measures a gain."""

from __future__ import annotations

from collections.abc import Collection, Iterable

from trtc.errors import UsageError, suggest

# Here, so that `--disable` knows them without loading them.
GROUP = "tuning"
RULES = ("conv_as_matmul", "erf_as_tanh", "fixed_batches", "fp16_where_faster", "merge_projections",
         "multiply_by_reciprocal", "pad_tokens", "patches_as_matmul", "scale_scores",
         "split_k", "zero_scores")  # fmt: skip
# It saves kernels where attention is not fused, and can prevent that fusion. So the others are tried without it too.
UNFUSING = "merge_projections"
UNQUANTIZING = "fp16_where_faster"  # no rewrite of its own: the build times INT8 against fp16
FIXING = "fixed_batches"  # nor this: the engine gets further profiles


def enabled_rules(disabled_now: str | Iterable[str], disabled_before: Collection[str]) -> list[str]:
    """Those that neither `trtc build --disable` nor `trtc compile --disable` named."""
    named = {disabled_now} if isinstance(disabled_now, str) else set(disabled_now)
    if unknown := sorted(named - {GROUP, *RULES}):
        raise UsageError(f'--disable: a build has no rule "{unknown[0]}"' + suggest(unknown[0], [GROUP, *RULES]))
    named.update(UNFUSING if name == "projections" else name for name in disabled_before)
    return [name for name in RULES if named.isdisjoint([name, GROUP])]
