"""What a user is told when the card, its driver or a library fails, and the transfers' ordering."""

import gc
import subprocess
import sys

import numpy as np
import pytest

import gpudrop as gd
from gpudrop.backend import ops
from gpudrop.backend.array import Array
from gpudrop.backend.cuda import libraries, wheels
from gpudrop.backend.cuda.device import Kernel
from gpudrop.backend.cuda.driver import what_to_install
from gpudrop.backend.cuda.gpu import Gpu
from gpudrop.backend.dtypes import FLOAT32
from gpudrop.backend.select import select
from tests import emulator
from tests.strictness import card

INSUFFICIENT_DRIVER, NO_DEVICE, ILLEGAL_ADDRESS = 35, 100, 700


@pytest.fixture
def backend():
    return select("cuda")


@pytest.fixture
def nvidia_smi(tmp_path, monkeypatch):
    def install(answer):
        program = tmp_path / "nvidia-smi"
        program.write_text(f"#!/bin/sh\necho '{answer}'\n")
        program.chmod(0o755)
        monkeypatch.setenv("PATH", str(tmp_path))

    return install


def failing_with(status):
    def fail(*_):
        raise libraries.cupy().cuda.runtime.CUDARuntimeError(status)

    return fail


@pytest.mark.parametrize("pooled", [True, False])
def test_a_full_card_says_what_to_do_and_goes_on_working(backend, pooled):
    with pytest.raises(
        gd.OutOfMemoryError, match=r"no room for 17,592,186,044,416 more bytes .* smaller batch"
    ):
        backend.allocate(2**44, pooled=pooled)
    assert backend.upload(np.arange(3.0)).read().tolist() == [0, 1, 2]


@pytest.mark.emulated
def test_memory_held_only_by_a_cycle_is_freed_before_giving_up(backend):
    with emulator.memory_limit(emulator.stats.live_bytes + 3 * 2**32):
        gc.disable()
        try:
            cycle = [backend.allocate(2**33, pooled=False)]
            cycle.append(cycle)
            del cycle
            assert backend.allocate(2**33, pooled=False).ptr
        finally:
            gc.enable()


@pytest.mark.parametrize("make", ["empty", "reserve"])
def test_arrays_of_no_bytes_pass_through_every_call(backend, make):
    x, y = (getattr(backend, make)((0, 4), FLOAT32) for _ in range(2))
    ops.unary(x, y, "relu")
    assert backend.adopt(backend.share(y.copy())).read().shape == (0, 4)


def test_uploads_in_flight_keep_their_own_values(backend):
    values, arrays = np.zeros(100), []
    for step in range(20):
        values[:] = step
        arrays.append(backend.upload(values))
    assert [set(array.read()) for array in arrays] == [{step} for step in range(20)]


def test_a_fault_that_surfaces_in_a_copy_is_a_device_error(backend, monkeypatch):
    array = backend.zeros((1,), FLOAT32)
    monkeypatch.setattr(backend.gpu.cupy.cuda.runtime, "memcpyAsync", failing_with(ILLEGAL_ADDRESS))
    with pytest.raises(gd.DeviceError, match=r"cudaErrorIllegalAddress.*gpudrop doctor"):
        array.read()


def test_arguments_that_cupy_would_garble_are_refused(backend):
    x, kernel = backend.zeros((1, 1), FLOAT32), Kernel("transpose", "transpose<float>")
    for arguments in [(x, x, 1), (x, x, 1, 1.0), (x, x, x, 1)]:
        with pytest.raises(TypeError):
            backend.gpu.launch(kernel, 1, 32, *arguments)
    with pytest.raises(OverflowError):
        backend.gpu.launch(kernel, 1, 32, x, x, 1, 2**31)
    with pytest.raises(gd.DeviceError, match="no card can launch"):
        backend.gpu.launch(kernel, (1, 65_536), 32, x, x, 1, 1)


def test_a_side_too_long_for_cublas_is_refused(backend):
    one = backend.zeros((1, 1), FLOAT32)
    tall = Array(backend, one.memory, 0, (2**32 + 1, 1), FLOAT32)
    with pytest.raises(gd.DeviceError, match="a side of 4,294,967,297"):
        ops.matmul(tall, one, tall)


@pytest.mark.parametrize(
    ("driver", "status", "message"),
    [
        (0, INSUFFICIENT_DRIVER, "no NVIDIA driver was found"),
        (12040, INSUFFICIENT_DRIVER, r'stops at CUDA 12\.4.*pip install "\.\[cuda12\]"'),
        (13000, NO_DEVICE, "cudaErrorNoDevice.*CUDA_VISIBLE_DEVICES"),
    ],
)
def test_cuda_that_does_not_start_is_explained(driver, status, message, nvidia_smi, monkeypatch):
    runtime = libraries.cupy().cuda.runtime
    nvidia_smi("550.54.15, Tesla T4, 7.5")
    monkeypatch.setattr(runtime, "getDeviceCount", failing_with(status))
    monkeypatch.setattr(runtime, "driverGetVersion", lambda: driver)
    with pytest.raises(gd.DeviceError, match=message):
        Gpu()


def test_missing_cupy_comes_with_the_command_that_installs_it(nvidia_smi, monkeypatch):
    nvidia_smi("580.65.06, NVIDIA GeForce RTX 3060, 8.6")
    monkeypatch.setitem(sys.modules, "cupy", None)
    with pytest.raises(gd.DeviceError, match=r'CuPy is not installed.*pip install "\.\[cuda13\]"`$'):
        Gpu()


