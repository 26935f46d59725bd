"""Threads, forks, signals, and the OpenMP settings of the process around qnn."""

import pickle
import signal
import subprocess
import sys
import sysconfig
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from threadpoolctl import threadpool_limits

import qnn
from qnn import _kernels
from qnn.kernels.winograd import winograd
from qnn.runtime import link, native, settings
from tests.support.layers import assert_same
from tests.support.processes import in_fork, in_new_python, linux_only
from tests.support.workers import block, convolution, image, workers_started

pytestmark = pytest.mark.skipif(not native.HAS_OPENMP, reason="built without OpenMP")


@pytest.fixture
def frequent_switches():
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(interval)


@pytest.mark.usefixtures("threaded", "frequent_switches")
@pytest.mark.parametrize("create", [convolution, block])
def test_threads_share_what_has_never_run(create):
    check_sharing(create, sizes=(2, 5, 12, 16), calls=500)


def check_sharing(create, sizes, calls):
    qnn.set_num_threads(2)
    inputs = list(map(image, sizes))
    expected, shared, start = list(map(create(), inputs)), create(), threading.Barrier(4)

    def serve(x, y):
        start.wait()
        return all(np.array_equal(shared(x).values, y.values) for _ in range(calls))

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(serve, inputs, expected))


@pytest.mark.usefixtures("frequent_switches")
@pytest.mark.parametrize("create", [convolution, block])
def test_threads_bind_new_shapes_at_once(create):
    inputs = [image(size, batch=batch) for size in range(2, 22) for batch in (1, 2, 3)]
    expected, shared = list(map(create(), inputs)), create()

    def serve(seed):
        for index in np.random.default_rng(seed).permutation(len(inputs)):
            assert_same(shared(inputs[index]), expected[index])

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(serve, range(8)))


@pytest.mark.skipif(not sysconfig.get_config_var("Py_GIL_DISABLED"), reason="has a GIL anyway")
def test_the_import_leaves_the_gil_off():
    assert in_new_python("-c", "import qnn, sys; print(sys._is_gil_enabled())") == "False"


def test_a_run_lets_other_threads_go_on():
    conv, x = convolution(), image(128, batch=8)
    out = np.zeros(x.shape, np.uint8)
    conv.setup(x, out=out)
    assert conv.run().values[-1, -1].any()
    with ThreadPoolExecutor(1) as pool:
        for _ in range(1000):
            out[...] = 0
            running = pool.submit(conv.run)
            while not running.done():
                if out[0, 0].any() and not out[-1, -1].any():
                    return
    pytest.fail("this thread never saw a run halfway")


@linux_only
def test_fork_after_a_run():
    model = block(threads=2)
    expected = model(image())

    def child():
        assert workers_started(model) == 1
        assert_same(model(image()), expected)

    in_fork(lambda: (child(), in_fork(child)))
    assert_same(model(image()), expected)


def test_fork_while_another_thread_runs():
    model, x, done = block(threads=2), image(), threading.Event()
    expected = model(x)

    def serve():
        with qnn.CachingAllocator():
            while not done.is_set():
                assert_same(model(x), expected)

    def child():
        with qnn.CachingAllocator():
            assert_same(model(x), expected)

    with ThreadPoolExecutor(1) as pool:
        serving = pool.submit(serve)
        try:
            for _ in range(5):
                in_fork(child)
        finally:
            done.set()
        serving.result()


def test_fork_while_another_thread_packs_weights(monkeypatch):
    """A lock that the packing thread held would stay locked in the child."""
    monkeypatch.setattr(settings, "active", settings.PORTABLE)
    conv, x, pack = convolution(64), image(28, 64), winograd.pack
    expected = pickle.loads(pickle.dumps(conv))(x)
    packing, forked = threading.Event(), threading.Event()

    def slow_pack(*arguments):
        if not packing.is_set():
            packing.set()
            forked.wait()
        return pack(*arguments)

    monkeypatch.setattr(winograd, "pack", slow_pack)
    with ThreadPoolExecutor(1) as pool:
        first_call = pool.submit(conv, x)
        try:
            assert packing.wait(60), "this layer no longer packs weights in its first call"
            in_fork(lambda: assert_same(conv(x), expected))
        finally:
            forked.set()
        assert_same(first_call.result(), expected)


