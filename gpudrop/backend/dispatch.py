"""How an op is declared, and how a call of it reaches a backend."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, ParamSpec

from gpudrop.backend import watch
from gpudrop.backend.array import Array
from gpudrop.backend.base import Backend
from gpudrop.backend.offload.schedule import Use
from gpudrop.backend.table import TABLE, Op

Arguments = ParamSpec("Arguments")


def op(
    family: str, *, writes: str = "", updates: str = "", gathers: str = ""
) -> Callable[[Callable[Arguments, None]], Callable[Arguments, None]]:
    """Enter a signature in the table. A call runs on the backend of its first argument."""

    def declare(signature: Callable[Arguments, None]) -> Callable[Arguments, None]:
        parameters = inspect.signature(signature).parameters
        defaults = {name: p.default for name, p in parameters.items() if p.default is not p.empty}
        roles = (tuple(names.split()) for names in (writes, updates, gathers))
        entry = Op(signature.__name__, family, tuple(parameters), *roles)
        TABLE[entry.name] = entry
        run = runner(entry)

        @functools.wraps(signature)
        def call(*args: Arguments.args, **kwargs: Arguments.kwargs) -> None:
            arguments: dict[str, Any] = defaults | dict(zip(entry.parameters, args, strict=False)) | kwargs
            run(arguments[entry.parameters[0]].backend, arguments)

        return call

    return declare


def runner(entry: Op) -> Callable[[Backend, dict[str, Any]], None]:
    profiler_range = watch.marked(entry.name)

    def run(backend: Backend, arguments: dict[str, Any]) -> None:
        if not backend.offloads:
            return run_on_card(backend, arguments)
        away = {
            name: value for name, value in arguments.items() if isinstance(value, Array) and value.on_host
        }
        if not away:
            return run_on_card(backend, arguments)
        with backend.on_card(
            [*away.values()], tuple(_use(entry, name, arguments) for name in away)
        ) as arrays:
            return run_on_card(backend, arguments | dict(zip(away, arrays, strict=True)))

    def run_on_card(backend: Backend, arguments: dict[str, Any]) -> None:
        with backend.turn, profiler_range:
            if (timer := watch.timer.get()) and not backend.in_dry_run:
                span = backend.timed(lambda: backend.run(entry, arguments))
                timer(watch.Timed(entry, watch.place.get(), span))
            else:
                backend.run(entry, arguments)
        if (observer := watch.observer.get()) and not backend.in_dry_run:
            with watch.setting(watch.observer, None):
                observer(entry, arguments, watch.place.get())

    return run


def _use(entry: Op, name: str, arguments: dict[str, Any]) -> Use:
    if name in entry.updates:
        return Use.of(arguments[name], reads=arguments.get("add", True), writes=True)
    writes = name in entry.writes
    return Use.of(arguments[name], reads=not writes and name not in entry.gathers, writes=writes)
