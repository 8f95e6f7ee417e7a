"""The default pipeline: the one place in the framework that names the shipped rules and passes."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Iterable, Sequence
from pathlib import Path

import attrs

import trtc.patterns
from trtc import tuning
from trtc.pass_manager.disable import without
from trtc.pass_manager.manager import Pass, PassManager
from trtc.passes.control_flow.bounded_unrolling import UnrollToMaximum
from trtc.passes.data_dependent.cut_stages import CutStages
from trtc.passes.data_dependent.dense_masks import DenseMasks
from trtc.passes.data_dependent.padded_outputs import BoundSelections
from trtc.passes.dtypes.boundary_types import WidenBoundaries
from trtc.passes.dtypes.preconditions import CheckFloat64, CheckInt64, CheckOperands
from trtc.passes.optimize.bidirectional import MergeDirections
from trtc.passes.shapes.shape_arithmetic import FoldShapeArithmetic
from trtc.passes.shapes.slices import SlicesIntoSplit
from trtc.pat.cache import load_cached
from trtc.pat.rule import Rule
from trtc.pipeline.extensions import RulesLike, gather
from trtc.rewrite.patterns import Pattern, PythonPattern
from trtc.targets import Target
from trtc.tuning.projections import MergeProjections

# Each runs only when no pattern fires and no pass above it has work to do.
PASSES: tuple[Pass, ...] = (
    CheckFloat64(),
    CheckOperands(),
    WidenBoundaries(),
    DenseMasks(),
    FoldShapeArithmetic(),
    MergeDirections(),
    MergeProjections(),
    CutStages(),
    BoundSelections(),
    UnrollToMaximum(),
    SlicesIntoSplit(),
    CheckInt64(),
)  # fmt: skip


@attrs.frozen
class Group:
    """Rules that `--disable NAME` switches off together."""

    name: str
    sources: Sequence[str]  # files of patterns/, and modules of passes/
    # They only make an engine faster, and round in another order. A model can magnify that, say by quantizing; if
    # verification then fails, it is compiled again without them.
    reassociates: bool = False


# At a node, the first rule that applies wins: in this order, and within a file from the top.
GROUPS = (
    Group("activations", ["activations.pat"]),
    Group("attention", ["attention.pat"], reassociates=True),
    Group("cleanup", ["cleanup.pat"]),
    Group("fusion", ["fusion.pat"], reassociates=True),
    Group("glue", ["glue.pat"]),
    Group("integers", ["integers.pat"]),
    Group("layout", ["layout.pat"]),
    Group("microsoft", ["microsoft.pat", "contrib.microsoft"]),
    Group("normalization", ["normalization.pat"]),
    Group("positions", ["positions.pat"]),
    Group("reductions", ["reductions.pat"]),
    Group("slices", ["slices.pat"]),
    Group("angles", ["dtypes.float64_angles"]),
    Group("aten", ["contrib.aten", "aten.pat"]),
    Group("bits", ["dtypes.bitwise"]),
    Group("bounded", ["data_dependent.padded_outputs"]),
    Group("branches", ["control_flow.branches"]),
    Group("broadcasts", ["shapes.broadcasts"]),
    Group("canvases", ["control_flow.loop_mask_paste"]),
    Group("convolutions", ["ops.convolutions"]),
    Group("cumulative", ["cumulative.pat"]),
    Group("dense_masks", ["data_dependent.dense_masks"]),
    Group("determinant", ["ops.determinant"]),
    Group("einsum", ["ops.einsum"]),
    Group("exponentials", ["exponentials.pat"]),
    Group("flex_attention", ["flex_attention.pat"]),
    Group("float_sizes", ["shapes.float_sizes"]),
    Group("fourier", ["ops.fourier"]),
    Group("free_axes", ["concat.pat", "ops.tile"]),
    Group("function_bodies", ["ops.function_bodies"]),
    Group("index_grids", ["shapes.index_grids"]),
    Group("infinities", ["infinities.pat", "dtypes.infinities"]),
    Group("integer_order", ["integer_order.pat", "dtypes.integer_topk"]),
    Group("integer_products", ["integer_matmul.pat", "dtypes.integer_pow"]),
    Group("loops", ["control_flow.loops"]),
    Group("machine_learning", ["machine_learning.pat"]),
    Group("microsoft_attention", ["microsoft_attention.pat"]),
    Group("microsoft_quantized", ["microsoft_quantized.pat", "contrib.microsoft_quantized"]),
    Group("ngrams", ["ops.tfidf"]),
    Group("noise", ["noise.pat"]),
    Group("padding", ["padding.pat", "ops.padding"]),
    Group("plugins", ["plugins.pat", "plugins_sampling.pat", "contrib.plugins", "contrib.suppression"]),
    Group("point_clouds", ["contrib.point_clouds"]),
    Group("pooling", ["pooling.pat", "ops.pooling"]),
    Group("quantization", ["dtypes.quantization", "quantization.pat"]),
    Group("quantized_lstm", ["contrib.quantized_lstm"]),
    Group("quotients", ["quotients.pat"]),
    Group("ranks", ["ranks.pat", "shapes.reduce_rank"]),
    Group("recurrent", ["recurrent.pat", "ops.recurrent"]),
    Group("remainders", ["dtypes.float_mod"]),
    Group("repeated_constants", ["optimize.repeated_constants"]),
    Group("resizing", ["resize.pat", "ops.resize"]),
    Group("runtime_axes", ["control_flow.runtime_axes"]),
    Group("sampling", ["ops.grid_sample"]),
    Group("scans", ["control_flow.scans"]),
    Group("scatters", ["ops.scatters", "scatters.pat"]),
    Group("selecting_branches", ["control_flow.if_with_selection"]),
    Group("sequences", ["sequences.pat", "control_flow.sequences"]),
    Group("size_limits", ["size_limits.pat", "shapes.float_size_bounds"]),
    Group("slices", ["shapes.slices"]),
    Group("splits", ["splits.pat"]),
    Group("summaries", ["control_flow.loop_accumulators"]),
    Group("suppression", ["data_dependent.nms"]),
    Group("top_k", ["top_k.pat", "ops.top_k"]),
    Group("transposes", ["optimize.transposes"], reassociates=True),
    # After every other repair of a Loop: unrolling multiplies its nodes.
    Group("unrolling", ["control_flow.unrolling"]),
    Group("ragged", ["control_flow.ragged_loops", "data_dependent.ragged"]),
    Group("weight_folding", ["optimize.weight_folding"], reassociates=True),
    Group("wide_constants", ["dtypes.wide_constants"]),
    Group("widening", ["dtypes.widening"]),
)


@functools.cache
def shipped_patterns() -> Sequence[Pattern]:
    rules = load_cached(Path(trtc.patterns.__file__).parent)

    def defined_in(source: str) -> Iterable[Rule | PythonPattern]:
        if source.endswith(".pat"):
            return (each for each in rules if f"{each.group}.pat" == source)
        module = importlib.import_module(f"trtc.passes.{source}")
        found = (each for each in vars(module).values() if isinstance(each, PythonPattern))
        return (each for each in found if each.function.__module__ == module.__name__)

    return tuple(
        attrs.evolve(each, group=group.name, reassociates=group.reassociates)
        for group in GROUPS
        for source in group.sources
        for each in defined_in(source)
    )


def default_pipeline(
    target: str | Target | None = None, *, rules: RulesLike = (), disable: str | Iterable[str] = ()
) -> PassManager:
    """The user's rules and passes come first, and a rule takes the place of a shipped one of the same name."""
    own_patterns, own_passes = gather(rules)
    by_name: dict[str, Pattern] = {}
    for each in (*own_patterns, *shipped_patterns()):
        by_name.setdefault(each.name, each)
    pipeline = PassManager(list(by_name.values()), [*own_passes, *PASSES], target=target)
    return without(pipeline, [disable] if isinstance(disable, str) else list(disable), [tuning.GROUP, *tuning.RULES])
