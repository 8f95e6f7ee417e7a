"""Repairing a stage whose engine is wrong: float32 where it goes wrong, or no fusion across that place."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Sequence

import attrs

from trtc.backend.tensorrt.builder import BuildOptions
from trtc.backend.tensorrt.building.check import Fault
from trtc.backend.tensorrt.building.engines import Engine, Engines
from trtc.backend.tensorrt.building.locate import Segments
from trtc.errors import TrtcError, VerificationError, listed
from trtc.ir.dtypes import F32
from trtc.ir.traits import LAYERS
from trtc.precision.apply import layers_by_sensitivity
from trtc.support.arrays import Feed

MOST_BUILDS = 6  # of one stage, with the first

_MOST_NAMED = 8
_WIDENED_SHARES = (0.2, 0.5, 1)  # of the fp16 layers


@attrs.define
class Repair:
    """`feed` is the stage's input on which `wrong` showed `fault`. `fault_of` checks another engine."""

    engines: Engines
    index: int
    wrong: Engine
    fault: Fault
    feed: Feed
    fault_of: Callable[[Engine], Fault | None]
    has_preview: bool  # whether the release has a second way to fuse
    tuning: Sequence[str]  # the rules that may be tried
    _suspects: list[list[str]] = attrs.field(factory=list)  # node names: after each probe, a closer set

    def run(self) -> Engine:
        return self._with_less_rounding() or self._in_tuned_form() or self._by_locating()

    def _with_less_rounding(self) -> Engine | None:
        """Kernels that sum in fp16 add noise everywhere, so no place is at fault. The most sensitive layers go back."""
        program, fault = self.engines.host.programs[self.index], self.fault
        layers = layers_by_sensitivity(self.engines.host.sources[self.index].model)
        # TF32 is for the whole engine, so it stays off if a layer was kept in float32 without it.
        gemms = (node for node in program.nodes() if node.op_type in LAYERS)
        tf32 = self.wrong.options.tf32 or all(program.fact(node.outputs[0]).dtype != F32 for node in gemms)
        for count in sorted({math.ceil(share * len(layers)) for share in _WIDENED_SHARES} - {0}):
            names = [name for layer in layers[:count] for name in layer]
            options = attrs.evolve(self.wrong.options, widened=frozenset(names), tf32=tf32)
            if not fault.is_slight or (engine := self._build(options, "with more layers in float32")) is None:
                break
            if (remaining := self.fault_of(engine)) is None:
                return self._repaired(engine, f"float32 for {count} more of its layers: {self._named(names)}")
            fault = remaining
        return None

    def _in_tuned_form(self) -> Engine | None:
        """It is fused differently, and unlike the other repairs it seldom costs speed."""
        options = attrs.evolve(self.wrong.options, tuning=tuple(self.tuning))
        fired = self.tuning and not self.fault.is_slight and self.engines.host.variant(self.index, options).fired
        if fired and (engine := self._build(options, "tuned")) and self.fault_of(engine) is None:
            return self._repaired(engine, f"the tuned form ({', '.join(fired)})")
        return None

    def _by_locating(self) -> Engine:
        segments, exposed = Segments.of(self.engines.host, self.index, self.feed), tuple[str, ...]()
        for _ in range(2):
            cuts = segments.cuts(self._suspects[-1] if self._suspects else None)
            if self._builds_left < 2 or not (more := tuple(name for name in cuts if name not in exposed)):
                break
            probe = self._build(attrs.evolve(self.wrong.options, exposed=(*exposed, *more)), "to find the fault")
            if probe is None:
                break
            if self.fault_of(probe) is None:
                return self._fewest_exposed(probe, more)
            exposed = probe.options.exposed
            try:
                found = segments.suspects(probe, self.feed, self.engines.device.run(probe.plan, probe.stage, self.feed))
            except TrtcError:  # a plugin, which the host cannot run, or an engine that does not run at all
                break
            self._suspects.append([node.name or "" for segment in found for node in segment])
        if not self._suspects and len(segments.nodes) <= _MOST_NAMED:
            self._suspects.append([node.name or "" for node in segments.nodes])
        for options, change in self._remedies():
            if (engine := self._build(options, "to repair it")) and self.fault_of(engine) is None:
                return self._repaired(engine, change)
        where = f"\n  it goes wrong at {self._named(self._suspects[-1])}" if any(self._suspects[-1:]) else ""
        raise VerificationError(
            f"the engine of {self.wrong.stage.name} is wrong, and {self.engines.builds[self.index]} builds did not "
            f"repair it: {self.fault}{where}\n"
            "  help: narrower ranges or fixed shapes may avoid the fault; `trtc build --no-check` keeps the engine"
        )

    def _remedies(self) -> Iterator[tuple[BuildOptions, str]]:
        """From the cheapest. The last build that is left goes to the surest."""
        options, fp16 = self.wrong.options, self.engines.host.fp16_names(self.index)
        found = {
            attrs.evolve(options, widened=widened): f"float32 at {self._named(name for name in names if name in fp16)}"
            for names in reversed(self._suspects)
            if (widened := fp16.intersection(names))
        }
        if self.has_preview and options.preview:
            place = f", as it went wrong at {self._named(self._suspects[-1])}" if any(self._suspects[-1:]) else ""
            found[attrs.evolve(options, preview=False)] = f"no preview of dynamic shapes{place}"
        if fp16:
            found.setdefault(attrs.evolve(options, widened=fp16, tf32=False), "float32 throughout")
        remedies = list(found.items())
        spare = max(self._builds_left - 1, 0)
        return iter([*remedies[:-1][:spare], *remedies[-1:]])

    def _fewest_exposed(self, right: Engine, doubted: Sequence[str]) -> Engine:
        """Outputs break a fusion, and each costs time. The builds that are left halve them.

        A half that fails only suggests the other half, so the last build is kept for trying that.
        """
        while len(doubted) > 1 and self._builds_left > (0 if tuple(doubted) == right.options.exposed else 1):
            half = tuple(doubted[: len(doubted) // 2])
            right, doubted = self._narrower(right, half, doubted[len(half) :])
        if len(doubted) < len(right.options.exposed) and self._builds_left:
            right, _ = self._narrower(right, doubted, ())
        return self._repaired(right, f"no fusion across {self._named(right.options.exposed)}")

    def _narrower(self, right: Engine, tried: Sequence[str], others: Sequence[str]) -> tuple[Engine, Sequence[str]]:
        """The right engine with the fewest outputs so far, and those among which the one that matters is."""
        engine = self._build(attrs.evolve(right.options, exposed=tuple(tried)), "to find the fusion that is wrong")
        return (engine, tried) if engine and self.fault_of(engine) is None else (right, others)

    @property
    def _builds_left(self) -> int:
        return MOST_BUILDS - self.engines.builds[self.index]

    def _build(self, options: BuildOptions, why: str) -> Engine | None:
        try:
            return self.engines.build(self.index, options, f" again, {why}") if self._builds_left else None
        except TrtcError:
            return None

    def _repaired(self, engine: Engine, change: str) -> Engine:
        repairs = [*(self.wrong.stage.repairs or ()), f"{change}; without that, {self.fault}"]
        return attrs.evolve(engine, stage=attrs.evolve(engine.stage, repairs=repairs))

    def _named(self, names: Iterable[str]) -> str:
        """By the original's nodes."""
        program = self.engines.host.programs[self.index]
        nodes = {node.name: node for node in program.graph}
        return listed(f'"{each}"' for each in program.sources.of(nodes[name] for name in names if name in nodes))
