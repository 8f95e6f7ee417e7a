"""`trtc rules`."""

from __future__ import annotations

import argparse
from collections.abc import Sequence
from typing import TYPE_CHECKING

from trtc.cli.flags import add_model_flags, settings
from trtc.cli.output import columns, say
from trtc.errors import UsageError, suggest

if TYPE_CHECKING:
    from trtc.rewrite.patterns import Pattern

_MAX_EXPLAINED = 5


def add_arguments(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(dest="action", required=True, metavar="ACTION")
    for name, summary in (("list", "list rules"), ("test", "run every rule's own examples")):
        action = actions.add_parser(name, help=summary, description=summary)
        action.add_argument("files", nargs="*", metavar="FILE", help=".pat files (default: the shipped rules)")
    actions.add_parser("helpers", help="list the functions that rules can call")
    summary = "show where a rule fires in a model, and why it does not elsewhere"
    explain = actions.add_parser("explain", help=summary, description=summary)
    explain.add_argument("rule", help="the rule's name")
    add_model_flags(explain, default_target="orin")


def main(args: argparse.Namespace) -> int:
    return {"list": _list, "test": _test, "helpers": _helpers, "explain": _explain}[args.action](args)


def _patterns(files: list[str]) -> Sequence[Pattern]:
    from trtc.pipeline.default import default_pipeline
    from trtc.pipeline.extensions import gather
    from trtc.tuning.apply import local_rules

    return gather(files)[0] if files else [*default_pipeline().patterns, *local_rules()]


def _list(args: argparse.Namespace) -> int:
    patterns = _patterns(args.files)
    say("\n".join(columns([(each.kind, each.name, each.description) for each in patterns])))
    return 0


def _helpers(args: argparse.Namespace) -> int:
    from trtc.pat.helpers import HELPERS

    say("| Helper | Gives |\n|---|---|")
    for helper in HELPERS.values():
        say(f"| `{helper.name}({', '.join(each.name for each, _ in helper.signature()[0])})` | {helper.description} |")
    return 0


def _test(args: argparse.Namespace) -> int:
    from trtc.pat.rule import Rule
    from trtc.verify.examples import examples_of, run_examples

    rules = [each for each in _patterns(args.files) if isinstance(each, Rule) or examples_of(each)]
    if not rules:
        raise UsageError(f"there is no rule to test in {', '.join(args.files)}")
    passed = failed = 0
    for rule in rules:
        if isinstance(rule, Rule) and not any(example.fires for example in rule.syntax.examples):
            failed += 1
            say(f"{rule.syntax.span}: rule {rule.name} has no example, so nothing shows that it is right")
        for outcome in run_examples(rule):
            passed, failed = passed + (not outcome.failure), failed + bool(outcome.failure)
            if outcome.failure:
                variant = f" with {outcome.variant}" if outcome.variant else ""
                say(f"{outcome.example.span}: rule {rule.name}{variant}: {outcome.failure}")
    say(f"{passed} passed, {failed} failed")
    return int(failed > 0)


def _explain(args: argparse.Namespace) -> int:
    import attrs

    from trtc.compiler.options import Options
    from trtc.ir.nodes import describe, op_of
    from trtc.onnx_io.lift import lift
    from trtc.rewrite.patterns import ANY_OP

    options = Options.read(args.target, settings(args))
    pipeline = options.pipeline
    by_name = {each.name: each for each in pipeline.patterns}
    if (rule := by_name.get(args.rule)) is None:
        raise UsageError(f'there is no rule "{args.rule}"' + suggest(args.rule, by_name))
    program = lift(args.model, options.target, attrs.evolve(options.shapes, trusts_names=False))
    pipeline.run(program)
    fired = [each.node for each in program.journal if each.rule == rule.name]
    say(
        f"{rule.name} fired {len(fired)} time{'s' * (len(fired) != 1)}"
        + "".join(f"\n  at {node}" for node in fired[:_MAX_EXPLAINED])
    )
    misses = []
    for node in program.nodes():
        if op_of(node) in rule.roots or ANY_OP in rule.roots:
            miss = rule.apply(program, node, dry_run=True)
            reason = miss.reason if miss else f"it is legal on {options.target.name}, so a legalize rule is not tried"
            misses.append((miss.progress if miss else 1 << 30, f"  not at {describe(node)}: {reason}"))
    for _, line in sorted(misses, key=lambda miss: -miss[0])[:_MAX_EXPLAINED]:
        say(line)
    if not fired and not misses:
        say(f"  the model has no {' or '.join(sorted(rule.roots))} once it is simplified")
    return 0
