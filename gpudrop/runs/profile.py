"""`--profile`: where the time of an update goes, by op and by block."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence

from gpudrop.backend import watch
from gpudrop.backend.watch import Timed
from gpudrop.checkpoints.folder import Run
from gpudrop.checkpoints.journal import Metrics
from gpudrop.runs.callback import Callback

UPDATES = 3  # that are timed after the first, which loads the kernels; the rest of the run goes at full speed
_PASSES = ("microbatch", "forward", "backward", "recompute")


class Profile(Callback):
    """Times the first updates of a run. When the run ends, it gives its tables to `show`."""

    def __init__(self, show: Callable[[str], object] = print) -> None:
        self._show = show
        self._updates: dict[int, list[Timed]] = {}
        self._calls: list[Timed] = []

    def on_start(self, run: Run, step: int) -> None:
        watch.timer.set(self._note)

    def on_update(self, metrics: Metrics) -> None:
        if len(self._updates) <= UPDATES:
            self._updates[metrics.step], self._calls = self._calls, []
        if len(self._updates) > UPDATES:
            watch.timer.set(None)

    def on_end(self) -> None:
        watch.timer.set(None)
        if steps := [*self._updates][1:] or [*self._updates]:
            calls = [call for step in steps for call in self._updates[step]]
            which = f"update {steps[0]:,}" if len(steps) == 1 else f"updates {steps[0]:,} to {steps[-1]:,}"
            self._show(f"The time of an update, from {which}, run op by op:\n\n{tables(calls, len(steps))}")

    def _note(self, call: Timed) -> None:
        if "evaluation" not in call.place:
            self._calls.append(call)


def tables(calls: Sequence[Timed], updates: int) -> str:
    """By op, the costliest first. Then by the regions around an op, with forward and backward together."""
    by_op = _grouped(calls, lambda call: call.op.name)
    by_block = _grouped(calls, lambda call: " / ".join(name for name in call.place if name not in _PASSES))
    by_op.sort(key=lambda row: -sum(row[1]))
    return "\n".join([*_rows("op", by_op, updates), "", *_rows("block", by_block, updates)])


def _grouped(calls: Iterable[Timed], key: Callable[[Timed], str]) -> list[tuple[str, list[float]]]:
    times = defaultdict(list)
    for call in calls:
        times[key(call) or "outside blocks"].append(call.milliseconds())
    return list(times.items())


def _rows(kind: str, rows: Sequence[tuple[str, list[float]]], updates: int) -> Iterator[str]:
    total, width = sum(sum(times) for _, times in rows), max(len(name) for name, _ in rows) + 2
    yield f"{kind:{width}}{'calls':>8}{'ms':>12}{'share':>8}"
    for name, times in rows:
        yield f"{name:{width}}{len(times) / updates:8,.0f}{sum(times) / updates:12,.3f}{sum(times) / total:8.1%}"
    yield f"{'all':{width + 8}}{total / updates:12,.3f}"
