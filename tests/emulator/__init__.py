"""An emulated GPU: real CuPy, running the PTX of real kernels on the CPU. See docs/internals/emulator.md."""

import contextlib
import ctypes
import sys

from .cards import card_named
from .copies import CopyOrder
from .devices import Devices
from .errors import EmulatorError
from .failures import Failure
from .gpu import Gpu
from .kernels import Order
from .timeline import Recorder, schedule

__all__ = [
    "EmulatorError",
    "calls",
    "copy_order",
    "counting",
    "failing",
    "forget",
    "graph_memory",
    "imitating",
    "install",
    "installed",
    "memory_limit",
    "nccl_patience",
    "only_blocks",
    "pinned_limit",
    "real_gpu_present",
    "recording",
    "schedule",
    "settle",
    "skipping_kernels",
    "stats",
    "thread_order",
]

_gpu = Gpu()
_current_stream = _nccl = None
stats = _gpu.stats


def real_gpu_present():
    """Asks the driver directly, so that CuPy stays unimported and install() stays possible."""
    try:
        driver = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return False
    count = ctypes.c_int()
    return driver.cuInit(0) == 0 and driver.cuDeviceGetCount(ctypes.byref(count)) == 0 and count.value > 0


def install(card="sm_86", cards=1):
    """Imports CuPy on top of the emulator. Calls after the first change nothing."""
    from . import hooks  # it needs Linux, and tests that run anywhere import this package

    global _current_stream, _nccl
    if not installed():
        _gpu.card = card_named(card)
        _gpu.devices = Devices(cards)
        _current_stream, _nccl = hooks.attach(_gpu)


def installed():
    return _current_stream is not None


def settle():
    """Runs all queued work and raises its fault, if it has one. It does not count as a wait."""
    _gpu.settle()
    if installed():
        _nccl.refuse_open_group()


def forget(pointer, nbytes, stream=None):
    """Marks device bytes as unwritten, in order with the work of a stream: by default CuPy's current one."""
    _require_installed()
    _gpu.forget(_current_stream(stream), pointer, nbytes)


@contextlib.contextmanager
def imitating(card):
    """Swaps the card. Kernels that were compiled for another one stop working meanwhile."""
    from . import hooks

    try:
        with _setting("card", card_named(card)):
            hooks.forget_the_card()
            yield
    finally:
        hooks.forget_the_card()


def thread_order(order):
    """Runs blocks and warps "forward", in "reverse", or shuffled by an integer seed."""
    return _setting("order", Order(order))


def copy_order(order):
    """Runs copies between host and card as "early" or as "late" as their events allow, or each by an integer seed."""
    return _setting("copy_order", CopyOrder(order))


def only_blocks(choice):
    """Runs only some blocks of each RawKernel.

    `choice` is a function of (block, grid), both (x, y, z), or a list of linear indices and (x, y, z)
    tuples. Negative indices count from the end, and those outside a launch's grid are ignored.
    """
    return _setting("block_choice", choice if callable(choice) else list(choice))


def skipping_kernels():
    """Checks launches and products but runs none, and lets the host read what they did not write."""
    return _setting("skips_kernels", True)


@contextlib.contextmanager
def counting():
    """Gives a list, to which each kernel that runs adds its sectors, bank conflicts and products."""
    with _setting("counted", launches := []):
        yield launches


@contextlib.contextmanager
def recording():
    """Gives a list, which gets an entry for each piece of work that is submitted and each wait of the host's."""
    with _setting("recorder", recorder := Recorder()):
        yield recorder.entries


def pinned_limit(nbytes):
    """Sets how much host memory can be pinned, of which what is already pinned takes its share."""
    return _setting("pinned_capacity", nbytes)


def memory_limit(nbytes):
    """Sets the card's total memory, of which what is already allocated takes its share."""
    return _setting("capacity", nbytes)


def graph_memory(nbytes):
    """Sets how much of the card's memory a new graph takes for each kernel, product and copy in it."""
    return _setting("graph_kernel_bytes", nbytes)


@contextlib.contextmanager
def calls():
    """Gives a counter of the calls of CUDA, cuBLAS and NCCL that `failing` can choose, by name."""
    with _setting("failure", failure := Failure()):
        yield failure.calls


@contextlib.contextmanager
def failing(name, index=0, *, status=2, lasting=False):
    """Makes one call of this name fail, by default as out of memory. A `lasting` failure takes all later calls too.

    It gives an object whose `happened` says whether that call came.
    """
    with _setting("failure", failure := Failure(name, index, status, lasting)):
        yield failure


def nccl_patience(seconds):
    """Sets how long NCCL waits for a rank that is busy elsewhere before it calls that a deadlock."""
    return _setting("nccl_patience", seconds)


@contextlib.contextmanager
def _setting(name, value):
    """Applies to the work that is submitted inside the block, which is therefore run before it ends."""
    _require_installed()
    settle()
    previous = getattr(_gpu, name)
    setattr(_gpu, name, value)
    try:
        yield
    finally:
        try:
            settle()
        finally:
            setattr(_gpu, name, previous)


def _require_installed():
    if not installed():
        raise RuntimeError("the emulator is not installed in this process")
