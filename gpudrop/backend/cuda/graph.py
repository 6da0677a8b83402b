"""Capturing launches as a CUDA graph, which the card then repeats with one call."""

import gc
from collections.abc import Callable
from contextlib import suppress

from gpudrop.backend.cuda.gpu import Gpu
from gpudrop.backend.graphs import NoGraphError
from gpudrop.base.errors import OutOfMemoryError


def capture(gpu: Gpu, work: Callable[[], object]) -> Callable[[], None]:
    """Record what `work` sends to the card's stream. None of it runs until the returned call is made."""
    stream, collecting = gpu.stream, gc.isenabled()
    gc.disable()  # a collection might free device memory, which waits for the device and spoils a capture
    try:
        with gpu.failures(), gpu.device:
            stream.begin_capture()
            try:
                work()
            except BaseException:
                with suppress(RuntimeError):  # the stream must leave capture, and the first error says more
                    stream.end_capture()
                raise
            graph = stream.end_capture()
            graph.upload(stream)  # so that it takes its memory now, and not when it is to run
    finally:
        if collecting:
            gc.enable()

    is_new = True

    def launch() -> None:
        nonlocal is_new
        with gpu.failures(), gpu.device:
            try:
                with gpu.failures():
                    graph.launch(stream)
            except OutOfMemoryError as error:
                if is_new:  # CUDA finishes setting a graph up before it starts any of it
                    raise NoGraphError(f"one could not be started: {error}") from None
                raise
        is_new = False

    return launch
