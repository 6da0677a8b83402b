"""Users' own kernels, launched as our ops are: on our stream and arrays, and so run dry and captured with them."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from gpudrop.autograd.arithmetic import alike
from gpudrop.autograd.tensor import Tensor
from gpudrop.backend.array import Shape
from gpudrop.backend.cuda.device import Geometry
from gpudrop.backend.dispatch import runner
from gpudrop.backend.table import Op
from gpudrop.base import checks
from gpudrop.base.errors import InputError

_MOST_THREADS = 1024

# It is not in the table, since it has no formula to be checked against. Each backend has it in its `backend.py`.
_run = runner(Op("launch", "backend", ("kernel", "outputs", "geometry"), writes=(), updates=()))


class _Output(Tensor):
    """The one kind of tensor that a kernel may write."""


def empty_like(x: Tensor, shape: int | Sequence[int] | None = None, dtype: str | None = None) -> Tensor:
    """An unwritten, untracked tensor on the device of `x`, for `launch` to fill."""
    alike("empty_like", x)
    sides = x.shape if shape is None else _sides("the shape", shape, least=0)
    return _Output(x.backend.empty(sides, x.element if dtype is None else x.backend.dtype(dtype)))


def launch(
    kernel: Any,
    *arguments: Tensor | np.generic | None,
    grid: int | Sequence[int] | None = None,
    block: int | Sequence[int] | None = None,
    shared_mem: int = 0,
) -> None:
    """Start a `cupy.RawKernel`, or on the CPU call a function of NumPy arrays. It records no gradient.

    Tensors become pointers or arrays, and only those from `empty_like` may be written.
    """
    for index, value in enumerate(arguments):
        if not isinstance(value, Tensor | np.number | np.bool_ | None):
            # CuPy would pass 64 bits of a Python number, whatever the kernel's parameter has.
            raise InputError(
                f"launch: argument {index} has type {type(value).__name__}, but a kernel takes tensors, None, and "
                "numbers with the type of its parameter, such as np.int32(n) for an int and np.float32(x) for a float"
            )
    backends = {value.backend for value in arguments if isinstance(value, Tensor)}
    if len(backends) != 1:
        raise InputError("launch: needs tensors among its arguments, all on one device")
    (backend,), geometry = backends, None
    is_raw = any(kind.__name__ == "RawKernel" for kind in type(kernel).__mro__)  # without importing CuPy
    if is_raw != (backend.name == "cuda") or not callable(kernel):
        wanted = "a cupy.RawKernel" if backend.name == "cuda" else "a function of NumPy arrays"
        raise InputError(f"launch: on {backend.name} the kernel is {wanted}, not a {type(kernel).__name__}")
    if is_raw:
        geometry = _geometry(grid, block, shared_mem)
    else:
        # The dry run never calls it, so its tensors have no place in an arena.
        kernel = backend.using(None)(kernel)
    named = {f"argument {index}": value for index, value in enumerate(arguments)}
    outputs = {name for name, value in named.items() if isinstance(value, _Output)}
    given = {name: value.data if isinstance(value, Tensor) else value for name, value in named.items()}
    _run(backend, {"kernel": kernel, "outputs": outputs, "geometry": geometry, **given})


def _geometry(grid: object, block: object, shared_mem: object) -> Geometry:
    blocks, threads = _sides("the grid", grid, least=0), _sides("the block", block, least=1)
    if not (1 <= len(blocks) <= 3 and 1 <= len(threads) <= 3) or math.prod(threads) > _MOST_THREADS:
        raise InputError(
            f"launch: a grid and a block have 1 to 3 sides, and a block at most {_MOST_THREADS:,} threads, "
            f"unlike {blocks} and {threads}"
        )
    return Geometry(blocks, threads, checks.whole("shared_mem", shared_mem, least=0))


def _sides(name: str, given: object, *, least: int) -> Shape:
    sides = given if isinstance(given, tuple | list) else (given,)
    return tuple(checks.whole(f"each side of {name}", side, least=least) for side in sides)
