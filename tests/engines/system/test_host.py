"""Living in someone else's process: threads, fork, quotas, Ctrl-C, and objects that come and go."""

import gc
import importlib.util
import itertools
import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
from helpers import harness, oracle
from helpers.harness import Pass, Setup, assert_close, assert_identical, check, infer, inference_call, train
from helpers.problems import make
from helpers.processes import (
    HANG,
    assert_children_succeed,
    assert_passes_alone,
    fork,
    needs_posix,
    needs_proc,
    resident_bytes,
    thread_count,
)

import rnnl
from rnnl.frontends.shared.packages import require

BUSY = make("lstm", steps=10, batch=16, input=64, hidden=192)  # enough work to be shared among threads


def four_at_once(function):
    gate = threading.Barrier(4)

    def work(index):
        gate.wait()
        function(index)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))


def share_primitives(isa):
    problem = replace(BUSY, validity="seq_lengths")
    setup = Setup(isa, runtime_dims=True, user_scratchpad=False, overwrite=True)
    inference, forward = Pass(problem, "forward_inference", setup), Pass(problem, "forward_training", setup)
    backward = Pass(problem, "backward", setup, hint=forward.pd)

    def everything(data):
        call = forward.prepare(data)
        gradients = backward.prepare(data | call.run(), call.buffers["workspace"]).run()
        return inference.prepare(data).run() | gradients

    problems = [replace(problem, steps=6 + index, batch=16 - index, seed=index) for index in range(4)]
    batches = [each.data() for each in problems]
    alone = [everything(data) for data in batches]
    for each, data, results in zip(problems, batches, alone):
        assert_close(results, oracle.train(each, data))

    def work(index):
        for _ in range(8):
            assert_identical(everything(batches[index]), alone[index])

    four_at_once(work)


def test_four_threads_execute_one_primitive(best_isa):
    assert_passes_alone(share_primitives, best_isa)


def share_a_bound_function(isa):
    call = inference_call(BUSY, isa, user_scratchpad=False)
    bound, expected = call.bind(), oracle.forward(BUSY, BUSY.data())
    for _ in range(5):
        call.args["dst_layer"].numpy()[...] = np.nan
        four_at_once(lambda _: [bound() for _ in range(5)])
        assert_close(call.results(), expected)


def test_four_threads_call_one_bound_function(best_isa):
    assert_passes_alone(share_a_bound_function, best_isa)


def compile_and_run(isa, *variants):
    for problem in map(make, variants):
        assert_close(infer(problem, isa), oracle.forward(problem, problem.data()))


def create_at_once(isa):
    four_at_once(lambda index: compile_and_run(isa, ("tanh", "gru")[index % 2]))


def test_four_threads_compile_at_once(best_isa, tmp_path):
    assert_passes_alone(create_at_once, best_isa, RNNL_CACHE_DIR=tmp_path)


def fork_after_executing(isa):
    call = inference_call(BUSY, isa, user_scratchpad=False, threads=3)
    bound, expected, gradients = call.bind(), call.run(), train(BUSY, isa)

    def again():
        for function in (None, bound):
            call.args["dst_layer"].numpy()[...] = np.nan
            assert_identical(call.run(function), expected)
        assert_identical(train(BUSY, isa), gradients)

    def with_a_grandchild():
        again()
        assert_children_succeed([fork(again)])

    children = [fork(again), fork(with_a_grandchild)]
    again()
    assert_children_succeed(children)


@needs_posix
def test_fork_after_executing(best_isa):
    assert_passes_alone(fork_after_executing, best_isa)


def fork_while_executing(isa):
    call = inference_call(BUSY, isa, user_scratchpad=False)
    bound, expected, stop = call.bind(), call.run(), threading.Event()

    def keep_running():
        while not stop.is_set():
            bound()

    def child():
        call.args["dst_layer"].numpy()[...] = np.nan
        assert_identical(call.run(bound), expected)
        assert_identical(call.run(), expected)

    with ThreadPoolExecutor(1) as pool:
        running, children = pool.submit(keep_running), []
        for _ in range(8):
            time.sleep(0.01)
            children.append(fork(child))
        stop.set()
        running.result()
    assert_identical(call.results(), expected)
    assert_children_succeed(children)


