"""Capturing launches as a CUDA graph, which the card then repeats with one call."""

import gc
from collections.abc import Callable
from contextlib import suppress
from typing import Any


def capture(device: Any, stream: Any, work: Callable[[], object]) -> Callable[[], None]:
    """Record what `work` sends to a CuPy stream. None of it runs until the returned call is made."""
    collecting = gc.isenabled()
    gc.disable()  # a collection might free device memory, which waits for the device and spoils a capture
    try:
        with device:
            stream.begin_capture()
            try:
                work()
            except BaseException:
                with suppress(RuntimeError):  # the stream must leave capture, and the first error says more
                    stream.end_capture()
                raise
            graph = stream.end_capture()
    finally:
        if collecting:
            gc.enable()

    def launch() -> None:
        with device:
            graph.launch(stream)

    return launch
