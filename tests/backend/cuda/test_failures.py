"""Whichever call of CUDA, cuBLAS, NVRTC or NCCL fails, the error is one of ours, or the work has its usual result."""

import gc
import subprocess
import sys

import numpy as np
import pytest

import gpudrop as gd
from gpudrop.backend.cuda import compiler, libraries
from gpudrop.backend.cuda.backend import CudaBackend
from gpudrop.backend.cuda.gpu import Gpu
from gpudrop.backend.select import select
from gpudrop.parallel.links import DeviceLink, DryRanks, TimeLimit
from tests import emulator
from tests.emulator.failures import RELEASES
from tests.runs.tools import BOOK, GROUPED, flags
from tests.support import state

pytestmark = pytest.mark.emulated

OUT_OF_MEMORY, LAUNCH_FAILURE = 2, 719


def start():
    return CudaBackend(Gpu()).card


def train():
    backend, ids = select("cuda"), np.arange(4).reshape(1, 4)
    model = gd.Decoder(gd.DecoderConfig.preset("reference"), device=backend, offload="moments")
    trainer = gd.Trainer(model, gd.AdamW(model.parameters()), dropout=gd.Dropout(0.1, seed=1))
    trainer.epoch([gd.Batch(ids, ids)] * 3)
    return state(trainer), trainer.evaluate([gd.Batch(ids, ids)])


def the_rest():
    backend = select("cuda")
    backend.room()
    x = backend.adopt(backend.share(backend.upload(np.arange(6.0).reshape(2, 3))).T)
    backend.timed(x.copy)()
    backend.gpu._loaded.clear()
    return gd.relu(gd.Tensor(x)).numpy().tolist()


def send_to_itself():
    backend = select("cuda")
    link = DeviceLink(backend, DryRanks(0, 1), "this machine", TimeLimit(print))
    words = backend.upload(np.arange(2.0))
    link.exchange([(words[:1], 0)], [(words[1:], 0)])
    link.close()
    return words.read().tolist()


@pytest.fixture
def own_kernels(monkeypatch):
    monkeypatch.setattr(select("cuda").gpu, "_loaded", dict(select("cuda").gpu._loaded))


@pytest.mark.usefixtures("own_kernels")
@pytest.mark.filterwarnings(
    "error::pytest.PytestUnraisableExceptionWarning",  # such as a race that a finalizer meets
    "ignore:.*Stream.__del__",  # CuPy's own slip, for a stream that it could not create
)
@pytest.mark.parametrize("status", [OUT_OF_MEMORY, LAUNCH_FAILURE], ids=["out of memory", "a fault"])
@pytest.mark.parametrize(
    ("work", "some_calls"),
    [
        (start, {"getDeviceProperties", "streamCreateWithPriority", "malloc", "cublasCreate"}),
        (train, {"launchKernel", "cublasGemm", "eventQuery", "streamWaitEvent", "graphLaunch"}),
        (the_rest, {"memGetInfo", "eventSynchronize", "eventElapsedTime", "moduleLoadData"}),
        (
            send_to_itself,
            {"getDeviceCount", "ncclGetUniqueId", "ncclSend", "ncclGroupEnd"},
        ),
    ],
    ids=["start", "train", "the rest", "NCCL"],
)
@pytest.mark.slow
def test_each_kind_of_call_can_fail_at_any_time(work, some_calls, status):
    """Every call of a kind that has few, and else the first, the last and some between.

    A release cannot raise. `getDevice` reads a variable of the host's, and CuPy's stack of streams relies on it.
    """
    expected, refused = work(), set()
    with emulator.calls() as calls:
        work()
    for name in sorted(calls.keys() - RELEASES - {"getDevice"}):
        for index in sorted({*np.linspace(0, calls[name] - 1, 5, dtype=int).tolist()}):
            with emulator.failing(name, index, status=status):
                try:
                    assert work() == expected, (name, index)
                except gd.DeviceError:
                    refused.add(name)
    gc.collect()
    assert refused >= some_calls


@pytest.mark.usefixtures("own_kernels")
@pytest.mark.parametrize(
    "call",
    [
        "getVersion",
        "createProgram",
        "addNameExpression",
        "compileProgram",
        "getLoweredName",
        "getCUBIN",
        "getPTX",
    ],
)
def test_any_call_of_nvrtc_can_fail(call, tmp_path, monkeypatch):
    nvrtc, x = libraries.nvrtc(), gd.tensor([1.0], device="cuda")

    def fail(*_):
        raise nvrtc.NVRTCError(1)

    select("cuda").gpu._loaded.clear()
    monkeypatch.setattr(compiler, "cache_folder", lambda: tmp_path)
    monkeypatch.setattr(nvrtc, call, fail)
    with pytest.raises(gd.DeviceError, match=r"NVRTC.*OUT_OF_MEMORY"):
        gd.relu(x)


def test_a_user_s_kernel_that_does_not_compile_is_refused_with_the_compiler_s_words():
    kernel = libraries.cupy().RawKernel('extern "C" __global__ void k(float* x) { x[0] = nonesuch; }', "k")
    with pytest.raises(gd.DeviceError, match=r'(?s)NVRTC cannot compile.*"nonesuch" is undefined'):
        gd.launch(kernel, gd.tensor([1.0], device="cuda"), grid=1, block=1)


COMMAND = """
import sys
from tests import emulator
emulator.install()
from gpudrop.cli import main

name, status, lasting, *words = sys.argv[1:]
failing = emulator.failing(name, status=int(status), lasting=lasting == "True")
failing.__enter__()  # and it is never left, as a card's fault lasts until the process ends
main(words)
"""


@pytest.mark.parametrize(
    ("name", "status", "lasting", "exit_status", "said"),
    [
        ("graphInstantiate", OUT_OF_MEMORY, False, 0, "going on without graphs"),
        ("graphLaunch", LAUNCH_FAILURE, True, 2, "Error: the GPU failed: cudaErrorLaunchFailure"),
    ],
    ids=["no room for a graph", "a lasting fault"],
)
def test_the_command_says_what_failed_with_no_traceback(name, status, lasting, exit_status, said, tmp_path):
    (tmp_path / "book.txt").write_bytes(BOOK)
    words = ["train", tmp_path / "book.txt", *flags(GROUPED | {"device": "cuda", "out": tmp_path / "run"})]
    command = [sys.executable, "-c", COMMAND, name, str(status), str(lasting), *words]
    done = subprocess.run(command, capture_output=True, text=True)
    assert "Traceback" not in done.stderr
    assert (done.returncode, done.stderr.count(said)) == (exit_status, 1), done.stderr


def test_a_fault_that_a_program_s_own_cupy_call_meets_is_still_shown():
    program = """
from tests import emulator
emulator.install()
import contextlib, cupy, gpudrop as gd

x, failing = gd.tensor([1.0], device="cuda"), emulator.failing("memcpyAsync", status=719, lasting=True)
failing.__enter__()
with contextlib.suppress(gd.DeviceError):
    x.numpy()
cupy.cuda.runtime.deviceSynchronize()
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert (done.returncode, done.stderr.count("CUDARuntimeError: cudaErrorLaunchFailure")) == (1, 1)