@needs_posix
def test_fork_while_another_thread_executes(best_isa):
    assert_passes_alone(fork_while_executing, best_isa)


def fork_while_compiling(isa):
    make("lstm").data()  # NumPy imports its generators on first use, and Python's import locks do not survive a fork
    with ThreadPoolExecutor(1) as pool:
        compiling, children = pool.submit(compile_and_run, isa, "lstm", "gru", "lbr_gru"), []
        for pause in (0.02, 0.2, 0.4):
            time.sleep(pause)
            children.append(fork(lambda: compile_and_run(isa, "lstm", "tanh")))
        compiling.result()
    assert_children_succeed(children)


@needs_posix
def test_fork_while_another_thread_compiles(best_isa, tmp_path):
    assert_passes_alone(fork_while_compiling, best_isa, RNNL_CACHE_DIR=tmp_path)


LATE_IMPORTS = """
import sys, numpy as np, rnnl
from rnnl.engines.system import forks

class Witness:
    def find_spec(name, *_):
        guarded[name] = forks.lock._is_owned()

guarded = {}
sys.meta_path.insert(0, Witness)
engine, ones = rnnl.Engine("cpu"), rnnl.MemoryDesc((1, 1, 1), "bf16", "tnc")
weights = rnnl.MemoryDesc((1, 1, 1, 4, 1), "bf16", "any")
desc = rnnl.lstm_forward_desc(
    "forward_training", "left2right", src_layer=ones, weights_layer=weights, weights_iter=weights, dst_layer=ones
)
pd = rnnl.PrimitiveDesc(desc, engine)
args = {name: rnnl.Memory(pd.arg_desc(name), engine) for name in pd.args}
rnnl.reorder(np.ones(weights.dims), args["weights_layer"])
rnnl.Primitive(pd).execute(rnnl.Stream(engine), args)
rnnl.dropout(args["dst_layer"], args["dst_layer"], 0.5, seed=1)
assert guarded["ml_dtypes"] and guarded["numba"] and all(guarded.values()), [n for n in guarded if not guarded[n]]
"""


def interrupt_late_imports(isa, *names):
    """Each import gets a signal whose handler raises."""
    waiting = dict(zip(names, itertools.cycle([signal.SIGINT, signal.SIGTERM])))

    class Interrupter:
        def find_spec(name, *_):
            if name in waiting:
                signal.raise_signal(waiting.pop(name))

    for number in waiting.values():
        signal.signal(number, signal.default_int_handler)
    sys.meta_path.insert(0, Interrupter)
    problem, interruptions = make("gru"), 0
    while True:
        try:
            results = infer(problem, isa)
            break
        except KeyboardInterrupt:
            interruptions += 1
    assert interruptions >= 2 and not waiting
    assert_close(results, oracle.forward(problem, problem.data()))
    assert signal.getsignal(signal.SIGINT) is signal.getsignal(signal.SIGTERM) is signal.default_int_handler


def test_ctrl_c_during_the_imports_of_the_first_call_breaks_no_later_one(best_isa, tmp_path):
    names = "llvmlite.binding.targets", "numba.core.typing.npydecl", "rnnl.engines.cpu.loops.forward"
    assert_passes_alone(interrupt_late_imports, best_isa, *names, RNNL_CACHE_DIR=tmp_path)


def test_ctrl_c_waits_for_an_optional_package(tmp_path, monkeypatch):
    (tmp_path / "slow_package.py").write_text("import signal; signal.raise_signal(signal.SIGINT); whole = True")
    monkeypatch.syspath_prepend(tmp_path)
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            require("slow_package", "this test")
    finally:
        signal.signal(signal.SIGINT, before)
    assert sys.modules.pop("slow_package").whole


