"""The rule language."""

import random
import re

import pytest

from support import ROOT
from trtc import TrtcError, load_rules
from trtc.pat.load import parse_rules
from trtc.pat.syntax import PatError
from trtc.pipeline.default import shipped_patterns
from trtc.verify.examples import examples_of, run_examples


def failures(text):
    return [outcome.failure for rule in parse_rules(text) for outcome in run_examples(rule)]


@pytest.mark.parametrize("rule", shipped_patterns(), ids=lambda rule: rule.name)
def test_every_shipped_rule_has_an_example_and_passes_its_own(rule):
    assert any(example.fires for example in examples_of(rule))
    assert [f"{each.example.span} {each.variant}: {each.failure}" for each in run_examples(rule) if each.failure] == []


FORMS = {
    "guards": """match MatMul(a: i32[..., k], b: i32)
        when upper(k) * magnitude(a) * magnitude(b) <= 2**24
        when max(magnitude(a), magnitude(b)) <= 2048
        rewrite Cast(full_precision(MatMul(Cast(a, to=f32), Cast(b, to=f32))), to=i32)
        example (a: i32[n, 8], w: const i32[8, 3] in -99..99) => MatMul(Clip(a, -99, 99), w)
        reject (a: i32[n, 8], b: i32[8, 3]) => MatMul(a, b)""",
    "optional operand": """match Clip(x, lo? = -inf, hi? = inf) rewrite Min(Max(x, lo), hi)
        example (x: f32[n]) => Clip(x, none, 0.5)  example (x: f32[n]) => Clip(x, 0.1)""",
    "either order and rounding": """match Mul{x, ~0.7071068} rewrite Div(x, sqrt(2))
        example (x: f32[n]) => Mul(1 / sqrt(2), x)  example (x: f32[n, 2]) => Mul(x, [0.70710678])
        reject (x: f32[n]) => Mul(x, 0.707)  reject (x: f32[n]) => Mul(x, [[0.7071068]])""",
    "repeated variables": """match Sub(Add(x: T[*lead, _], y: T[*lead, _]), y) rewrite x
        example (x: i32[n, 2], y: i32[n, 2]) => Sub(Add(x, y), y)
        reject (x: i32[n, 2], y: i32[m, 2]) => Sub(Add(x, y), y)
        reject (x: i32[n, 2], y: i32[n, 2]) => Sub(Add(x, y), x)""",
    "attributes not mentioned": """match ReduceL1(x, axes) rewrite ReduceSum(Abs(x), axes)
        example (x: f32[n, 2]) => ReduceL1(x, [1], keepdims=1)  reject (x: f32[n, 2]) => ReduceL1(x, [1], keepdims=0)""",
    "other attributes": """match ReduceL1(x, *axes, **rest) rewrite ReduceSum(Abs(x), *axes, **rest)
        example (x: f32[n, 2]) => ReduceL1(x, keepdims=0)""",
    "once": """match Relu(once Abs(x)) rewrite Abs(x)
        example (x: f32[n]) => Relu(Abs(x))  reject (x: f32[n]) => Relu(Abs(x)), Abs(x)""",
    "several results": """match TopK(x, k, largest=0) let v, i = TopK(Neg(x), k) rewrite Neg(v), i
        example (x: f32[n, 6]) => TopK(x, [2], largest=0)[0], TopK(x, [2], largest=0)[1]""",
    "a result that is not given": """match TopK(x, [1]) rewrite ReduceMax(x, [-1])
        example (x: f32[n, 6]) => TopK(x, [1])  reject (x: f32[n, 6]) => TopK(x, [1])[1]""",
    "unknown does not fire": """match Relu(x: f32[n]) when not (n > 4) or n == 9 rewrite Max(x, 0)
        example (x: f32[3]) => Relu(x)  reject (x: f32[m]) => Relu(x)  reject (x: f32[5]) => Relu(x)""",
    "sizes as operands": """match Flatten(x: _[a, b, c], axis=2) rewrite Reshape(x, [a * b, c])
        example (x: f32[n, m, k]) => Flatten(x, axis=2)""",
    "a custom operator": """match acme.Scale(x, by=factor) rewrite Mul(x, factor)
        example (x: f32[n]) => acme.Scale(x, by=2.0) gives Add(x, x)""",
    "several operators": """for Op, Dual in [[Min, Max], [Max, Min]] match Neg(Op(Neg(a), Neg(b))) rewrite Dual(a, b)
        example for T in [f32, i32] (a: T[n], b: T[n]) => Neg(Op(Neg(a), Neg(b)))""",
}


@pytest.mark.parametrize("body", FORMS.values(), ids=FORMS)
def test_forms(body):
    assert set(failures(f'simplify rule "A form."\n{body}')) == {None}


