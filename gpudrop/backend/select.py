"""Turns a user's `device` argument into a backend."""

from functools import cache

from gpudrop.backend.base import Backend, default
from gpudrop.backend.cpu.backend import CpuBackend
from gpudrop.backend.cuda.backend import CudaBackend
from gpudrop.backend.cuda.gpu import Gpu
from gpudrop.base import checks
from gpudrop.base.errors import DeviceError

DEVICES = ("auto", "cuda", "cpu")


def select(device: str | Backend) -> Backend:
    """The backend for "cpu", for "cuda" (which never falls back) or for "auto"."""
    if isinstance(device, Backend):
        return device
    checks.one_of("device", device, DEVICES)
    if (current := default.get()) is not None and device in ("auto", current.name):
        return current
    if device == "auto":
        device = "cpu" if why_no_cuda() else "cuda"
    return real_backend(device)


def real_backend(name: str) -> Backend:
    return _cpu() if name == "cpu" else _cuda()


def why_no_cuda() -> str | None:
    """What keeps CUDA from being used and how to mend it, or None if it works."""
    try:
        _cuda()
    except DeviceError as error:
        return str(error)
    return None


@cache
def _cpu() -> Backend:
    return CpuBackend()


@cache
def _cuda() -> Backend:
    return CudaBackend(Gpu())
