"""Named patterns, definitions, alternatives, comprehensions, operator classes, declarations, reasons and subgraphs."""

import onnx_ir as ir
import pytest

import trtc
from support import parse
from trtc.cli import main
from trtc.ir.nodes import FULL_PRECISION
from trtc.onnx_io.lift import lift
from trtc.pat.load import parse_rules
from trtc.pat.syntax import PatError
from trtc.rewrite.driver import Driver
from trtc.verify.examples import run_examples

FILES = {
    "a named pattern matches and builds": """
        pattern square(x) = Mul(x, x) | Pow(x, 2)
        simplify r "" match Sqrt(square(y: float)) rewrite Abs(y)
          example (x: f32[n]) => Sqrt(square(x))  example (x: f32[n]) => Sqrt(Pow(x, 2))
          reject (x: f32[n], y: f32[n]) => Sqrt(Mul(x, y))""",
    "its own names are hidden, and its parameters shared": """
        pattern scaled(x, axis) = Softmax(Add(x, y: const), axis=axis)
        simplify r "" match Sub(scaled(y, a), scaled(y, a)) when a == 0 rewrite Sub(y, y) reject (x: f32[n, 2])
          => Sub(Softmax(Add(x, 1), axis=0), Softmax(Add(x, 2), axis=1))
          example (x: f32[n, 2]) => Sub(Softmax(Add(x, 0), axis=0), Softmax(Add(x, [0]), axis=0))""",
    "one pattern within another": """
        pattern minus(x) = Neg(x)  pattern twice(x) = minus(minus(x))
        simplify r "" match twice(once Abs(x)) rewrite Abs(x)
          example (x: f32[n]) => twice(Abs(x))  reject (x: f32[n]) => twice(x)""",
    "alternatives at the root": """
        simplify r "" match Relu(Abs(x)) | Abs(Abs(x) | Neg(x)) rewrite Abs(x)
          example (x: f32[n]) => Relu(Abs(x))  example (x: f32[n]) => Abs(Neg(x))  reject (x: f32[n]) => Relu(Neg(x))""",
    "a name that one alternative binds": """
        simplify r "" match Neg(Sub(x, y) | Neg(x)) rewrite Sub(y, x) if present(y) else x
          example (x: f32[n]) => Neg(Neg(x))  example (x: f32[n], y: f32[n]) => Neg(Sub(x, y))""",
    "a definition with a guard": """
        define both(x, limit) when limit > 0 let top = Min(x, limit) gives [Max(top, -limit), top]
        legalize r "" match Clip(x, lo, hi) when value(lo) == -value(hi) let y, _ = both(x, value(hi)) rewrite y
          example (x: f32[n]) => Clip(x, -0.5, 0.5)  reject (x: f32[n]) => Clip(x, 0, 0)""",
    "comprehensions": """
        legalize r "" match Concat(*parts, axis=0)
          rewrite Neg(Concat(*[Neg(x) for i, x in zip(range(len(parts)), parts) if size(x) > 0], axis=0))
          example (x: f32[n], none_: f32[0]) => Concat(x, none_, x, axis=0)""",
    "a list of results": """
        legalize r "" match y @ Split(x, sizes, axis=axis) let n = values(sizes)
          rewrite *[sliced(x, axis, sum(n[:i]), sum(n[:i + 1])) for i in range(len(results(y)))]
          example (x: f32[6, n]) => Split(x, [1, 2, 3])[0], Split(x, [1, 2, 3])[2]""",
    "a class of operators": """
        simplify r "" for Op in [*comparisons, Sub] match Op(Neg(a), Neg(b)) rewrite Op(b, a)
          example (a: i32[n] in 0..2, b: i32[n] in 0..2) => Op(Neg(a), Neg(b))""",
    "a declared operator": """
        operator Scale(x, bias?, by=2.0, mode="plain")  operator acme.Scale(x, by=2.0)
        legalize r "" for Op in [Scale, acme.Scale] match Op(x, by=by) rewrite Mul(x, by)
          example (x: f32[n]) => Op(x) gives Add(x, x)  example (x: f32[n]) => Op(x, by=1.0) gives x
        legalize s "" match Scale(x) rewrite Add(x, x)
          example (x: f32[n]) => Scale(x, by=2.0, mode="plain") gives Mul(x, 2)  reject (x: f32[n]) => Scale(x, mode="odd")""",
    "subgraphs": """
        legalize r "" match Where(c: bool[], x: T[n], y: T[n]) rewrite If(c, then_branch={=> x}, else_branch={=> y})
          example (c: bool[], x: f32[n]) => Where(c, x, Loop(3, true, x, body={i: i64, go: bool, s: f32 => go, Add(s, 1)}))""",
    "only what a tensor needs must be legal": """
        legalize r "" match Neg(x) let unused = Det(x)  let y = Sub(0, x)
          when legal(y) and not legal(Abs(unused)) rewrite y
          example on "orin" (x: f32[2, 2]) => Neg(x)  reject (x: f32[2, 2]) => Neg(x)""",
    "the new words are still names": """
        simplify pattern "" match Neg(Sub(define, operator)) let on = define rewrite Sub(operator, on)
          example (pattern: f32[n], on: f32[n]) => Neg(Sub(pattern, on))""",
}


