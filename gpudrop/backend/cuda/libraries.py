"""The only module that imports CuPy. It does so on first use, as most of gpudrop needs none of it."""

import sys
import warnings
from importlib.metadata import packages_distributions
from typing import Any

from gpudrop.backend.cuda.driver import NO_DRIVER, driver_loads, what_to_install
from gpudrop.errors import DeviceError

_FIRST_CUPY = 14


def cupy_for_a_card() -> Any:
    """Importing CuPy takes a second and 250 MB, which a machine with no driver is spared."""
    if "cupy" not in sys.modules and not driver_loads():
        raise DeviceError(NO_DRIVER)
    return cupy()


def cupy() -> Any:
    try:
        import cupy
    except ImportError as error:
        cause = "is not installed" if error.name == "cupy" else f"does not load ({str(error).strip()})"
        raise DeviceError(f"CuPy {cause}; {what_to_install()}") from None
    if int(cupy.__version__.partition(".")[0]) < _FIRST_CUPY:
        build = packages_distributions().get("cupy", ["cupy"])[0]  # a second build would overwrite its files
        raise DeviceError(
            f"CuPy {cupy.__version__} is too old; run `pip install --upgrade '{build}>={_FIRST_CUPY}'`"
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
    from cuda import pathfinder

    try:
        return str(pathfinder.load_nvidia_dynamic_lib("cublas").abs_path)
    except (RuntimeError, OSError) as error:
        raise DeviceError(f"cuBLAS does not load ({error}); {what_to_install()}") from None


def nccl() -> Any:
    major = cupy().cuda.runtime.runtimeGetVersion() // 1000
    with warnings.catch_warnings(action="ignore"):  # CuPy's own advice is for another way of installing
        from cupy.cuda import nccl

    if not nccl.available:
        raise DeviceError(
            f"several GPUs need NCCL, which does not load; from gpudrop's folder run `pip install '.[nccl{major}]'`"
        )
    return nccl
