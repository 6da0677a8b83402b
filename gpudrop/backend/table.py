"""How an op is declared, and how a call of it reaches a backend."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ParamSpec

from gpudrop.backend import watch

Arguments = ParamSpec("Arguments")


@dataclass(frozen=True, eq=False)
class Op:
    name: str
    family: str  # names its files: cpu/<family>.py, cuda/<family>.py and kernels/<family>.cu
    parameters: tuple[str, ...]
    writes: tuple[str, ...]  # arrays that it fills without reading them
    updates: tuple[str, ...]  # arrays that it reads and changes


TABLE: dict[str, Op] = {}


def op(
    family: str, *, writes: str = "", updates: str = ""
) -> Callable[[Callable[Arguments, None]], Callable[Arguments, None]]:
    """Enter a signature in the table. A call runs on the backend of its first argument."""

    def declare(signature: Callable[Arguments, None]) -> Callable[Arguments, None]:
        parameters = inspect.signature(signature).parameters
        defaults = {name: p.default for name, p in parameters.items() if p.default is not p.empty}
        entry = Op(
            signature.__name__, family, tuple(parameters), tuple(writes.split()), tuple(updates.split())
        )
        TABLE[entry.name] = entry
        profiler_range = watch.marked(entry.name)

        @functools.wraps(signature)
        def call(*args: Arguments.args, **kwargs: Arguments.kwargs) -> None:
            arguments: dict[str, Any] = defaults | dict(zip(entry.parameters, args, strict=False)) | kwargs
            backend = arguments[entry.parameters[0]].backend
            with backend.turn, profiler_range:
                backend.run(entry, arguments)
            if (observer := watch.observer.get()) and not backend.rehearsing:
                observer(entry, arguments, watch.place.get())

        return call

    return declare