def test_a_fork_waits_for_every_late_import(tmp_path):
    environment = os.environ | {"RNNL_CACHE_DIR": str(tmp_path)}
    subprocess.run([sys.executable, "-c", LATE_IMPORTS], env=environment, check=True, timeout=HANG)


def build_and_drop(isa):
    problem = make("lstm", steps=2, batch=8, input=64, hidden=128)
    data = problem.data()
    expected = oracle.forward(problem, data)

    def cycle(times):
        for index in range(times):
            lstm = Pass(problem, "forward_inference", Setup(isa, threads=1 + index % 4, user_scratchpad=False))
            args = lstm.memories(data)
            lstm.primitive.execute(lstm.stream, args)
            lstm.primitive.bind(lstm.stream, args)()
        assert_close({"dst_layer": args["dst_layer"].numpy()}, expected)
        gc.collect()
        return resident_bytes(), thread_count()

    (memory, threads), (later_memory, later_threads) = cycle(200), cycle(800)
    assert later_threads <= threads
    assert later_memory - memory < 16 << 20


@needs_proc
def test_a_thousand_engines_and_primitives_are_dropped(best_isa):
    assert_passes_alone(build_and_drop, best_isa)


def interrupt(isa, threads):
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell ignores it in background jobs
    short = make("lstm", steps=2, batch=4, input=4, hidden=1024, src_iter=False)
    lstm = Pass(short, "forward_inference", Setup(isa, threads=threads, runtime_dims=True, user_scratchpad=False))
    data = short.data()
    before = lstm.prepare(data).run()
    args = lstm.memories(data | {"src_layer": np.ones((60_000, 4, 4), np.float32)})  # two teraflops
    threading.Timer(0.3, signal.raise_signal, (signal.SIGINT,)).start()
    with pytest.raises(KeyboardInterrupt):
        lstm.primitive.execute(lstm.stream, args)
    assert not args["dst_layer"].numpy()[30_000:30_010].any(), "the call ran on long after the signal"
    assert np.float32(1e-38) / np.float32(16) > 0, "denormals are still flushed"
    assert_identical(lstm.prepare(data).run(), before)
    assert_close(before, oracle.forward(short, data))


@pytest.mark.parametrize("threads", [1, 2])
def test_ctrl_c_stops_a_long_call_and_the_next_is_right(best_isa, threads):
    assert_passes_alone(interrupt, best_isa, threads)


def on_one_core(isa):
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    assert rnnl.Engine("cpu").threads == 1
    check(BUSY, isa, threads=7)


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs CPU affinity")
def test_many_threads_on_one_core(best_isa):
    assert_passes_alone(on_one_core, best_isa, RNNL_NUM_THREADS=None)


def beside_pytorch(isa):
    import torch

    torch.set_num_threads(1)
    x = torch.linspace(-1, 1, 128 * 128).reshape(128, 128).bfloat16()
    product = x @ x
    for _ in range(2):
        check(BUSY, isa, threads=3)
        check(replace(BUSY, data_type="bf16"), harness.host_isas("bf16")[0], threads=3)  # on AMX, if there is any
        assert torch.get_num_threads() == 1
        assert torch.equal(x @ x, product)


@pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="needs PyTorch")
def test_pytorch_keeps_its_thread_count(best_isa):
    assert_passes_alone(beside_pytorch, best_isa)


def test_importing_and_describing_load_no_compiler_or_framework():
    code = """if True:
        import sys, rnnl
        def heavy():
            return {"numba", "llvmlite", "torch", "ml_dtypes"} & sys.modules.keys()
        assert not heavy(), heavy()
        data, weights = rnnl.MemoryDesc((2, 3, 4), "f32"), rnnl.MemoryDesc((1, 1, 4, 3, 4), "f32")
        rnnl.gru_forward_desc(
            "forward_inference", "left2right",
            src_layer=data, weights_layer=weights, weights_iter=weights, dst_layer=data,
        )
        rnnl.Memory(rnnl.MemoryDesc((3,), "f32", "x"), rnnl.Engine("cpu"))
        assert not heavy(), heavy()
    """
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=HANG)
    assert result.returncode == 0, result.stderr
