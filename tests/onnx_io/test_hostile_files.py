"""A file built to do harm gets a quick, clear refusal, under a cap on time and memory."""

import gc
import json
import os
import signal
import subprocess
import sys
import time

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from onnx import helper

import trtc
from support import floats, parse
from trtc.errors import RunError
from trtc.onnx_io.forked import guarded
from trtc.runtime.host import Reference

resource = pytest.importorskip("resource", reason="the cap on memory needs a Unix")

CPU_SECONDS, MEMORY = 30, 3 << 30


def capped(folder, *arguments):
    def cap():
        resource.setrlimit(resource.RLIMIT_CPU, (CPU_SECONDS, CPU_SECONDS))
        resource.setrlimit(resource.RLIMIT_DATA, (MEMORY, MEMORY))

    command = [sys.executable, "-m", "trtc", *arguments]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, preexec_fn=cap, timeout=300)
    assert "Traceback" not in done.stderr and done.returncode in (0, 1, 2), done.stderr
    return done.returncode, done.stdout + done.stderr


def compile_capped(folder, model, *flags):
    (folder / "m.onnx").write_bytes(model if isinstance(model, bytes) else model.SerializeToString())
    return capped(folder, "compile", "m.onnx", "--target", "orin", "--emit", "onnx", *flags)


def with_weights_at(location):
    model = parse("g (float[4] x) => (float[4] y) { y = Add(x, w) }", w=floats(4))
    (weight,) = model.graph.initializer
    onnx.external_data_helper.set_external_data(weight, location)
    weight.ClearField("raw_data")
    return model


@pytest.mark.parametrize("way", ["relative", "absolute", "link"])
def test_weights_outside_the_models_folder_are_not_read(tmp_path, way):
    secret, folder = tmp_path / "secret.bin", tmp_path / "model"
    secret.write_bytes(bytes(range(16)))
    folder.mkdir()
    (folder / "link.bin").symlink_to(secret)
    location = {"relative": "../secret.bin", "absolute": str(secret), "link": "link.bin"}[way]
    status, said = compile_capped(folder, with_weights_at(location))
    assert status == 2 and "leads out of its folder" in said
    assert not (folder / "m.trtc").exists()


def test_a_model_in_memory_cannot_name_files_to_read(tmp_path):
    (tmp_path / "secret.bin").write_bytes(bytes(16))
    with pytest.raises(trtc.UsageError, match="pass its path"):
        trtc.compile(with_weights_at(str(tmp_path / "secret.bin")), "orin")


@pytest.mark.parametrize("key", ["onnx", "engine"])
def test_a_manifest_cannot_point_outside_its_folder(tmp_path, key):
    trtc.compile(parse("g (float[4] x) => (float[4] y) { y = Relu(x) }"), "rtx").save(tmp_path / "out")
    path = tmp_path / "out" / "manifest.json"
    manifest = json.loads(path.read_text())
    manifest["stages"][0][key] = "../elsewhere"
    path.write_text(json.dumps(manifest))
    status, said = capped(tmp_path, "build", "out")
    assert status == 2 and "outside its folder" in said


def test_a_cyclic_graph(tmp_path):
    status, said = compile_capped(tmp_path, parse("g (float[4] x) => (float[4] y) { a = Add(x, y)  y = Relu(a) }"))
    assert status == 2 and "cycle" in said


def chain_of_functions(count, body):
    functions = [f'<domain: "f", opset_import: ["": 18, "f": 1]> F{i} (a) => (b) {{ {body(i)} }}' for i in range(count)]
    return parse("g (float[4] x) => (float[4] y) { y = f.F0(x) } " + " ".join(functions), domains=["f"])


def test_recursive_functions(tmp_path):
    status, said = compile_capped(tmp_path, chain_of_functions(2, lambda i: f"b = f.F{1 - i}(a)"))
    assert status == 2 and "calls itself" in said


def test_functions_that_double_at_each_level(tmp_path):
    model = chain_of_functions(23, lambda i: "b = Sin(a)" if i == 22 else f"c = f.F{i + 1}(a)  b = f.F{i + 1}(c)")
    status, said = compile_capped(tmp_path, model)
    assert status == 2 and "more than 2,000,000 nodes" in said


