"""How updates and microbatches divide the windows of one epoch after another."""

from dataclasses import dataclass, field

from gpudrop.base.records import Strict


class Place(Strict, frozen=True):
    """After so many `updates` and `microbatches`, the next row is this `window` of this `epoch`, both from 0."""

    updates: int = 0
    microbatches: int = 0
    epoch: int = 0
    window: int = 0


@dataclass(frozen=True)
class Pace:
    """An epoch of so many `windows` goes in microbatches of `rows`, and those in updates of `every`.

    The last of each in an epoch may be short. A branch's `start` may lie anywhere in an epoch.
    """

    windows: int
    rows: int
    every: int
    start: Place = field(default_factory=Place)

    def microbatches(self, first_window: int = 0) -> int:
        """Those of an epoch, from one of its windows on."""
        return -(-(self.windows - first_window) // self.rows)

    def updates(self, first_window: int = 0) -> int:
        return -(-self.microbatches(first_window) // self.every)

    def after(self, step: int) -> Place:
        start = self.start
        first, epoch, window, done = start.microbatches, start.epoch, start.window, step - start.updates
        if done >= (rest := self.updates(window)):
            epochs, done = divmod(done - rest, self.updates())
            first += self.microbatches(window) + epochs * self.microbatches()
            epoch, window = epoch + 1 + epochs, 0
        return Place(step, first + done * self.every, epoch, window + done * self.every * self.rows)

    def last_update_of(self, epochs: int) -> int:
        start = self.start
        return start.updates + self.updates(start.window) + (epochs - start.epoch - 1) * self.updates()

    def rows_of(self, microbatch: int) -> tuple[int, range]:
        """Its epoch, and its places in that epoch's order."""
        epoch, window, done = self.start.epoch, self.start.window, microbatch - self.start.microbatches
        if done >= (rest := self.microbatches(window)):
            epochs, done = divmod(done - rest, self.microbatches())
            epoch, window = epoch + 1 + epochs, 0
        return epoch, range(window, self.windows)[done * self.rows : (done + 1) * self.rows]