@linux_only
@pytest.mark.torch
@pytest.mark.parametrize("modules", ["torch qnn", "qnn torch"])
def test_fork_beside_pytorch(modules):
    pytest.importorskip("torch")
    in_new_python("-m", "tests.support.workers", *modules.split())


@linux_only
@pytest.mark.parametrize(
    ("first", "variables", "workers"),
    [
        ("import os; os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])", {}, 0),
        ("", {"OMP_NUM_THREADS": "3"}, 2),
        ("import qnn; qnn.set_num_threads(5)", {"OMP_THREAD_LIMIT": "3"}, 2),
    ],
    ids=["affinity", "OMP_NUM_THREADS", "a smaller team than asked for"],
)
def test_the_environment_sets_the_team(first, variables, workers):
    code = f"{first}\nfrom tests.support.workers import *; print(workers_started(block()))"
    assert in_new_python("-c", code, **variables) == str(workers)


@linux_only
def test_threadpoolctl_limits_the_default():
    def child():
        default = qnn.get_num_threads()
        with threadpool_limits(1, "openmp"):
            assert (qnn.get_num_threads(), workers_started(block())) == (1, 0)
        assert qnn.get_num_threads() == default

    in_fork(child)


@linux_only
@pytest.mark.parametrize(
    "check",
    [
        "assert cpu_share_in_pauses() < 0.05",
        "check_fork()",
        "import tests.runtime.test_concurrency as t; t.check_sharing(block, range(60, 64), 50)",
    ],
    ids=["idle", "fork", "callers"],
)
def test_libgomp_loaded_first_with_its_own_policy(check):
    load = "import ctypes; ctypes.CDLL('libgomp.so.1')"
    in_new_python("-c", f"{load}; from tests.support.workers import *; {check}")


@linux_only
def test_fork_with_a_libgomp_that_cannot_end_its_workers(tmp_path):
    """qnn uses no pause that is another library's, so one of those hides libgomp's."""
    (tmp_path / "a.c").write_text("int omp_pause_resource_all(int kind) { return 0; }")
    subprocess.run(["cc", "-shared", "a.c", "-o", "a.so"], cwd=tmp_path, check=True)
    code = "from tests.support.workers import *; check_fork()"
    load = f"import ctypes; ctypes.CDLL({str(tmp_path / 'a.so')!r}, ctypes.RTLD_GLOBAL)"
    in_new_python("-c", f"{load}; {code}")


@linux_only
def test_the_import_needs_no_recent_openmp():
    """PyTorch up to 2.6 brings a libgomp that ends at OpenMP 4.5."""
    assert b"OMP_5." not in Path(_kernels.__file__).read_bytes()


@pytest.mark.parametrize("threads", [1, 2])
def test_ctrl_c_stops_a_long_call_and_leaves_the_model_usable(monkeypatch, threads):
    monkeypatch.setattr(link, "CYCLES_BETWEEN_SIGNALS", 1e6)
    conv, x = convolution(), image(128)

    def deep(x):
        for _ in range(100):
            x = conv(x)
        return x

    model = qnn.trace(deep, image(1), threads=threads)
    expected = model(x)
    program = model._shortcuts[native.program_key((x.values,), ())]
    out = np.zeros(x.shape, np.uint8)

    def child():
        signal.signal(signal.SIGVTALRM, signal.default_int_handler)
        with pytest.raises(KeyboardInterrupt):
            signal.setitimer(signal.ITIMER_VIRTUAL, 0.002)  # of CPU time, so it falls in the run
            program.run((x.values, out), threads)
        assert not out.any()
        assert_same(model(x), expected)

    in_fork(child)


def test_exit_while_a_daemon_thread_runs():
    in_new_python(
        "-c",
        "import threading\n"
        "from tests.support.workers import block, image\n"
        "model, x, running = block(threads=2), image(), threading.Event()\n"
        "def serve():\n"
        "    while model(x): running.set()\n"
        "threading.stack_size(128 << 10)\n"  # the default of musl
        "threading.Thread(target=serve, daemon=True).start()\n"
        "running.wait()",
    )
