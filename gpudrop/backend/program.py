"""Programs: work that depends on shapes alone, and so can be measured beforehand and captured as a graph."""

import logging
from collections import deque
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Protocol, TypeVar, cast

import numpy as np

from gpudrop.backend import watch
from gpudrop.backend.arena import NOTHING, Arena, Need, dry_run
from gpudrop.backend.array import Array, Shape
from gpudrop.backend.base import Backend
from gpudrop.backend.dtypes import DType, HostArray
from gpudrop.backend.graphs import RUNS_TO_DISPLACE, Graph, NoGraphError
from gpudrop.backend.offload.pager import Pager, Tracer
from gpudrop.backend.offload.schedule import Schedule
from gpudrop.backend.scratch import Scratch, UncapturableError
from gpudrop.base.errors import DeviceError

Result = TypeVar("Result", Array, None)
Work = Callable[..., Array | None]

_MOST_PROGRAMS = 32  # so that batches of ever new shapes do not pile up graphs
_INPUT_ALIGNMENT = 16

_log = logging.getLogger(__name__)


class Stateful(Protocol):
    """Something on the host whose hashable `state` decides some of a work's launches, and which the work changes."""

    state: Any

    @property
    def on_host(self) -> bool:
        """Whether its state also decides what crosses between host and card."""


States = tuple[Hashable, ...]


@dataclass
class _Outcome:
    """Of the eager runs from some states: the states `after` them, their `kernels`, and the `times` of the latest."""

    after: States = ()
    kernels: int = 0
    times: deque[int] = field(default_factory=lambda: deque(maxlen=RUNS_TO_DISPLACE))

    @property
    def busy_since(self) -> int:
        """A graph that last ran before this time may give way to it."""
        if len(self.times) < RUNS_TO_DISPLACE:
            return 0
        return self.times[0]


@dataclass(eq=False)
class _Program:
    need: Need
    result: tuple[int, Shape, DType] | None  # where in the arena the work leaves it
    schedule: Schedule = field(default_factory=Schedule)
    outcomes: dict[States, _Outcome] = field(default_factory=dict)
    dry_graph: Callable[[], None] | None = None  # on a backend that holds no values


class Programs:
    """Runs work in an arena: eagerly the first time, which loads its kernels, and from then on as a graph.

    Work takes its inputs as device arrays, and may return one array. All else that it does must follow from
    its `kind`, the inputs' shapes and the states of the `stateful`, since a graph repeats the launches and never
    the Python. Those states must not decide how much memory it takes, unless they are `on_host`.
    Work that is seen to depend on values stays eager, as does work for whose graph the device has no room.
    """

    def __init__(self, arena: Arena, *, capture: bool = True) -> None:
        self.arena, self.capture = arena, capture
        self._programs: dict[Hashable, _Program] = {}

    def prepare(
        self,
        kind: Hashable,
        work: Callable[..., Result],
        inputs: Sequence[HostArray],
        stateful: Sequence[Stateful] = (),
        before_graph: Callable[[], None] = lambda: None,
    ) -> Callable[[], Result]:
        """Find all the memory that the work needs, and return a call that runs it and copies its result out."""
        ready = partial(self._ready, kind, work, inputs, stateful)
        place = ready().result
        result = None if place is None else self.arena.backend.empty(*place[1:])
        run = partial(self._run, ready, work, inputs, stateful, result, before_graph)
        return cast(Callable[[], Result], run)

    def _ready(
        self, kind: Hashable, work: Work, inputs: Sequence[HostArray], stateful: Sequence[Stateful]
    ) -> _Program:
        key = kind, *(values.shape for values in inputs), *(one.state for one in stateful if one.on_host)
        with self.arena.backend.turn:
            program = self._programs.pop(key, None) or _measured(self.arena, work, inputs, stateful)
            self._programs[key] = program
            if len(self._programs) > _MOST_PROGRAMS:
                del self._programs[next(iter(self._programs))]
            self.arena.make_room(program.need)
        return program

    def _run(
        self,
        ready: Callable[[], _Program],
        work: Work,
        inputs: Sequence[HostArray],
        stateful: Sequence[Stateful],
        result: Array | None,
        before_graph: Callable[[], None],
    ) -> Array | None:
        backend = self.arena.backend
        with backend.turn:  # until this thread has its turn, another may move the arena
            program = ready()  # again, since a state may have changed
            attempt = partial(self._attempt, program, work, inputs, stateful, result, before_graph)
            try:
                attempt()
                return result
            except NoGraphError as error:
                cause = str(error)
            # Outside the handler, whose traceback may hold the graph that failed.
            backend.graphs.give_up(cause)
            attempt()
        return result

    def _attempt(
        self,
        program: _Program,
        work: Work,
        inputs: Sequence[HostArray],
        stateful: Sequence[Stateful],
        result: Array | None,
        before_graph: Callable[[], None],
    ) -> None:
        """With a scratch and a pager of its own, as a capture that fails may leave them in any state."""
        backend = self.arena.backend
        scratch = replace(self.arena.scratch(), obstacle=program.need.obstacle)
        with backend.using(scratch):
            scratch.pager = pager = Pager(backend, program.schedule)
            uploaded = _upload(backend, inputs)  # first, so always to the same place
            call, before = partial(_paged, pager, work, *uploaded), _states(stateful)
            graph = self._graph(program, call, scratch, stateful)
            if graph is None:
                launched = backend.launched
                left = call()
                outcome = program.outcomes.setdefault(before, _Outcome())
                outcome.after, outcome.kernels = _states(stateful), backend.launched - launched
                outcome.times.append(backend.graphs.tick())
            else:
                before_graph()
                graph.launch()
                graph.last_run = backend.graphs.tick()
                _set(stateful, program.outcomes[before].after)
                left = program.result and Array(backend, scratch.memory, *program.result)
            if left is not None and result is not None:
                backend.copy(left, result)
        if scratch.obstacle is not None:
            self._stay_eager(program, scratch.obstacle)

    def _graph(
        self, program: _Program, call: Callable[[], object], scratch: Scratch, stateful: Sequence[Stateful]
    ) -> Graph | None:
        """None if this run has to be eager."""
        backend, before = self.arena.backend, _states(stateful)
        if not self.capture or scratch.obstacle or before not in program.outcomes or watch.is_watched():
            return None
        if not program.schedule.is_pinned or not self.arena.takes_graphs:
            return None
        graphs, outcome = self.arena.graphs.setdefault(program, {}), program.outcomes[before]
        if before not in graphs and backend.graphs.make_room(outcome.kernels, outcome.busy_since):
            outcome.times.clear()
            capturing = replace(scratch, capturing=True)
            try:
                with suppress(UncapturableError), backend.using(capturing):
                    graphs[before] = Graph(program.dry_graph or backend.capture(call), outcome.kernels)
            except DeviceError as error:
                # Of any kind, since every call fails once a capture is spoiled. A lasting fault shows again.
                raise NoGraphError(f"one could not be made: {_first(error)}") from None
            finally:
                _set(stateful, before)
            scratch.obstacle = capturing.obstacle
        return graphs.get(before)

    def _stay_eager(self, program: _Program, obstacle: str) -> None:
        program.need = program.need._replace(obstacle=obstacle)
        matters = self.capture and self.arena.backend.holds_values and not watch.is_watched()
        if matters and not self.arena.has_warned:
            self.arena.has_warned = True
            _log.warning("the model runs eagerly, and not as a graph, because it %s", obstacle)


