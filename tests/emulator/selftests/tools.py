"""What the emulator's tests share."""

import contextlib
import ctypes
import functools

import cupy
import numpy as np
import pytest
from cuda import pathfinder
from cupy.cuda import runtime
from cupy_backends.cuda.libs import nvrtc
from ml_dtypes import bfloat16

from tests import emulator
from tests.emulator import cache


def compile_cubin(source, card="sm_86", options=()):
    """Returns the path of a cubin, compiled the way gpudrop compiles its kernels."""
    options = (f"--gpu-architecture={card}", "--fmad=false", "-std=c++17", *options)
    key = cache.digest(repr((source, options, nvrtc.getVersion())).encode())
    path = cache.folder("selftests") / f"{key}.cubin"
    if not path.exists():
        program = nvrtc.createProgram(source, "test.cu", (), ())
        try:
            nvrtc.compileProgram(program, options)
            cache.write_atomically(path, nvrtc.getCUBIN(program) + b"\0")
        except nvrtc.NVRTCError:
            pytest.fail(nvrtc.getProgramLog(program))
        finally:
            nvrtc.destroyProgram(program)
    return path


def kernel(parameters, body, *, before="", bounds="", card="sm_86"):
    """The kernel `subject`, in whose body `t` is the thread's index and `i` its index in the grid."""
    source = f"""{before}
    extern "C" __global__ void {bounds} subject({parameters}) {{
      int t = threadIdx.x; long long i = (long long)blockIdx.x * blockDim.x + t;
      {body}
    }}"""
    return cupy.RawModule(path=str(compile_cubin(source, card))).get_function("subject")


def filled(count, value=0, dtype=np.float32):
    return cupy.asarray(np.full(count, value, dtype))


def scale_and_add(y, stream, scale, addend):
    with stream:
        kernel("float* y, float a, float b", "y[t] = y[t] * a + b;")(
            (1,), (y.size,), (y, np.float32(scale), np.float32(addend))
        )


def pinned(value, count=4):
    host = np.frombuffer(cupy.cuda.alloc_pinned_memory(4 * count), np.float32, count)
    host[:] = value
    return host


def upload(y, host, stream):
    runtime.memcpyAsync(y.data.ptr, host.ctypes.data, y.nbytes, runtime.memcpyHostToDevice, stream.ptr)


def download(host, y, stream):
    runtime.memcpyAsync(host.ctypes.data, y.data.ptr, y.nbytes, runtime.memcpyDeviceToHost, stream.ptr)


@contextlib.contextmanager
def faults(kind, match=None):
    """Expects a fault of this kind, from the block or from the work that it queues."""
    with pytest.raises(emulator.EmulatorError, match=match) as caught:  # noqa: PT012
        yield caught
        emulator.settle()
    assert caught.value.kind == kind, caught.value


def assert_same_bits(actual, expected):
    """Any NaN equals any other."""
    assert actual.dtype == expected.dtype
    bits = f"u{actual.itemsize}"
    agree = (actual.view(bits) == expected.view(bits)) | ((actual != actual) & (expected != expected))
    assert agree.all(), f"{actual[~agree][:5]} != {expected[~agree][:5]} at {np.flatnonzero(~agree)[:5]}"


class Cublas:
    """A handle, reached the way gpudrop reaches it. Calls return cuBLAS's status."""

    TYPES = ((np.float32, 0), (np.float64, 1), (np.float16, 2), (bfloat16, 14), (np.int8, 3), (np.int32, 10))

    def __init__(self):
        self.library = ctypes.CDLL(pathfinder.load_nvidia_dynamic_lib("cublas").abs_path)
        self.handle = ctypes.c_void_p()
        assert self.library.cublasCreate_v2(ctypes.byref(self.handle)) == 0

    def __getattr__(self, name):
        return functools.partial(self.library[f"cublas{name}"], self.handle)

    def gemm(self, a, b, c, /, *, transa=0, transb=0, alpha=1.0, beta=0.0, **changes):
        """Takes Fortran-ordered arrays, or views of them. A third axis is a batch. `changes` overrides by name."""
        kinds = {"float64": (ctypes.c_double, 70), "int32": (lambda value: ctypes.c_int(int(value)), 72)}
        scalar, compute = kinds.get(c.dtype.name, (ctypes.c_float, 68))
        arguments = {"transa": transa, "transb": transb, "m": c.shape[0], "n": c.shape[1]}
        arguments |= {"k": a.shape[0 if transa else 1], "alpha": ctypes.byref(scalar(alpha))}
        arguments |= self._matrix("a", a) | self._matrix("b", b) | {"beta": ctypes.byref(scalar(beta))}
        arguments |= self._matrix("c", c) | ({"count": c.shape[2]} if c.ndim == 3 else {})
        arguments |= {"compute": compute, "algo": -1}
        return (self.GemmStridedBatchedEx if c.ndim == 3 else self.GemmEx)(*(arguments | changes).values())

    def _matrix(self, name, array):
        return {
            name: ctypes.c_void_p(array.data.ptr),
            f"{name}_type": dict(self.TYPES)[array.dtype.type],
            f"ld{name}": max(array.strides[1] // array.itemsize, array.shape[0]),
        } | {f"{name}_step": ctypes.c_longlong(step // array.itemsize) for step in array.strides[2:]}
