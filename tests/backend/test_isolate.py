import contextlib
import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import onnx_ir as ir
import pytest

from support import parse
from trtc.errors import UsageError
from trtc.reference.running import load_reference
from trtc.support.worker import CrashError, TimedOutError, Worker, isolated


def run(source, **keywords):
    return isolated(exec, source, {}, what="the job", **keywords)


def test_result_comes_from_another_process():
    assert isolated(os.getpid, what="the job") != os.getpid()


@pytest.mark.parametrize("array", [np.arange(6.0), np.ones((3, 1 << 18), "f").T, np.arange(9)[::2], np.empty((0, 2))])
def test_arrays_of_any_layout_go_there_and_back_and_can_be_written(array):
    found = isolated(np.asarray, array, what="the job")
    np.testing.assert_array_equal(found, array, strict=True)
    assert found.flags.writeable and found.flags.aligned


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere a reference runs in this process")
def test_a_reference_does_not_keep_the_memory_of_its_last_run():
    model = parse("g (float[1] x, int64[1] n) => (y) { a = Expand(x, n)  b = Neg(a)  y = ReduceMax(b) }")
    reference = load_reference(ir.from_proto(model))

    def megabytes_after(count):
        assert reference.run({"x": np.float32([2]), "n": np.int64([count])})["y"] == -2
        pages = Path(f"/proc/{reference._worker._child._pid}/statm").read_text().split()[1]
        return int(pages) * os.sysconf("SC_PAGE_SIZE") >> 20

    idle = megabytes_after(1)
    assert megabytes_after(1 << 26) < idle + 50


def test_printing_does_not_corrupt_the_result():
    assert isolated(os.write, 1, b"noise", what="the job") == 5


def test_errors_keep_their_type():
    with pytest.raises(UsageError, match="no such thing"):
        run("from trtc.errors import UsageError; raise UsageError('no such thing')")
    with pytest.raises(ZeroDivisionError):
        run("1 / 0")


def test_crash_quotes_the_last_line():
    with pytest.raises(CrashError, match=r"the job crashed \(Abort.*\): last words"):
        run("import os; os.write(2, b'first\\nlast words\\n'); os.abort()")


def test_progress_reaches_the_parent(tmp_path, monkeypatch):
    (tmp_path / "reporter.py").write_text("def work(progress):\n    progress('half', 0.5)\n    return 7")
    monkeypatch.syspath_prepend(tmp_path)
    heard = []
    assert isolated(__import__("reporter").work, what="the job", progress=lambda *news: heard.append(news)) == 7
    assert heard == [("half", 0.5)]


def test_worker_is_reused_and_replaced_after_a_timeout():
    with contextlib.closing(Worker()) as worker:
        first = worker.call(os.getpid, what="the job")
        assert worker.call(os.getpid, what="the job") == first
        with pytest.raises(TimedOutError, match=r"did not finish in 0\.1 s"):
            worker.call(time.sleep, 30, what="the job", timeout=0.1)
        assert worker.call(os.getpid, what="the job") != first


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_child_ends_with_its_parent():
    script = (
        "import os, time; from trtc.support.worker import Worker; w = Worker();"
        "print(w.call(os.getpid, what=''), flush=True); w.call(time.sleep, 60, what='')"
    )
    with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE) as parent:
        status = Path(f"/proc/{int(parent.stdout.readline())}/status")
        parent.kill()

    def alive():
        with contextlib.suppress(OSError):
            return "zombie" not in status.read_text()

    deadline = time.monotonic() + 10
    while alive() and time.monotonic() < deadline:
        time.sleep(0.05)
    assert not alive()


@pytest.mark.skipif(sys.platform != "linux", reason="a fork is safe on Linux only")
def test_a_fork_keeps_what_it_inherits_until_it_is_replaced():
    with contextlib.closing(Worker(inherited=(each for each in range(9)))) as worker:  # which cannot be pickled
        assert [worker.call(next, what="the job") for _ in range(2)] == [0, 1]
        with pytest.raises(TimedOutError, match=r"did not finish in 0\.1 s"):
            worker.call(_sleep, what="the job", timeout=0.1)
        assert worker.call(next, what="the job") == 0


def _sleep(_):
    time.sleep(30)