def _first(error: BaseException) -> BaseException:
    """Of the device's errors that led to this one."""
    first, earlier = error, error.__context__
    while earlier is not None:
        if isinstance(earlier, DeviceError):
            first = earlier
        earlier = earlier.__context__
    return first


def _measured(
    arena: Arena, work: Work, inputs: Sequence[HostArray], stateful: Sequence[Stateful]
) -> _Program:
    """Work that uses the host's arrays is run dry twice: to see when it does, and then with their stand-ins."""
    program, before = _Program(NOTHING, None), _states(stateful)

    def measure(pager: Pager | Tracer) -> None:
        def dry() -> None:
            if (result := _paged(pager, work, *_upload(arena.backend, inputs))) is not None:
                program.result = result.offset, result.shape, result.dtype

        def count() -> None:
            program.need = dry_run(arena.backend, dry, arena.constants, arena.host, pager)

        try:
            if arena.backend.holds_values:
                count()
            else:  # it has no kernels to load, and so needs no other run
                program.dry_graph = arena.backend.capture(count)
                program.outcomes[before] = _Outcome(after=_states(stateful))
        finally:
            _set(stateful, before)

    measure(tracer := Tracer())
    if tracer.units:
        program.schedule = Schedule(tracer.units)
        measure(Pager(arena.backend, program.schedule))
    return program


def _paged(pager: Pager | Tracer, work: Work, *inputs: Array) -> Array | None:
    try:
        return work(*inputs)
    finally:
        pager.finish()


def _states(stateful: Sequence[Stateful]) -> States:
    return tuple(one.state for one in stateful)


def _set(stateful: Sequence[Stateful], states: States) -> None:
    for one, state in zip(stateful, states, strict=True):
        one.state = state


def _upload(backend: Backend, inputs: Sequence[HostArray]) -> list[Array]:
    """All the inputs in one transfer."""
    with watch.region("data"):
        parts = [values.tobytes() + bytes(-values.nbytes % _INPUT_ALIGNMENT) for values in inputs]
        joined = np.frombuffer(b"".join(parts), np.uint8)
        packed = backend.empty(joined.shape, joined.dtype)
        packed.write(joined)
    starts = np.cumsum([0, *map(len, parts)]).tolist()
    return [
        packed.view(start, values.shape, values.dtype) for start, values in zip(starts, inputs, strict=False)
    ]