def test_an_old_cupy_is_to_be_upgraded_and_not_joined_by_another_build(monkeypatch):
    monkeypatch.setattr(libraries.cupy(), "__version__", "13.6.0")
    with pytest.raises(gd.DeviceError, match=r'13\.6\.0 is too old.*--upgrade "cupy-cuda1\dx>=14"`$'):
        Gpu()


@pytest.fixture
def cupy_for_cuda_12(nvidia_smi, monkeypatch):
    """CUDA 13's libraries are loaded, as after `import torch`. Gives the call that sets the driver's CUDA."""
    cuda = libraries.cupy().cuda
    monkeypatch.setattr(cuda.driver, "get_build_version", lambda: 12090)
    nvidia_smi("550.54.15, Tesla T4, 7.5")
    return lambda version: monkeypatch.setattr(cuda.runtime, "driverGetVersion", lambda: version)


@pytest.mark.emulated
@pytest.mark.parametrize(
    ("installed", "fix"), [(True, "before importing PyTorch"), (False, r'pip install "\.\[cuda12\]"')]
)
def test_libraries_beyond_the_driver_are_refused_and_no_installed_one_is_asked_for(
    installed, fix, cupy_for_cuda_12, monkeypatch
):
    cupy_for_cuda_12(12040)
    monkeypatch.setattr(wheels, "has_libraries", lambda major: installed and major == 12)
    with pytest.raises(gd.DeviceError, match=f"NVRTC is CUDA 13's, which is too new.*{fix}"):
        Gpu()


@pytest.mark.emulated
def test_another_cudas_libraries_are_used_if_the_driver_and_the_card_run_them(cupy_for_cuda_12, monkeypatch):
    cupy_for_cuda_12(13000)
    assert Gpu().cublas.version // 10_000 == 13
    monkeypatch.setitem(libraries.FIRST_ARCH, 13, 100)
    with pytest.raises(gd.DeviceError, match="too new for this driver or card"):
        Gpu()


@pytest.mark.emulated
def test_an_nccl_that_the_other_cudas_wheel_overwrote_is_to_be_reinstalled(
    cupy_for_cuda_12, tmp_path, monkeypatch
):
    library, find = tmp_path / "libnccl.so.2", libraries._path
    for major in (12, 13):
        (record := tmp_path / f"nvidia_nccl_cu{major}-2.28.dist-info" / "RECORD").parent.mkdir()
        record.write_text(f"{library.name},,{major}\n")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(libraries, "_path", lambda name: str(library) if name == "nccl" else find(name))
    cupy_for_cuda_12(12040)
    library.write_bytes(bytes(12))
    assert libraries.nccl().available
    library.write_bytes(bytes(13))
    with pytest.raises(
        gd.DeviceError, match=r"NCCL is CUDA 13's.*--force-reinstall --no-deps nvidia-nccl-cu12"
    ):
        libraries.nccl()


@pytest.mark.emulated
@pytest.mark.parametrize("newest", [120, 121])
def test_sm_121_computes_whether_or_not_nvrtc_knows_it(newest, monkeypatch):
    monkeypatch.setattr(libraries.nvrtc(), "getSupportedArchs", lambda: (90, newest))
    with card("sm_121") as backend:
        assert gd.relu(gd.tensor([-1.0, 2.0], device=backend, dtype="float32")).numpy().tolist() == [0, 2]


@pytest.mark.emulated
def test_sm_121_with_an_old_nvrtc_is_sent_to_the_extra_that_compiles_for_it(nvidia_smi, monkeypatch):
    nvidia_smi("580.95.05, NVIDIA GB10, 12.1")
    monkeypatch.setattr(libraries.nvrtc(), "getSupportedArchs", lambda: (75, 90))
    with emulator.imitating("sm_121"), pytest.raises(gd.DeviceError, match=r'sm_121.*install "\.\[cuda13\]"'):
        Gpu()


@pytest.mark.parametrize(
    ("answer", "fix"),
    [
        ("580.65.06, Tesla T4, 7.5", 'and then `pip install ".[cuda13]"`'),
        ("581.15, NVIDIA GeForce RTX 5070, 12.0", 'and then `pip install ".[cuda13]"`'),
        ("580.65.06, NVIDIA GeForce GTX 1080, 6.1", 'and then `pip install ".[cuda12]"`'),
        ("550.54.15, Tesla T4, 7.5", 'and then `pip install ".[cuda12]"`'),
        ("515.43.04, Tesla T4, 7.5", "update the NVIDIA driver from 515.43.04 to 525"),
        ("550.54.15, NVIDIA GeForce GTX 970, 5.2", "use `--device cpu`"),
        ("No devices were found", "if the driver is older than 580"),
    ],
)
def test_the_fix_suits_the_driver_and_the_card(answer, fix, nvidia_smi):
    nvidia_smi(answer)
    assert fix in what_to_install()


def test_a_machine_with_no_driver_is_told_so_and_never_imports_cupy():
    program = """
import ctypes, sys
import gpudrop as gd
from gpudrop.backend.select import why_no_cuda

def missing(name):
    raise OSError(name)

ctypes.CDLL = missing
print(why_no_cuda(), "cupy" in sys.modules)
"""
    said = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout
    assert (
        said == "no NVIDIA driver was found; if this machine has an NVIDIA card, install its driver False\n"
    )
