"""Making tensors: from host values, from another library's memory, and from a generator."""

import math
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from gpudrop.autograd.parameter import Parameter, Store
from gpudrop.autograd.tensor import Tensor, as_numbers
from gpudrop.backend import dtypes
from gpudrop.backend.array import Shape
from gpudrop.backend.base import Backend
from gpudrop.backend.dtypes import HostArray
from gpudrop.backend.select import select
from gpudrop.base import checks
from gpudrop.base.errors import InputError
from gpudrop.base.rng import Generator

_DLPACK_DEVICES = {1: "cpu", 2: "cuda"}


def tensor(
    values: ArrayLike | Tensor,
    *,
    dtype: str | None = None,
    device: str | Backend = "auto",
    requires_grad: bool = False,
) -> Tensor:
    """A copy of `values` on a device. With `requires_grad`, it is a parameter.

    The dtype defaults to that of a float array, and to float32 for anything else.
    """
    host = as_numbers(values)
    if dtype is None:
        typed = isinstance(values, np.ndarray | np.generic | Tensor) and host.dtype.name in dtypes.FLOATS
        dtype = host.dtype.name if typed else "float32"
    backend = select(device)
    element = backend.dtype(dtype)
    if not requires_grad:
        return Tensor(backend.upload(host.astype(element)))
    parameter = Parameter(Store(backend, element, host.size), 0, host.shape, dtype=element)
    parameter.assign(host)
    return parameter


def from_dlpack(foreign: Any) -> Tensor:
    """An untracked tensor over the memory of a NumPy, CuPy or other DLPack array, with no copy."""
    if not hasattr(foreign, "__dlpack_device__"):
        raise InputError(f"from_dlpack takes an array, not a {type(foreign).__name__}; see gpudrop.tensor")
    kind, _ = foreign.__dlpack_device__()
    if kind not in _DLPACK_DEVICES:
        raise InputError(f"from_dlpack takes host or CUDA memory, not DLPack device type {kind}")
    backend = select(_DLPACK_DEVICES[kind])
    array = backend.borrow(foreign)
    if array.dtype != backend.dtype(array.dtype):
        raise InputError(f"from_dlpack takes floats in this machine's byte order, not {array.dtype.str}")
    return Tensor(array)


def xavier(
    shape: Shape, generator: Generator, *, dtype: str = "float32", device: str | Backend = "auto"
) -> Tensor:
    """A parameter `[in, out]`, uniform within `sqrt(6 / (in + out))`."""
    return _drawn(shape, generator, sum(_matrix(shape)), dtype, device)


def he(
    shape: Shape, generator: Generator, *, dtype: str = "float32", device: str | Backend = "auto"
) -> Tensor:
    """A parameter `[in, out]`, uniform within `sqrt(6 / in)`."""
    return _drawn(shape, generator, _matrix(shape)[0], dtype, device)


def uniform_weights(shape: Shape, generator: Generator, fan: int) -> HostArray:
    """Drawn on the host in float64, so that they are the same on every device."""
    return ((2 * generator.uniform(math.prod(shape)) - 1) * math.sqrt(6 / fan)).reshape(shape)


def _drawn(shape: Shape, generator: Generator, fan: int, dtype: str, device: str | Backend) -> Tensor:
    checks.instance("the generator", generator, Generator)
    backend = select(device)
    backend.dtype(dtype)  # a refusal must come before the generator moves
    return tensor(uniform_weights(shape, generator, fan), dtype=dtype, device=backend, requires_grad=True)


def _matrix(shape: Shape) -> Shape:
    if not isinstance(shape, tuple | list) or len(shape) != 2:
        raise InputError(f"the shape of a weight matrix is (in, out), not {shape!r}")
    return tuple(checks.whole("each side of a weight matrix", side) for side in shape)
