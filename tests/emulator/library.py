"""The native library as Python sees it. The types mirror those of the headers in native/."""

import ctypes
import enum
import functools
from ctypes import POINTER, c_bool, c_char, c_char_p, c_int32, c_int64, c_uint32, c_uint64, c_void_p

import numpy as np

from .build import library_path
from .errors import EmulatorError

Control = enum.IntEnum(
    "Control", "PLAIN ROUNDED BRANCH_IF BRANCH_UNLESS EXIT BARRIER COLLECTIVE MATRIX", start=0
)
Access = enum.IntEnum("Access", "PLAIN NON_COHERENT VOLATILE", start=0)
Space = enum.IntEnum("Space", "GLOBAL SHARED LOCAL READ_ONLY", start=0)
ROUNDINGS = {"rn": 0, "rz": 1, "rm": 2, "rp": 3}

MAX_OPERANDS = 14
INSTRUCTION = np.dtype(
    [
        ("run", "u8"),
        ("offset", "i8"),
        ("control", "u1"),
        ("rounding", "u1"),
        ("access", "u1"),
        ("wide_address", "?"),
        ("members", "u4"),
        ("operand", "u4", MAX_OPERANDS),
    ],
    align=True,
)


class Range(ctypes.Structure):
    _fields_ = (
        ("begin", c_uint64),
        ("size", c_uint64),
        ("data", c_void_p),
        ("name", c_char_p),
        ("space", c_uint32),
    )


class Program(ctypes.Structure):
    _fields_ = (
        ("code", c_void_p),
        ("constants", c_void_p),
        ("constant_count", c_uint32),
        ("row_count", c_uint32),
        ("narrowest_global_store", c_uint32),
        ("narrowest_shared_store", c_uint32),
        ("has_fence", c_bool),
    )


class Traffic(ctypes.Structure):
    """What one launch asked of memory. A request is one instruction of one warp, and a sector 32 aligned bytes."""

    _fields_ = (
        ("used_bytes", c_uint64),  # the different global bytes in each request, added up
        ("sectors", c_uint64),  # the different sectors in each request, added up
        ("distinct_sectors", c_uint64),  # the different sectors that the launch read, and those that it wrote
        ("shared_requests", c_uint64),
        ("bank_conflicts", c_uint64),  # the passes beyond the fewest that accesses of their width need
        ("products", c_uint64),  # `mma` instructions
        ("products_during_copies", c_uint64),  # those of a warp whose first lane had a `cp.async` under way
    )


class Touched(ctypes.Structure):
    _fields_ = (("edges", POINTER(c_uint64) * 2), ("counts", c_uint64 * 2))

    def parts(self):
        """What was read and what was written, as in a Footprint."""
        return [edges[:count] for edges, count in zip(self.edges, self.counts, strict=True)]


class Launch(ctypes.Structure):
    _fields_ = (
        ("program", POINTER(Program)),
        ("ranges", POINTER(Range)),
        ("blocks", c_void_p),
        ("warp_order", c_void_p),
        ("lane_order", c_void_p),
        ("range_count", c_uint64),
        ("block_count", c_uint64),
        ("grid", c_uint32 * 3),
        ("block", c_uint32 * 3),
        ("dynamic_shared_bytes", c_uint32),
        ("traffic", POINTER(Traffic)),
        ("touched", POINTER(Touched)),
    )


class Fault(ctypes.Structure):
    _fields_ = (
        ("kind", c_char_p),
        ("block", c_int64),
        ("thread", c_int32),
        ("instruction", c_int32),
        ("detail", c_char * 320),
    )


OpenHandle = ctypes.CFUNCTYPE(c_int32)
SubmitGemm = ctypes.CFUNCTYPE(c_int32, c_uint64, c_void_p, c_uint64, c_bool)

_SIGNATURES = {
    "allocate": (POINTER(Fault), c_uint64, POINTER(c_uint64)),
    "free": (POINTER(Fault), c_uint64),
    "fill": (POINTER(Fault), c_void_p, c_int32, c_uint64),
    "forget": (POINTER(Fault), c_uint64, c_uint64),
    "upload": (POINTER(Fault), c_void_p, c_void_p, c_uint64),
    "download": (POINTER(Fault), c_void_p, c_void_p, c_uint64, c_bool),
    "copy": (POINTER(Fault), c_void_p, c_void_p, c_uint64),
    "gemm": (POINTER(Fault), c_void_p),
    "launch": (POINTER(Fault), POINTER(Launch)),
    "is_device_memory": (c_bool, c_uint64),
    "handler": (c_void_p, c_char_p),
    "trampoline": (c_void_p, ctypes.py_object, c_char),
    "connect_cublas": (None, OpenHandle, SubmitGemm),
}


class Library:
    """Has each function of _SIGNATURES as an attribute."""

    def __init__(self):
        self.path = library_path()
        # PyDLL keeps the interpreter's lock during a call, and that is all that guards the native state.
        functions = ctypes.PyDLL(self.path)
        for name, (result, *arguments) in _SIGNATURES.items():
            function = functions[f"emulator_{name}"]
            function.restype, function.argtypes = result, arguments
            setattr(self, name, function)


library = functools.cache(Library)


def check(fault, operation):
    """Raises the fault, if any, that the native code found in an operation other than a kernel."""
    if fault:
        raise EmulatorError(fault.contents.kind.decode(), fault.contents.detail.decode(), kernel=operation)