@pytest.mark.parametrize("text", FILES.values(), ids=FILES)
def test_forms(text):
    assert {outcome.failure for rule in parse_rules(text) for outcome in run_examples(rule)} == {None}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("pattern p(x, y) = Neg(x)", 'does not bind "y"'),
        ("pattern p(x) = Neg(p(x))", "no `pattern p` above"),
        ("define f(x) gives f(x)", 'unknown helper "f"'),
        ("define f(x) gives y", 'unknown name "y"'),
        ("define f(x) gives x define f(x) gives x", "already defined"),
        ('define f(x) gives x simplify r "" match Neg(x) rewrite f(x, x)', r"it takes \(x\)"),
        ('define f(x) gives x + 1 simplify r "" match Neg(x) rewrite f(x)', "expected a number, and this is a tensor"),
        ('pattern p(a) = Softmax(_, axis=a) simplify r "" match Neg(p(Abs(x))) rewrite x', "only be given a name"),
        ('pattern p(x) = Sum(x, *more) simplify r "" match Neg(x) rewrite p(x)', "matched, but not built"),
        ('simplify r "" match Neg(x) | x rewrite x', "starts with an operator"),
        ('simplify r "" for Op in pointwise match Op(x) rewrite x', "or one of unary"),
        ('simplify r "" match Sum(*xs) rewrite Sum(*[x for x in xs], x)', 'unknown name "x"'),
        ('operator a.F(x, by=1) simplify r "" match a.F(x, bx=1) rewrite x', 'has no attribute "bx"'),
        ('operator a.F(x, y?) simplify r "" match a.F(x, y, z) rewrite x', r"takes the operands \(x, y\?\)"),
        ("operator a.F(Neg(x))", "names its operands"),
    ],
)
def test_errors(text, message):
    with pytest.raises(PatError, match=message):
        parse_rules(text)


def test_a_guard_gives_its_reason():
    rules = parse_rules('legalize r "" match acme.F(x: _[n]) when n == 3 else "it needs a length of 3" rewrite x')
    with pytest.raises(trtc.IllegalModel, match="rule r did not apply: it needs a length of 3"):
        trtc.compile(parse("g (float[n] x) => (float[n] y) { y = acme.F(x) }", domains=["acme"]), "orin", rules=rules)


def test_an_operator_that_is_built_again_stays_in_full_precision():
    rules = parse_rules("""
        simplify pin "" match Exp(Neg(x)) rewrite full_precision(Reciprocal(Exp(x)))
        simplify again "" match Reciprocal(Exp(x)) rewrite Abs(Reciprocal(Cosh(x)))""")
    program = lift(ir.from_proto(parse("g (float[n] x) => (float[n] y) { m = Neg(x)  y = Exp(m) }")))
    Driver(program, rules).run()
    assert [node.op_type for node in program.nodes() if FULL_PRECISION in node.metadata_props] == ["Reciprocal"]


def test_a_python_patterns_examples_are_run_too(tmp_path, capsys):
    (tmp_path / "mine.py").write_text("""import trtc
@trtc.simplify("Relu", example="(x: f32[n] in 1..2) => Relu(x)  example (x: f32[n, 9]) => Relu(x)")
def no_relu(b, node):
    return node.inputs[0]
extension = trtc.Extension(patterns=[no_relu])""")
    assert main(["rules", "test", str(tmp_path / "mine.py")]) == 1
    assert "1 passed, 1 failed" in capsys.readouterr().out
