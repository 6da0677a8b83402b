"""CuPy's errors as gpudrop's own. Every call that reaches CUDA is made within `as_ours`."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from types import TracebackType
from typing import Any

from gpudrop.base.errors import DeviceError, OutOfMemoryError

_OUT_OF_MEMORY = 2  # the status in the runtime and in the driver


@contextmanager
def as_ours(cupy: Any, card: str) -> Iterator[None]:
    """A kernel's fault surfaces in any later call."""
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