def nested_ifs(depth):
    def branch(level, node):
        node.outputs[0].name = f"v{level}"
        return ir.Graph([], node.outputs, nodes=[node], name="branch")

    x, c = ir.val("x", ir.DataType.FLOAT, [4]), ir.val("c", ir.DataType.BOOL, [])
    node = ir.node("Relu", [x])
    for level in range(depth):
        branches = {"then_branch": branch(level, node), "else_branch": branch(-1 - level, ir.node("Neg", [x]))}
        node = ir.node("If", [c], branches)
    return ir.Model(ir.Graph([x, c], node.outputs, nodes=[node], opset_imports={"": 18}, name="g"), ir_version=10)


def field(number, payload):
    length, prefix = len(payload), bytearray([number << 3 | 2])
    while length > 127:
        prefix.append(length & 127 | 128)
        length >>= 7
    return bytes([*prefix, length]) + payload


def test_subgraphs_a_thousand_deep(tmp_path):
    graph = b""
    for _ in range(1000):  # written by hand, as protobuf will not write it
        graph = field(1, field(4, b"If") + field(5, field(1, b"then_branch") + field(6, graph)))
    status, said = compile_capped(tmp_path, b"\x08\x08" + field(7, graph))
    assert status == 2 and "more than 24 deep" in said
    with pytest.raises(trtc.UsageError, match="more than 24 deep"):
        trtc.compile(nested_ifs(1000), "orin")


def test_subgraphs_at_the_limit_compile(tmp_path):
    assert compile_capped(tmp_path, ir.to_proto(nested_ifs(24)))[0] == 0


def test_a_constant_of_a_million_million_elements(tmp_path):
    graph = "g (float[1] x) => (float[1] y) { c = ConstantOfShape(s)  a = Add(c, x)  f = Sin(a)  y = ReduceSum<keepdims=0>(f) }"
    status, said = compile_capped(tmp_path, parse(graph, s=[10**6, 10**6]))
    assert status == 1 and "2,147,483,647 elements" in said


def test_a_large_constant_is_left_unfolded(tmp_path):
    graph = "g (float[1] x) => (float[] y) { c = Range(zero, end, one)  f = Cast<to=1>(c)  y = Add(f, x) }"
    status, said = compile_capped(tmp_path, parse(graph, zero=0, end=2 * 10**9, one=1))
    assert status == 0 and "not verified: it has a tensor of int64[2000000000]" in said
    assert (tmp_path / "m.trtc" / "model.onnx").stat().st_size < 1000


def test_a_tensor_that_claims_more_than_it_holds(tmp_path):
    model = parse("g (float[1] x) => (float[] y) { y = Add(x, w) }", w=floats(4))
    model.graph.initializer[0].dims[0] = 10**9
    status, said = compile_capped(tmp_path, model)
    assert status == 2 and 'tensor "w" is damaged' in said


def test_a_huge_loop_is_not_unrolled(tmp_path):
    graph = """g (float[1] x) => (float[] y) { y = Loop(trips, true, x) <body = b (int64 i, bool c, float[] v) => (bool d, float[] w) {
        d = Identity(c)  s = Sin(v)  w = Concat<axis=0>(v, s) }> }"""
    status, said = compile_capped(tmp_path, parse(graph, trips=10**9, true=np.True_))
    assert status == 1 and "Loop" in said


def test_sizes_that_square_at_each_step(tmp_path):
    steps = " ".join(f"a{i} = Add(s{i}, m)  s{i + 1} = Mul(a{i}, a{i})" for i in range(200))
    graph = f"g (float[N] x, float[M] z) => (int64[1] s200) {{ s0 = Shape(x)  m = Shape(z)  {steps} }}"
    assert compile_capped(tmp_path, parse(graph), "--no-verify")[0] == 0


GREEDY_EXPRESSIONS = [
    "9 ** 9 ** 9 ** 9 > 0",
    "len(range(10 ** 15)) > 0",
    "len([1] * 10 ** 12) > 0",
    "len([[[1] * 60000] * 60000] * 60000) > 0",
    "rank(ConstantOfShape([10 ** 6, 10 ** 6])) > 9",
    "product([2 ** 4000] * 60000) > 0",
    "product([n + 1] * 60000) < 0",
]


