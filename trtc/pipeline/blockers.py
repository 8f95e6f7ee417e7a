"""The nodes that a target cannot run: why, and what became of each."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

import attrs
import onnx_ir as ir

from trtc.analysis.dims import Origin, origin_of
from trtc.errors import listed
from trtc.ir.nodes import captures, describe, is_anchor, op_of, walk
from trtc.ir.schema import schema_of
from trtc.pipeline.costs import Cost
from trtc.rewrite.driver import PatternIndex
from trtc.rewrite.patterns import Pattern
from trtc.rewrite.program import Program
from trtc.targets.limits import shape_operands

BY_OPERANDS = "rewriting its operands"  # what fixed a node that no rule touched
WRITE_A_RULE = "a rule of your own (--rules) can rewrite it"

_MAX_MISSES = 4
_MAX_NAMED = 3


@attrs.frozen
class Blocker:
    op: str
    node: str
    release: str
    reason: str
    fixed_by: str | None = None  # a rule or pass; None if the node is still there
    misses: tuple[str, ...] = ()  # the rules that came nearest
    help: str | None = None
    place: str = ""  # the branches and bodies that it is in, innermost first
    step: str | None = None  # what `--disable` calls the rule or pass of `fixed_by`
    fix: str = ""  # the description of that step
    cost: Cost = attrs.field(default=Cost(), eq=False)

    @property
    def subject(self) -> str:
        """The node, as the journal names it."""
        return f'{self.op} "{self.node}"'


def find_blockers(program: Program) -> list[Blocker]:
    return [blocker for _, blocker in _illegal_nodes(program)]


def with_fixes(blockers: Sequence[Blocker], program: Program, remaining: Sequence[Blocker]) -> list[Blocker]:
    """The original blockers that rewriting removed, each with the rewrite that did it."""
    legalized = {each.node: each.rule for each in reversed(program.journal) if each.legalizes}
    swept = {node: each.rule for each in program.journal for node in each.removed}
    rules = {each.node: each.rule for each in reversed(program.journal)} | swept | legalized
    blockers = sorted(blockers, key=lambda each: each.subject not in legalized)  # the rest were fixed in passing
    stuck = {each.node for each in find_blockers(program)} if remaining else set()
    return [
        attrs.evolve(each, fixed_by=rules.get(each.subject, BY_OPERANDS)) for each in blockers if each.node not in stuck
    ]


def explain_remaining(program: Program, patterns: Sequence[Pattern]) -> list[Blocker]:
    """The nodes that are illegal after rewriting, each with why the rules for its operator did not apply."""
    index, explained, illegal = PatternIndex(patterns), [], _illegal_nodes(program)
    unknown = {node for node, _ in illegal if schema_of(op_of(node)) is None}
    obscured = _obscured_values(program, unknown) if unknown else set()
    for node, blocker in illegal:
        if schema_of(op_of(node)) and not obscured.isdisjoint([*node.inputs, *captures(node)]):
            continue
        misses = [(each.name, each.apply(program, node, dry_run=True)) for each in index.find("legalize", blocker.op)]
        nearest = sorted(
            ((name, miss) for name, miss in misses if miss and miss.progress), key=lambda m: -m[1].progress
        )
        texts = tuple(f"rule {name} did not apply: {miss.reason}" for name, miss in nearest[:_MAX_MISSES])
        explained.append(attrs.evolve(blocker, misses=texts, help=_help(program, node)))
    return explained


def grouped(blockers: Sequence[Blocker]) -> list[list[Blocker]]:
    """Blockers that differ only in their node, together."""
    groups: dict[Blocker, list[Blocker]] = defaultdict(list)
    for each in blockers:
        groups[attrs.evolve(each, node="")].append(each)
    return list(groups.values())


def name_nodes(group: Sequence[Blocker], most: int = _MAX_NAMED) -> str:
    names = dict.fromkeys(f'"{each.node}"' for each in group)
    return f"{group[0].op} {listed(names, most)}{group[0].place}"


def _illegal_nodes(program: Program) -> list[tuple[ir.Node, Blocker]]:
    program.refresh()
    illegalities = {node: illegality for node in walk(program.graph) if (illegality := program.why_illegal(node))}
    return [
        (node, Blocker(_op_name(node), node.name or "", str(each.release), each.reason, place=_place(program, node)))
        for node, each in illegalities.items()
        if not (is_anchor(node) and node.inputs[0] is not None and node.inputs[0].producer() in illegalities)
    ]


def _op_name(node: ir.Node) -> str:
    return "output" if is_anchor(node) else op_of(node)


def _obscured_values(program: Program, unknown: set[ir.Node]) -> set[ir.Value]:
    """The values whose shapes are unknown because of these operators. Their consumers cannot be judged yet."""
    obscured: set[ir.Value] = set()
    for node in walk(program.graph):
        if node in unknown or not obscured.isdisjoint([*node.inputs, *captures(node)]):
            facts = {value: program.fact(value) for value in node.outputs}
            obscured.update(
                value
                for value, fact in facts.items()
                if fact.shape_depends_on_data or (node not in unknown and origin_of(fact.content or ()) == Origin.DATA)
            )
    return obscured


def _place(program: Program, node: ir.Node) -> str:
    if node.graph is None or (owner := program.analysis.owners.get(node.graph)) is None:
        return ""
    part = next(name for name, each in owner.attributes.items() if each.value is node.graph)
    return f" in the {part} of {describe(owner)}{_place(program, owner)}"


def _help(program: Program, node: ir.Node) -> str:
    if schema_of(op_of(node)) is None:
        if program.target and op_of(node) in program.target.plugins:
            return "add a value_info entry for each of its outputs, with a type that TensorRT has"
        if node.domain == "aten":
            return f"export with a newer opset, or decompose {op_of(node)} with a rule (--rules)"
        return f"if you have a plugin for it, give --plugin {op_of(node)}; or decompose it with a rule (--rules)"
    if node.op_type == "If":
        return "--fix-input or --dim can make its condition a constant, which removes the If"
    if node.graph is not program.graph and any(program.fact(v).origin == Origin.DATA for v in shape_operands(node)):
        return "an If or Loop cannot be split across engines; export the model without this step, and do it on the host"
    facts = ", ".join(str(program.fact(value)) for value in node.inputs if value is not None)
    return f"its inputs are {facts or 'none'}; {WRITE_A_RULE}"


def describe_fix(group: Sequence[Blocker]) -> str:
    """What was done to blockers that one step fixed, its name, and the largest cost among them if that matters."""
    first = group[0]
    text = f"{first.fix} [{first.step}]".lstrip() if first.step else first.fix
    remarks = Cost(*map(max, zip(*(attrs.astuple(each.cost) for each in group)))).remarks()
    return f"{text} Cost: {'; '.join(remarks)}." if remarks else text


def explain(target: str, group: Sequence[Blocker]) -> str:
    first = group[0]
    lines = [f"{name_nodes(group)} cannot run on {target} ({first.release})", first.reason, *first.misses]
    return "\n  ".join([*lines, f"help: {first.help}"] if first.help else lines)
