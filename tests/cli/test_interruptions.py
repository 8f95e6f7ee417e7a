"""Ctrl-C and a full disk leave the old result or the new one, and nothing else."""

import contextlib
import gc
import itertools
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import onnx
import pytest

import trtc
from support import contents, floats, needs_builder, parse
from trtc.files import atomic
from trtc.onnx_io import forked
from trtc.runtime.host import Reference
from trtc.support import worker

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="uses /proc and resource limits")

LINEAR = parse("g (float[n,200] x) => (float[n,200] y) { y = MatMul(x, w) }", w=floats(200, 200))
ENDLESS = parse(
    """g (float[1] x) => (float[1] y) {
        y = Loop(trips, true, x) <body = b (int64 i, bool c, float[1] v) => (bool d, float[1] w) { d = Identity(c)  w = Neg(v) }> }""",
    trips=10**9,
    true=np.True_,
)


def is_interrupted(action, moment):
    """Raise KeyboardInterrupt before the line of that number, counting all that `action` runs in atomic.py."""
    lines = itertools.count()

    def trace(frame, event, _):
        if event == "line" and next(lines) == moment:
            raise KeyboardInterrupt
        return trace if frame.f_code.co_filename == atomic.__file__ else None

    earlier = sys.gettrace()
    sys.settrace(trace)
    try:
        action()
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(earlier)
    return False


@pytest.mark.parametrize("has_old", [False, True])
@pytest.mark.parametrize("what", ["folder", "repository", "file"])
def test_ctrl_c_at_any_line_of_writing(tmp_path, what, has_old):
    results = [trtc.compile(parse(f"g (float[{n}] x) => (float[{n}] y) {{ y = Relu(x) }}"), "orin") for n in (1, 2)]
    for index, result in enumerate(results):
        result.save(tmp_path / f"compiled{index}")

    def write(version, root):
        if what == "folder":
            results[version].save(root / "deep" / "out")
        elif what == "repository":
            trtc.write_triton(tmp_path / f"compiled{version}", root / "deep" / "repo", "model")
        else:
            with atomic.replacing_file(root / "deep" / "file") as fresh:
                fresh.write_text(str(version))

    write(1, tmp_path / "whole")
    for moment in itertools.count():
        (root := tmp_path / str(moment)).mkdir()
        if has_old:
            write(0, root)
        before = contents(root)
        if not is_interrupted(lambda root=root: write(1, root), moment):
            break
        assert contents(root) in (before, contents(tmp_path / "whole")), moment
    assert moment > 10


def start(root, *arguments, **options):
    """trtc in a process group of its own, as a terminal starts it, with its temporary files in `root`."""
    return subprocess.Popen(
        [sys.executable, "-m", "trtc", *arguments],
        cwd=root,
        env={**os.environ, "TMPDIR": str(root)},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
        **options,
    )


def members(group):
    found = []
    for path in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError):
            state, _, its_group = path.read_text().rpartition(")")[2].split()[:3]
            found += [path.parent.name] * (state != "Z" and int(its_group) == group)
    return found


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


@pytest.mark.parametrize(
    ("model", "flags", "sign"),
    [
        pytest.param(ENDLESS, ["-t", "orin"], "*", id="verifying"),
        pytest.param(LINEAR, ["-t", "native", "--no-verify"], ".trtc-*", id="building", marks=needs_builder),
    ],
)
@pytest.mark.parametrize("sent", ["SIGINT", "SIGHUP", "SIGQUIT"])
def test_a_signal_from_the_terminal_while_a_child_process_works(tmp_path, model, flags, sign, sent):
    onnx.save(model, tmp_path / "model.onnx")
    before = contents(tmp_path)
    with start(tmp_path, "compile", "model.onnx", *flags, preexec_fn=hear_ctrl_c) as process:
        wait_until(lambda: process.poll() is not None or (any(tmp_path.glob(sign)) and len(members(process.pid)) > 1))
        os.killpg(process.pid, getattr(signal, sent))
        _, err = process.communicate(timeout=60)
    assert (process.returncode, err, contents(tmp_path)) == (130, "interrupted\n", before)
    wait_until(lambda: not members(process.pid))


@pytest.mark.parametrize(
    "mishap",
    [
        "weakref.finalize(set(), ctrl_c)",
        "try: ctrl_c()\n    except BaseException: pass",
        "try: ctrl_c()\n    except BaseException as error: raise ImportError from error",
    ],
    ids=["in a finalizer", "swallowed", "disguised"],
)
def test_ctrl_c_is_never_lost_and_a_second_spares_the_cleaning_up(mishap):
    script = f"""
import signal, time, weakref
from trtc.cli import startup, targets
def ctrl_c():
    signal.raise_signal(signal.SIGINT)
def work():
    {mishap}
    time.sleep(20)
def main(_):
    try: work()
    finally: ctrl_c(); print("cleaned up")
targets.main = main
startup.run()"""
    done = subprocess.run([sys.executable, "-c", script, "targets"], capture_output=True, preexec_fn=hear_ctrl_c)
    assert (done.returncode, done.stdout, done.stderr) == (130, b"cleaned up\n", b"interrupted\n")