def test_rule_expressions_built_to_exhaust_memory(tmp_path):
    doubling = " ".join(f"let a{i + 1} = a{i} + a{i}" for i in range(60))
    rules = [
        f'simplify r{i} "" match Relu(x: f32[n]) when {each} rewrite x' for i, each in enumerate(GREEDY_EXPRESSIONS)
    ]
    rules.append(f'simplify twice "" match Relu(x) let a0 = [1] {doubling} when len(a60) > 0 rewrite x')
    rules.append(f'simplify runs "" match Sum({", ".join(f"*r{i}" for i in range(30))}, Tanh(x)) rewrite x')
    (tmp_path / "greedy.pat").write_text("\n".join(rules))
    model = parse(f"g (float[n] x) => (float[n] y) {{ r = Relu(x)  y = Sum({', '.join(['r'] * 40)}) }}")
    status, said = compile_capped(tmp_path, model, "--rules", "greedy.pat")
    assert status == 2 and "at most 2 runs" in said
    (tmp_path / "greedy.pat").write_text("\n".join(rules[:-1]))
    assert compile_capped(tmp_path, model, "--rules", "greedy.pat")[0] == 0


def test_a_rule_nested_without_end(tmp_path):
    (tmp_path / "deep.pat").write_text(f'simplify r "" match Relu(x) rewrite {"Neg(" * 5000}x{")" * 5000}')
    status, said = capped(tmp_path, "rules", "test", "deep.pat")
    assert status == 2 and "nested too deeply" in said


def test_names_cannot_steer_the_terminal(tmp_path):
    model = parse("g (float[4] x) => (float[4] y) { y = acme.Op(x) }", domains=["acme"])
    model.graph.node[0].CopyFrom(helper.make_node("Op", ["x"], ["y"], "\x1b[2J[bold]", domain="acme"))
    status, said = compile_capped(tmp_path, model)
    assert status == 1 and r"\x1b[2J[bold]" in said


def test_a_loop_that_takes_too_long_is_not_verified(monkeypatch):
    monkeypatch.setattr("trtc.reference.running.MAX_LOOP_SECONDS", 0.5)
    graph = """g (float[1] x) => (float[1] y) { y = Loop(trips, true, x) <body = b (int64 i, bool c, float[1] v) => (bool d, float[1] w) {
        d = Identity(c)  w = Sin(v) }> }"""
    outcome = trtc.compile(parse(graph, trips=10**9, true=np.True_), "orin").manifest.verification
    assert not outcome.verified and "did not finish in 0.5 s" in outcome.detail


def test_a_crash_in_onnxruntime_is_an_error_and_the_next_run_works():
    class Fragile(Reference):
        def run(self, feed):
            if not feed["x"].any():
                os.kill(os.getpid(), signal.SIGSEGV)
            return super().run(feed)

    reference = guarded(lambda: Fragile(parse("g (float[1] x) => (float[1] y) { y = Neg(x) }")))
    with pytest.raises(RunError, match=r"onnxruntime crashed \(Segmentation fault\)"):
        reference.run({"x": np.float32([0])})
    assert reference.run({"x": np.float32([2])})["y"] == -2


def test_a_division_that_traps_does_not_end_the_compiler(tmp_path):
    graph = "g (int32[70] x) => (int32[70] y) { q = Div(lowest, minus)  y = Add(x, q) }"
    model = parse(graph, lowest=np.full(70, -(2**31), np.int32), minus=np.full(70, -1, np.int32))
    assert compile_capped(tmp_path, model)[0] == 0


def test_a_fork_does_not_collect_the_sessions_that_its_parent_dropped():
    model = parse("g (float[1] x) => (float[1] y) { y = Neg(x) }")

    def load():
        signal.alarm(20)  # ending the parent's session would wait forever for threads that a fork does not have
        gc.collect()
        return Reference(model)

    gc.disable()
    try:
        dropped = [Reference(model, threads=3)]
        dropped.append(dropped)
        del dropped
        time.sleep(0.1)  # its threads go to sleep
        assert guarded(load).run({"x": np.float32([2])})["y"] == -2
    finally:
        gc.enable()