def test_examples_fail_when_they_should():
    wrong, idle, eager = failures(
        """simplify wrong "" match Relu(x) rewrite x
           example (x: f32[n, 8]) => Relu(x)  example (x: f32[n]) => Tanh(x)  reject (x: f32[n]) => Relu(x)"""
    )
    assert (
        wrong.startswith("the outputs differ")
        and idle.startswith("the rule did not fire")
        and eager == "the rule fired"
    )


FAULTS = [
    ("match Rellu(x)\nrewrite x", "Rellu", 'did you mean "Relu"'),
    ("match Relu(x)\nrewrite Neg(why)", "why", 'unknown name "why"'),
    ("match Relu(x)\nrewrite Neg(x, x)", "Neg", "Neg takes the operands"),
    ("match Relu(x)\nrewrite Cast(x)", "Cast", "needs the attribute to"),
    ("match Softmax(x, axes=a)\nrewrite x", "axes", 'did you mean "axis"'),
    ("match ReduceSum(x, axes=a)\nrewrite x", "axes", "it is an operand"),
    ('match Relu(x)\nrewrite Softmax(x, axis="last")', '"last"', "expected a number"),
    ("match Relu(x: float32)\nrewrite x", "float32", "unknown dtype"),
    ("match Relu(x)\nwhen rank(x)\nrewrite x", "rank(x)", "expected a condition"),
    ("match Relu(x)\nwhen x > 1\nrewrite x", "x", "this is a tensor"),
    ("match Relu(x)\nwhen rnak(x) > 1\nrewrite x", "rnak", 'did you mean "rank"'),
    ("match Relu(x)\nwhen rank(x, x) > 1\nrewrite x", "rank(x, x)", "rank takes (x)"),
    ("match Relu(x: f32[x])\nrewrite x", "x", "is a tensor elsewhere"),
    ("match y @ Relu(x)\nrewrite Neg(y)", "y", "what the rule replaces"),
    ("match Sum(*all)\nrewrite Max(all)", "all", "spread it"),
    ("match Relu(x)\nlet x = Neg(x)\nrewrite x", "x", "already bound"),
    ("match Relu(x)\nrewrite x, x", "x", "fewer results"),
    ("match x\nrewrite x", "x", "starts with an operator"),
    ("match Relu(x\nrewrite x", "rewrite", "or `)` or"),
    ("match Relu(x)\nrewrite $", "$", "unexpected character"),
    ("match Relu(x)\nrewrite x\nexample (x: f32[n]) => Relu(z)", "z", "unknown name"),
]


@pytest.mark.parametrize(("body", "culprit", "message"), FAULTS)
def test_faults_are_shown_with_file_line_and_caret(body, culprit, message):
    text = f'# a comment\nsimplify broken "A fault."\n{body}\n'
    with pytest.raises(PatError) as caught:
        parse_rules(text, "mine.pat")
    heading, line, carets = str(caught.value).splitlines()
    number, column = map(int, re.match(r"mine\.pat:(\d+):(\d+): ", heading).groups())
    assert message in heading
    assert line[carets.index("^") : len(carets)] == culprit
    assert text.splitlines()[number - 1][column - 1 :].startswith(culprit)


def test_a_file_saved_on_windows_reads_like_a_clean_one(tmp_path):
    text = 'simplify r "Négation."\n\tmatch\tNeg(Neg(x)) # twice\n\trewrite x\n\texample (x: f32[n]) => Neg(Neg(x))'
    (tmp_path / "r.pat").write_bytes(b"\xef\xbb\xbf" + text.replace("\n", "\r\n").encode())
    (rule,) = load_rules([tmp_path / "r.pat"])
    assert rule.description == "Négation."
    assert [outcome.failure for outcome in run_examples(rule)] == [None]


def test_two_rules_cannot_share_a_name():
    with pytest.raises(PatError, match='already a rule "r", at <rules>:1'):
        parse_rules('simplify r "" match Neg(x) rewrite x\nsimplify r "" match Abs(x) rewrite x')


@pytest.mark.parametrize("seed", range(4))
def test_mangled_files_give_errors_and_not_crashes(seed):
    rng = random.Random(seed)
    rules = re.split(
        r"\n\n", (ROOT / "patterns" / "layout.pat").read_text() + (ROOT / "patterns" / "cleanup.pat").read_text()
    )
    pool = re.findall(r'"[^"\n]*"|\w+|\S', "".join(rules))
    loaded = refused = 0
    for _ in range(250):
        tokens = re.findall(r'"[^"\n]*"|\w+|\s+|\S', rng.choice(rules))
        for _ in range(rng.randint(1, 2)):
            at = rng.randrange(len(tokens))
            tokens[at : at + rng.randint(0, 2)] = rng.choices(pool, k=rng.randint(0, 1))
        try:
            failures("".join(tokens))
            loaded += 1
        except TrtcError:
            refused += 1
    assert loaded and refused