def hear_ctrl_c():
    for each in (signal.SIGINT, signal.SIGHUP, signal.SIGQUIT):
        signal.signal(each, signal.SIG_DFL)  # tests that run in the background inherit SIG_IGN


@pytest.mark.parametrize(("handler", "status", "written"), [("SIG_DFL", 130, []), ("SIG_IGN", 0, ["model.trtc"])])
def test_a_hang_up_leaves_no_copy_of_the_weights_and_nohup_still_works(tmp_path, handler, status, written):
    script = f"""
import signal
from trtc.compiler import compiled
from trtc.cli import startup
signal.signal(signal.SIGHUP, signal.{handler})
save_model = compiled.save_model
compiled.save_model = lambda *arguments: (save_model(*arguments), signal.raise_signal(signal.SIGHUP))
startup.run()"""
    onnx.save(LINEAR, tmp_path / "model.onnx")
    command = [sys.executable, "-c", script, "compile", "model.onnx", "-t", "orin", "--no-verify"]
    assert subprocess.run(command, cwd=tmp_path, capture_output=True).returncode == status
    assert sorted(path.name for path in tmp_path.iterdir()) == ["model.onnx", *written]


def fill_the_disk():
    import resource

    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))


@pytest.mark.parametrize(
    "command",
    [
        "compile model.onnx -t orin -o out",
        "compile model.onnx -t orin -o new/place --no-verify",
        "check model.onnx -t orin --report page.html",
        "run out --inputs feed.npz --backend onnxruntime -o result.npz",
        pytest.param("build out", marks=needs_builder),
    ],
)
def test_a_full_disk_is_one_error_and_changes_nothing(tmp_path, command):
    onnx.save(LINEAR, tmp_path / "model.onnx")
    np.savez(tmp_path / "feed.npz", x=floats(8, 200))
    trtc.compile(LINEAR, "native" if "build" in command else "orin", verify=False).save(tmp_path / "out")
    before = contents(tmp_path)
    with start(tmp_path, *command.split(), preexec_fn=fill_the_disk) as process:
        _, err = process.communicate(timeout=60)
    assert process.returncode == 2 and err.startswith("error: cannot write") and err.count("\n") == 1, err
    assert contents(tmp_path) == before
    wait_until(lambda: not members(process.pid))


def test_the_copy_of_a_large_model_goes_when_verification_is_interrupted(tmp_path, monkeypatch):
    def interrupt(*_):
        assert any(tmp_path.rglob("model.onnx.data"))
        raise KeyboardInterrupt

    monkeypatch.setattr("trtc.onnx_io.save._MAX_INLINE_BYTES", 1000)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    assert trtc.compile(LINEAR, "orin").manifest.verification.verified and not contents(tmp_path)
    monkeypatch.setattr("trtc.reference.running.guarded", interrupt)
    with pytest.raises(KeyboardInterrupt):
        trtc.compile(LINEAR, "orin")
    assert not contents(tmp_path)


@pytest.mark.parametrize("sent", ["SIGINT", "SIGTERM", "SIGHUP"])
def test_a_signal_at_the_fork_waits_until_the_child_can_be_ended(monkeypatch, sent):
    number, children, fork = getattr(signal, sent), [], worker._fork

    def signalled_fork():
        if child := fork():
            children.append(child)
            signal.raise_signal(number)
        return child

    monkeypatch.setattr(worker, "_fork", signalled_fork)
    earlier = signal.signal(number, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            forked.guarded(lambda: Reference(LINEAR))
    finally:
        signal.signal(number, earlier)
    gc.collect()
    assert not Path(f"/proc/{children[0]}").exists()


def test_an_interrupt_while_a_class_is_being_made_gives_the_usual_status(tmp_path):
    (tmp_path / "program.py").write_text(
        "import trtc.cli.startup as startup\n"
        "startup.main = lambda: exec('import signal; signal.raise_signal(signal.SIGINT)')\n"
        "startup.run()\n"
    )
    done = subprocess.run([sys.executable, "-m", "program"], cwd=tmp_path, capture_output=True, preexec_fn=hear_ctrl_c)
    assert (done.returncode, done.stderr) == (130, b"interrupted\n")
