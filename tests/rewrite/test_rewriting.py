"""The driver: folding, merging, dead code, and coming to an end."""

import numpy as np
import onnx_ir as ir
import onnx_ir.passes.common
import pytest

import trtc
from support import assert_same, floats, ops, parse, run
from trtc.analysis.solver import Analysis
from trtc.onnx_io.lift import lift
from trtc.onnx_io.save import to_proto
from trtc.pat.load import parse_rules
from trtc.rewrite.driver import Driver, PatternIndex
from trtc.targets import find_target


def compiled(model, **settings):
    return to_proto(trtc.compile(model, "orin", **settings).model)


def test_constants_fold_twins_merge_and_dead_code_goes():
    graph = """g (float[n,2] x) => (float[n,2] y) {
        c = Exp(w)  a = Mul(x, c)  b = Mul(x, c)  unused = Tanh(a)  y = Add(a, b) }"""
    assert ops(compiled(parse(graph, w=floats(2)))) == ["Mul", "Add"]


def test_folding_does_not_blow_up_the_file():
    graph = "g (float[2000,2000] x) => (float[2000,2000] y) { big = Add(row, column)  y = Mul(x, big) }"
    result = compiled(parse(graph, row=floats(1, 2000), column=floats(2000, 1)), verify=False)
    assert result.ByteSize() < 20_000


def test_a_large_weight_is_folded_when_that_frees_as_much():
    graph = "g (float[n,200] x) => (float[n,300] y) { t = Transpose(w)  y = MatMul(x, t) }"
    assert ops(compiled(parse(graph, w=floats(300, 200)))) == ["MatMul"]


def test_random_operators_are_neither_folded_nor_merged():
    graph = "g (float[2] x) => (float[2] y) { a = RandomNormalLike(w)  b = RandomNormalLike(w)  s = Sub(a, b)  y = Add(s, x) }"
    assert ops(compiled(parse(graph, w=floats(2)), verify=False)).count("RandomNormal") == 2


def test_shape_arithmetic_becomes_a_constant_where_it_can():
    graph = """g (float[b,t,8] x) => (float[] y) {
        s = Shape(x)  b0 = Gather(s, zero)  t0 = Gather(s, one)  b1 = Unsqueeze(b0, axes)  t1 = Unsqueeze(t0, axes)
        target = Concat<axis=0>(b1, t1, heads)  y = Reshape(x, target) }"""
    assert ops(compiled(parse(graph, zero=0, one=1, axes=[0], heads=[2, 4]))) == ["Reshape"]


def test_a_default_range_is_not_baked_into_the_result():
    model = parse("g (float[n] x) => (float[] y) { y = Slice(x, start, end) }", start=[0], end=[5000])
    assert run(compiled(model), x=floats(6000))[0].shape == (5000,)


def test_a_rewrite_infers_again_only_what_it_changed(monkeypatch):
    chain = " ".join(f"v{index + 1} = Tanh(v{index})" for index in range(300))
    program = lift(parse(f"g (float[n] x) => (float[n] v300) {{ v0 = Identity(x) {chain} }}"))
    inferred, infer = [], Analysis.infer
    monkeypatch.setattr(Analysis, "infer", lambda self, node: inferred.append(node) or infer(self, node))
    Driver(program, parse_rules('simplify drop "" match Identity(x) rewrite x')).run()
    assert len(program.journal) == len(inferred) == 1


def test_once_matches_after_the_other_reader_has_gone():
    rules = parse_rules(
        """simplify fuse "" match Relu(once Abs(x)) rewrite Abs(x)
           simplify skip "" match Cos(Abs(x)) rewrite Cos(x)"""
    )
    model = parse("g (float[n] x) => (float[n] y, float[n] z) { a = Abs(x)  y = Relu(a)  z = Cos(a) }")
    assert ops(compiled(model, rules=rules)) == ["Abs", "Cos"]


def test_a_cycle_is_stopped_and_named():
    rules = parse_rules(
        """simplify to_sum "" match Add(a, b) rewrite Sum(a, b)
           simplify to_add "" match Sum(a, b) rewrite Add(a, b)"""
    )
    with pytest.raises(trtc.TrtcError, match=r"never ends.*to_add, to_sum"):
        compiled(parse("g (float[n] x, float[n] z) => (float[n] y) { y = Add(x, z) }"), rules=rules)


