"""Puts the emulator underneath an unmodified CuPy. Everything that rests on CuPy's internals is here.

CuPy links the CUDA runtime statically, so no library can be swapped. But its Cython modules find each
other's functions, at import, through capsules in `__pyx_capi__`, and those can be pointed elsewhere.
"""

import contextlib
import ctypes
import dataclasses
import functools
import gc
import inspect
import os
import sys
from typing import NamedTuple

import numpy as np
from cuda import pathfinder

from . import cache, cubins
from .cuda_api import Driver, Runtime, connect_cublas
from .failures import TAKE_EFFECT_ANYWAY
from .library import library
from .nccl.api import Nccl

_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_set_capsule = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.c_void_p)(
    ("PyCapsule_SetPointer", ctypes.pythonapi)
)
_kept_alive = []


class Argument(NamedTuple):
    """What is known of one argument of a RawKernel."""

    size: int | None = None  # of the value that is passed
    extent: tuple[int, int] | None = None  # of an array: its lowest address, and how many bytes it spans


def attach(gpu):
    """Returns a function from a stream of CuPy's, or its current one, to the emulator's; and the NCCL stand-in."""
    if "cupy" in sys.modules:
        raise RuntimeError("the emulator must be installed before cupy is imported")
    cache.separate_from_real_runs()
    os.environ["CUPY_COMPILE_WITH_PTX"] = "1"  # CuPy's own kernels have no use for a cubin here
    os.environ["CUPY_ACCELERATORS"] = ""  # CUB's kernels come precompiled

    from cupy_backends.cuda.api import driver as driver_module
    from cupy_backends.cuda.api import runtime as runtime_module

    runtime = Runtime(gpu, runtime_module)
    driver = Driver(gpu, driver_module, runtime.stream_of)
    _replace_functions(runtime_module, runtime, gpu)
    _replace_functions(driver_module, driver, gpu)
    _kept_alive.append(connect_cublas(gpu, runtime.stream_of))
    nccl = Nccl(gpu, runtime.stream_of)
    _redirect_libraries(nccl)

    import cupy

    def current_stream(stream=None):
        return runtime.stream_of((stream or cupy.cuda.get_current_stream()).ptr)

    _keep_ptx_with_cubins()
    _watch_raw_kernels(cupy, driver)
    _watch_the_pool(cupy, gpu, current_stream)
    # CuPy would remember the first card's answer for good.
    _set_class_attribute(cupy.cuda.Device, "compute_capability", property(lambda _: str(gpu.card.capability)))
    return current_stream, nccl


def forget_the_card():
    """Drops what CuPy has worked out about the card, and the modules that it has loaded for it."""
    sys.modules["cupy"].clear_memo()


def _replace_functions(module, replacement, gpu):
    for name, capsule in module.__pyx_capi__.items():
        if method := getattr(replacement, name, None):
            result, _, parameters = _capsule_name(capsule).decode().rstrip(")").partition("(")
            required = sum(p.default is p.empty for p in inspect.signature(method).parameters.values())
            method = _fallible(method, replacement, gpu)
            adapter = _adapter(method, [_decoder(text) for text in parameters.split(", ")[:required]])
            code = (
                b"P"
                if "*" in result
                else {"int": b"i", "unsigned int": b"i", "float": b"f"}.get(result.strip(), b"q")
            )
            _set_capsule(capsule, library().trampoline(adapter, code))
            setattr(module, name, method)


def _fallible(method, replacement, gpu):
    name = method.__name__

    @functools.wraps(method)
    def call(*arguments, **keywords):
        status = gpu.status_of(name)
        if not status:
            return method(*arguments, **keywords)
        if name in TAKE_EFFECT_ANYWAY:
            with contextlib.suppress(RuntimeError):
                method(*arguments, **keywords)
        raise replacement.error(status)

    return call


def _decoder(c_type):
    """Gives the function that gets an argument of this type from a machine word."""
    if c_type == "PyObject *":
        return lambda word: ctypes.cast(word, ctypes.py_object).value
    types = {"intptr_t": ctypes.c_int64, "size_t": ctypes.c_uint64, "unsigned int": ctypes.c_uint32}
    narrow = types.get(c_type, ctypes.c_int32)
    return lambda word: narrow(word).value


def _adapter(method, decoders):
    return lambda *words: method(*[decode(word) for decode, word in zip(decoders, words, strict=False)])


def _set_class_attribute(extension_type, name, value):
    (attributes,) = gc.get_referents(extension_type.__dict__)  # setattr refuses an extension type
    attributes[name] = value
    ctypes.pythonapi.PyType_Modified(ctypes.py_object(extension_type))


def _redirect_libraries(nccl):
    load = pathfinder.load_nvidia_dynamic_lib

    @functools.wraps(load)
    def load_or_stand_in(name):
        if name not in ("cublas", "nccl"):
            return load(name)
        stand_in = nccl.library if name == "nccl" else ctypes.CDLL(str(library().path))
        return dataclasses.replace(load("nvrtc"), abs_path=stand_in._name, _handle_uint=stand_in._handle)

    pathfinder.load_nvidia_dynamic_lib = load_or_stand_in


def _keep_ptx_with_cubins():
    from cupy_backends.cuda.libs import nvrtc

    get_cubin = nvrtc.getCUBIN
    nvrtc.getCUBIN = lambda program: cubins.with_ptx(get_cubin(program), nvrtc.getPTX(program))


def _watch_raw_kernels(cupy, driver):
    """The driver sees only pointers. The arrays, with their bounds, are seen by the function that is called."""

    def describe(value):
        if isinstance(value, cupy.ndarray):
            reaches = [
                (length - 1) * stride for length, stride in zip(value.shape, value.strides, strict=True)
            ]
            size = sum(map(abs, reaches)) + value.itemsize if value.size else 0
            begin = value.data.ptr + sum(min(reach, 0) for reach in reaches if size)
            return Argument(8, (begin, size) if begin else None)
        if isinstance(value, np.generic | np.ndarray):
            return Argument(value.nbytes)
        return Argument({bool: 1, int: 8, float: 8, complex: 16}.get(type(value)))

    class WatchedFunction(cupy.cuda.Function):
        def __call__(self, grid, block, args, **options):
            launch = functools.partial(super().__call__, grid, block, args, **options)
            driver.launch_raw(self.ptr, grid, block, [describe(value) for value in args], launch)

    def watched(raw_kernel, original=cupy.RawKernel.__dict__["kernel"]):
        function = original.__get__(raw_kernel)
        return WatchedFunction(function.module, driver.lowered_name(function.ptr))

    class WatchedModule(cupy.cuda.Module):
        def get_function(self, name):
            return WatchedFunction(self, name)

    _set_class_attribute(cupy.RawKernel, "kernel", property(watched))
    cupy.cuda.Module = WatchedModule  # CuPy's own kernels take the class from cupy.cuda.function


def _watch_the_pool(cupy, gpu, current_stream):
    """A block from the pool never reaches the runtime, yet it is an allocation like any other."""

    class PoolWatcher(cupy.cuda.MemoryHook):
        name = "emulator"

        def malloc_preprocess(self, **_):
            gpu.captures.refuse("an allocation")

        def malloc_postprocess(self, mem_ptr, mem_size, **_):
            if mem_ptr:
                gpu.recycle(current_stream(), mem_ptr, mem_size)

    PoolWatcher().__enter__()
