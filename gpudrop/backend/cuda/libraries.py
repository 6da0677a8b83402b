"""The only module that imports CuPy. It does so on first use, as most of gpudrop needs none of it."""

import ctypes
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from importlib.metadata import packages_distributions
from types import TracebackType
from typing import Any

from gpudrop.backend.cuda import wheels
from gpudrop.backend.cuda.driver import FIRST_ARCH, NO_DRIVER, driver_loads, what_to_install
from gpudrop.base.errors import DeviceError, OutOfMemoryError

_FIRST_CUPY = 14

_OUT_OF_MEMORY = 2  # the status in the runtime and in the driver


def cupy_for_a_card() -> Any:
    """Importing CuPy takes a second and 250 MB, which a machine with no driver is spared."""
    if "cupy" not in sys.modules and not driver_loads():
        raise DeviceError(NO_DRIVER)
    return cupy()


def cupy() -> Any:
    try:
        _settle_libraries()
        import cupy
    except ImportError as error:
        cause = "is not installed" if error.name == "cupy" else f"does not load ({str(error).strip()})"
        raise DeviceError(f"CuPy {cause}; {what_to_install()}") from None
    if int(cupy.__version__.partition(".")[0]) < _FIRST_CUPY:
        build = packages_distributions().get("cupy", ["cupy"])[0]  # a second build would overwrite its files
        raise DeviceError(
            f'CuPy {cupy.__version__} is too old; run `pip install --upgrade "{build}>={_FIRST_CUPY}"`'
        )
    return cupy


def nvrtc() -> Any:
    cupy()
    from cupy_backends.cuda.libs import nvrtc

    try:
        nvrtc.getVersion()
    except (RuntimeError, OSError) as error:
        raise DeviceError(
            f"NVRTC, the CUDA compiler library, does not load ({error}); {what_to_install()}"
        ) from None
    return nvrtc


def cublas_path() -> str:
    cupy()
    try:
        return _path("cublas")
    except (RuntimeError, OSError) as error:
        raise DeviceError(f"cuBLAS does not load ({error}); {what_to_install()}") from None


def check_they_suit_the_card() -> None:
    """NVRTC and cuBLAS may be another CUDA's than CuPy's. That does no harm if the driver and the card run it."""
    cublas = ctypes.c_int()
    ctypes.CDLL(cublas_path()).cublasGetVersion_v2(None, ctypes.byref(cublas))
    for name, major in (("NVRTC", nvrtc().getVersion()[0]), ("cuBLAS", cublas.value // 10_000)):
        if _too_new(major):
            fix = (
                "another package loaded it first, so call `gpudrop.doctor()` before importing PyTorch or CuPy"
            )
            if not wheels.has_libraries(_built_for()):
                fix = what_to_install()
            raise DeviceError(f"{name} is CUDA {major}'s, which is too new for this driver or card; {fix}")


def nccl() -> Any:
    major = _built_for()
    with warnings.catch_warnings(action="ignore"):  # CuPy's own advice is for another way of installing
        from cupy.cuda import nccl

    if not nccl.available:
        raise DeviceError(
            f'several GPUs need NCCL, which does not load; from gpudrop\'s folder run `pip install ".[nccl{major}]"`'
        )
    with as_ours(cupy(), "GPU"):
        found = wheels.nccl_major(_path("nccl"))
        too_new = found is not None and _too_new(found)
    if too_new:
        raise DeviceError(
            f"NCCL is CUDA {found}'s, which is too new for this driver or card, as its wheel overwrote CUDA "
            f"{major}'s; run `pip install --force-reinstall --no-deps nvidia-nccl-cu{major}`"
        )
    return nccl


def _path(name: str) -> str:
    """Of a library, as CuPy finds it. The first answer stands for the life of the process."""
    from cuda import pathfinder

    return str(pathfinder.load_nvidia_dynamic_lib(name).abs_path)


@cache
def _settle_libraries() -> None:
    """Before CuPy is imported, which loads some of them, and so that a later `import torch` changes nothing."""
    if major := wheels.cupy_major():
        wheels.load_libraries(major)
        for name in ("nvrtc", "cublas"):
            with suppress(RuntimeError, OSError):  # their first use says what is missing
                _path(name)


def _built_for() -> int:
    return int(cupy().cuda.driver.get_build_version()) // 1000


def _too_new(major: int) -> bool:
    """Whether a later CUDA than CuPy's is beyond the driver or the current card."""
    cuda = cupy().cuda
    return major > _built_for() and (
        major > cuda.runtime.driverGetVersion() // 1000
        or int(cuda.Device().compute_capability) < FIRST_ARCH.get(major, 0)
    )


@contextmanager
def as_ours(cupy: Any, card: str) -> Iterator[None]:
    """CuPy's errors as ours. Every call that reaches CUDA is made within it, as a kernel's fault surfaces in any."""
    cuda = cupy.cuda
    try:
        yield
    except cuda.memory.OutOfMemoryError as error:
        raise OutOfMemoryError(f"the {card} is out of memory ({error})") from error
    except (cuda.runtime.CUDARuntimeError, cuda.driver.CUDADriverError) as error:
        if error.status == _OUT_OF_MEMORY:
            raise OutOfMemoryError(f"the {card} is out of memory ({error})") from error
        _hush_echoes((cuda.runtime.CUDARuntimeError, cuda.driver.CUDADriverError), error.status)
        raise DeviceError(f"the GPU failed: {error}; `gpudrop doctor` checks the kernels") from error
    except (cuda.compiler.CompileException, cuda.nvrtc.NVRTCError) as error:
        raise DeviceError(f"NVRTC cannot compile a kernel: {str(error).strip()}") from error


@cache
def _hush_echoes(kinds: tuple[type[Exception], ...], status: int) -> None:
    """After a kernel's fault, all that CuPy frees fails in the same way, and each would print two tracebacks.

    The hooks use no global name, as they are still called while Python takes the modules apart.
    """
    uncaught, unraisable = sys.excepthook, sys.unraisablehook

    def is_echo(error: Any) -> bool:
        return type(error) in kinds and error.status == status

    def on_uncaught(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        # Cython reports a finalizer's error here too. One that ends the program has come up through its first frame.
        outermost = trace and trace.tb_frame.f_globals.get("__name__")
        if outermost in ("__main__", "runpy") or not is_echo(error):
            uncaught(kind, error, trace)

    def on_unraisable(report: Any) -> None:
        if not is_echo(report.exc_value):
            unraisable(report)

    sys.excepthook, sys.unraisablehook = on_uncaught, on_unraisable