def test_a_rule_that_multiplies_nodes_is_stopped():
    rules = parse_rules('simplify grow "" match Tanh(x) rewrite Max(Tanh(Sin(x)), Tanh(Cos(x)))')
    with pytest.raises(trtc.TrtcError, match=r"never ends.*grow"):
        compiled(parse("g (float[n] x) => (float[n] y) { y = Tanh(x) }"), rules=rules)


def test_simplify_may_not_add_an_illegal_node():
    rules = parse_rules('simplify to_mish "" match Mul(x, Tanh(Softplus(x))) rewrite Mish(x)')
    model = parse("g (float[n] x) => (float[n] y) { s = Softplus(x)  t = Tanh(s)  y = Mul(x, t) }")
    assert "to_mish" not in trtc.compile(model, "orin", rules=rules).manifest.rules
    assert "to_mish" in trtc.compile(model, "rtx", rules=rules).manifest.rules


def test_an_unsound_rule_is_caught_and_named(as_if_shipped):
    rules = parse_rules('simplify wishful "" match Relu(x) rewrite x')
    graph = "g (float[n,9] x) => (float[n,9] y) { i = Identity(x)  r = Relu(i)  j = Identity(r)  y = Gelu(j) }"
    with pytest.raises(trtc.VerificationError, match='rule wishful, at Relu "r"'):
        compiled(parse(graph, 20), rules=rules)


def test_a_rule_that_changes_a_shape_is_caught_without_verification():
    rules = parse_rules('simplify shrink "" match Relu(x) rewrite ReduceMax(x)')
    with pytest.raises(trtc.TrtcError, match=r"rule shrink is wrong.*float32\[4\] into float32\[1\]"):
        compiled(parse("g (float[4] x) => (float[4] y) { y = Relu(x) }"), rules=rules, verify=False)


def test_the_pipeline_is_a_pass_among_others():
    model = parse("g (float[n] x) => (float[n] y) { y = Gelu(x) }", 20)
    original = ir.from_proto(model)
    pipeline = ir.passes.Sequential(trtc.default_pipeline(target="orin"), ir.passes.common.CheckerPass(full_check=True))
    result = pipeline(original)
    assert result.modified and "Gelu" not in ops(result.model) and ops(original) == ["Gelu"]
    assert_same(run(result.model, x=np.float32([-1, 2])), run(model, x=np.float32([-1, 2])))


def test_a_change_above_a_node_wakes_only_the_rules_that_look_that_far():
    rules = parse_rules(
        """simplify near "" match Relu(Abs(x)) when rank(x) == 9 rewrite x
           simplify far "" match Relu(Abs(Neg(Neg(x)))) rewrite Abs(x)
           simplify walks "" match Relu(x) when filled_with(x) == 0 rewrite x
           simplify constant "" match Relu(x: const) rewrite x"""
    )
    (relu,) = lift(parse("g (float[n] x) => (float[n] y) { a = Abs(x)  y = Relu(a) }")).nodes("Relu")
    woken = [[each.name for each in PatternIndex(rules).simplifications(relu, distance)] for distance in (1, 3, 4)]
    assert woken == [["near", "far", "walks"], ["far", "walks"], ["walks"]]


def test_a_pattern_is_tried_only_after_the_operators_that_feed_it():
    tried = []
    spy = trtc.simplify("Relu", fed_by=["Abs"])(lambda b, node: tried.append(node.name))
    compiled(parse("g (float[n] x) => (float[n] y) { a = Abs(x)  r = Relu(a)  s = Sin(r)  y = Relu(s) }"), rules=spy)
    assert set(tried) == {"r"}


def test_a_legal_node_is_judged_anew_once_its_operand_changes():
    model = parse("g (float[n] x, int16[n] narrow) => (float[n] y) { y = Cast<to=1>(x) }")
    program = lift(model, find_target("orin"))
    (cast,) = program.nodes("Cast")
    assert program.is_legal(cast) and program.is_legal(cast)
    with program.edit(cast, "test") as edit:
        edit.set_operand(cast, 0, program.graph.inputs[1])
    assert not program.is_legal(cast)
