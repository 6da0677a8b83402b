"""How Python code watches a run, and the watcher that `--profile` adds."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence

from gpudrop.backend import watch
from gpudrop.backend.watch import Timed
from gpudrop.checkpoints.folder import Run
from gpudrop.checkpoints.journal import Metrics
from gpudrop.data.summary import DataSummary
from gpudrop.flags import DEFAULT_SHOWN_TOKENS
from gpudrop.runs.live import Live

UPDATES = 3  # that are timed after the first, which loads the kernels; the rest of the run goes at full speed
_PASSES = ("microbatch", "forward", "backward", "recompute")


class Callback:
    """Watches a run. Override the `on_` methods that you need, and from them call `sample` or `stop`."""

    def on_read(self, done: int, total: int) -> None:
        """`done` of the data's `total` bytes are read, in a pass that begins at 0. Cached tokens need no pass."""

    def on_data(self, summary: DataSummary) -> None:
        """The data of a new run is ready."""

    def on_prepare(self, done: int, total: int) -> None:
        """`done` of the `total` pairs have their reference scores, which DPO computes before its first update."""

    def on_start(self, run: Run, step: int) -> None:
        """Training starts after update `step`, which is 0 for a new run. Any later updates will be made again."""

    def on_update(self, metrics: Metrics) -> None:
        """An update is in the journal."""

    def on_save(self, step: int) -> None:
        """The snapshot after update `step` is safely on the disk."""

    def on_end(self) -> None:
        """Training has ended, for whatever reason."""

    def sample(
        self,
        prompt: str = "",
        *,
        max_tokens: int = DEFAULT_SHOWN_TOKENS,
        temperature: float = 0.0,
        seed: int = 0,
        chat: bool | None = None,
    ) -> str:
        """The current weights' answer. The prompt is a user's message if the run trains on chats, or as `chat` says."""
        return Live.current().sample(prompt, max_tokens, temperature, seed, chat)

    def stop(self) -> None:
        """Have the run save and return, with no further update. `resume` goes on from there."""
        Live.current().is_stopped = True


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
        steps = [*self._updates][1:] or [*self._updates]
        if steps:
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
