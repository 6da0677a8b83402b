"""A model of how long products and transfers take, which a dry backend keeps. Nothing here is measured."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from gpudrop.backend.array import Array


@dataclass(frozen=True)
class Cost:
    """The bytes `moved` both ways by part, and the `seconds` in all, of which the products take `computing`."""

    moved: Counter[str] = field(default_factory=Counter)
    computing: float = 0.0
    seconds: float = 0.0

    @property
    def waiting(self) -> float:
        """The share of the time in which the card computes nothing."""
        return 1 - self.computing / self.seconds if self.seconds else 0.0

    def plus(self, other: "Cost", times: int = 1) -> "Cost":
        moved = self.moved.copy()
        moved.update({part: times * nbytes for part, nbytes in other.moved.items()})
        return Cost(moved, self.computing + times * other.computing, self.seconds + times * other.seconds)


NO_COST = Cost()


class Timeline:
    """One engine computes and one copies each way, each in the order of the calls. The rates are for a second."""

    def __init__(self, flops: float, transfer_bytes: float) -> None:
        self._flops, self._transfer_bytes = flops, transfer_bytes
        self._begin()

    def _begin(self) -> None:
        self._moved: Counter[str] = Counter()
        self._computing: float = 0.0
        self._now: float = 0.0
        self._busy_until: dict[bool, float] = {True: 0.0, False: 0.0}  # of the uploads, and the downloads

    def lap(self) -> Cost:
        """Of the work since the last lap, all of whose transfers have been awaited."""
        cost = Cost(self._moved, self._computing, self._now)
        self._begin()
        return cost

    def spend(self, cost: Cost) -> None:
        self._moved.update(cost.moved)
        self._computing += cost.computing
        self._now += cost.seconds

    def compute(self, flops: int) -> None:
        self._computing += flops / self._flops
        self._now += flops / self._flops

    def gather(self, part: str, nbytes: int) -> None:
        """A kernel reads the host's memory itself."""
        self._moved[part] += nbytes
        self._now += nbytes / self._transfer_bytes

    def transfer(self, copies: Sequence[tuple[Array, Array]]) -> Callable[[], None]:
        """See `Backend.transfer`."""
        is_upload = copies[0][0].on_host
        done = max(self._now, self._busy_until[is_upload])
        for source, target in copies:
            self._moved[(source if is_upload else target).memory.part] += source.nbytes
            done += source.nbytes / self._transfer_bytes
        self._busy_until[is_upload] = done

        def wait() -> None:
            self._now = max(self._now, done)

        return wait
