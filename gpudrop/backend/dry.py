"""A backend that only counts, so that the real code can be run to find out what it would take."""

import math
import weakref
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NoReturn

from gpudrop.backend.array import Array, HostMemory, Shape
from gpudrop.backend.base import Backend, implementation
from gpudrop.backend.card import Card
from gpudrop.backend.cuda.cublas import workspace_bytes
from gpudrop.backend.cuda.device import DryLauncher
from gpudrop.backend.dtypes import DType, HostArray
from gpudrop.backend.offload.parts import NO_PART, Offload
from gpudrop.backend.offload.timeline import Timeline
from gpudrop.backend.select import real_backend
from gpudrop.backend.table import Op
from gpudrop.base.errors import StateError

_POOL_GRAIN = 512


class BeyondLimitError(BaseException):
    """Ends work that is past a dry backend's limit. It goes through a model's own code, which must not catch it."""


class _Memory:
    """Stands for an allocation, and is counted for as long as it lives."""

    def __init__(self, nbytes: int) -> None:
        self.nbytes = nbytes
        self.part = "arena"


class DryBackend(Backend):
    """Imitates a card, or with none the CPU. It needs no GPU and no CuPy, and every value reads as zero.

    Work is given up once its scratch and all that lasts are seen to pass the `limit`.
    """

    holds_values = _capturing = False

    def __init__(self, card: Card | None, timeline: Timeline | None = None, limit: float = math.inf) -> None:
        super().__init__()
        self.name = "cpu" if card is None else "cuda"
        self.description = "a dry CPU" if card is None else f"a dry {card.name}"
        self.card, self.timeline = card, timeline
        self._limit, self._reach = limit, 0  # the end of the furthest temporary so far
        self._on_host: weakref.WeakSet[HostMemory] = weakref.WeakSet()
        self._lasting: weakref.WeakSet[_Memory] = weakref.WeakSet()
        self._pooled: weakref.WeakSet[_Memory] = weakref.WeakSet()
        self._pool: Counter[int] = Counter()  # by size, the most blocks that were ever out at once

    @property
    def real(self) -> Backend:
        return real_backend(self.name)

    def held(self) -> Counter[str]:
        """The bytes that the process would hold now, by part."""
        parts: Counter[str] = Counter()
        for memory in self._lasting:
            parts[memory.part] += memory.nbytes
        if self.card is not None:
            # CuPy's pool keeps what it is given back, and may split a block that is then wanted whole again.
            pool = 2 * sum(size * count for size, count in self._pool.items())
            parts["workspace"] += workspace_bytes(self.card) + pool
        return parts

    def held_on_host(self) -> Counter[str]:
        parts: Counter[str] = Counter()
        for memory in self._on_host:
            parts[memory.part] += memory.nbytes
        return +parts

    def allocate_on_host(self, memory: HostMemory, nbytes: int) -> None:
        memory.nbytes = nbytes
        self._on_host.add(memory)

    def allocate(self, nbytes: int, *, pooled: bool) -> Any:
        memory = _Memory(-(-nbytes // _POOL_GRAIN) * _POOL_GRAIN)
        (self._pooled if pooled else self._lasting).add(memory)
        self._pool |= Counter(block.nbytes for block in self._pooled)
        return memory

    def empty(self, shape: Shape, dtype: DType) -> Array:
        array = super().empty(shape, dtype)
        if array.offset + array.nbytes > self._reach:
            self._reach = array.offset + array.nbytes
            if self._reach + sum(one.nbytes for one in self._lasting if one.part != "arena") > self._limit:
                raise BeyondLimitError
        return array

    def reserve(
        self, shape: Shape, dtype: DType, part: str = "workspace", offload: Offload = NO_PART
    ) -> Array:
        array = super().reserve(shape, dtype, part, offload)
        array.memory.part = part
        return array

    def run(self, op: Op, arguments: dict[str, Any]) -> None:
        if self.card is None:
            return
        launcher = DryLauncher(self.card)
        implementation(self.name, op)(launcher, **arguments)  # it may take workspace
        if self.timeline is None or not self._is_timed:
            return
        self.timeline.compute(launcher.flops)
        for table in (arguments[name] for name in op.gathers if arguments[name].on_host):
            self.timeline.gather(table.memory.part, arguments["out"].size * table.dtype.itemsize)

    def capture(self, work: Callable[[], object]) -> Callable[[], None]:
        """The work is a program's dry run, which has all the ops and transfers of its graph."""
        if self.timeline is None:
            work()
            return lambda: None
        earlier, self._capturing = self.timeline.lap(), True
        try:
            work()
        finally:
            cost, self._capturing = self.timeline.lap(), False
        self.timeline.spend(earlier)
        return partial(self.timeline.spend, cost)

    def transfer(self, copies: Sequence[tuple[Array, Array]]) -> Callable[[], None]:
        return self.timeline.transfer(copies) if copies and self.timeline and self._is_timed else lambda: None

    @property
    def _is_timed(self) -> bool:
        return self._capturing or not self.in_dry_run

    def synchronize(self) -> None:
        """Nothing ever runs."""

    def share(self, array: Array) -> NoReturn:
        raise StateError("a dry backend has no memory to share")

    def adopt(self, foreign: Any) -> NoReturn:
        raise StateError("a dry backend takes no real memory")

    def _read(self, array: Array, out: HostArray) -> None:
        out[...] = 0

    def _write(self, array: Array, values: HostArray) -> None:
        """No values are kept."""

    def _clear(self, array: Array) -> None:
        """No values are kept."""

    def _copy(self, source: Array, target: Array) -> None:
        """No values are kept."""
