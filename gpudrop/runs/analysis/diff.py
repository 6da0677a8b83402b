"""Comparing two runs: their settings, the first update at which they part, and the first tensor."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, cast

import msgspec
import numpy as np

from gpudrop.base import checks
from gpudrop.base.checks import AnyPath, flag
from gpudrop.base.errors import GpudropError, InputError
from gpudrop.base.records import Difference, differences
from gpudrop.checkpoints.folder import JOURNAL, Run, open_run
from gpudrop.checkpoints.journal import Journal, disagreements, read_journal
from gpudrop.checkpoints.record import Record, described
from gpudrop.checkpoints.snapshots import Snapshots
from gpudrop.flags import DEFAULT_DIFF_SECONDS, FLAGS
from gpudrop.model import files
from gpudrop.model.code import GivenCode
from gpudrop.model.tensors import Tensors, tensors_of
from gpudrop.runs.analysis.replay import Rerun
from gpudrop.runs.branch import maker
from gpudrop.training.objective import GivenObjective

_log = logging.getLogger(__name__)


class TensorDifference(NamedTuple):
    """`differing` of the tensor's `size` elements have other bits, and the `largest` gap is between two of them."""

    name: str
    differing: int
    size: int
    largest: float


@dataclass(frozen=True, kw_only=True)
class Comparison:
    """`settings` define the runs; `circumstances` are the other settings and the environment.

    `step` is the first update that both made and on which they disagree, in the given `figures`. `tensor` is
    the first parameter that differs after it, where that could be had. If one is a branch of the other, or both are of
    one run, they share the updates through `fork`.
    """

    settings: list[Difference]
    circumstances: list[Difference]
    updates: tuple[int, int]
    step: int | None
    figures: list[Difference]
    tensor: TensorDifference | None
    fork: int | None

    @property
    def same(self) -> bool:
        return not self.settings and self.step is None and self.updates[0] == self.updates[1]


def diff(
    first: AnyPath,
    second: AnyPath,
    *,
    max_seconds: float = DEFAULT_DIFF_SECONDS,
    code: GivenCode | Sequence[GivenCode] = (),
    objective: GivenObjective | None = None,
) -> Comparison:
    """Compare two runs. Weights that no snapshot holds are computed again, if that takes at most `max_seconds`.

    That needs the `code` of a run that has any: one for both, or one for each. So it does their own `objective`.
    """
    checks.real("--max-seconds", max_seconds, least=0)
    runs = open_run(first), open_run(second)
    codes = [cast(GivenCode, code)]
    if isinstance(code, list | tuple):
        codes = list(code)
    if len(codes) > 2:
        raise InputError("give --code once for both runs, or once for each")
    a, b = (read_journal(run.folder / JOURNAL) for run in runs)
    updates = max(a, default=0), max(b, default=0)
    step, figures = _parting(a, b, min(updates))

    tensor = None
    if step is not None and any(figure.name == "fingerprint" for figure in figures):
        try:
            tensor = _first_tensor(
                _weights(runs[0], a, step, max_seconds, codes[:1], objective),
                _weights(runs[1], b, step, max_seconds, codes[-1:], objective),
            )
        except GpudropError as error:
            _log.warning("the first tensor that differs cannot be found: %s", error)
    return Comparison(
        settings=differences(*(_settings(run.record) for run in runs)),
        circumstances=differences(*(_circumstances(run, step or max(updates)) for run in runs)),
        updates=updates,
        step=step,
        figures=figures,
        tensor=tensor,
        fork=_fork(*(run.record for run in runs)),
    )


def _settings(record: Record) -> dict[str, object]:
    """The fork is told apart."""
    return described(msgspec.structs.replace(record.recipe, parent=None))


def _fork(a: Record, b: Record) -> int | None:
    for branch, other in ((a, b), (b, a)):
        if branch.parent and branch.parent.identity == other.identity:
            return branch.start.updates
    if a.parent and b.parent and a.parent.identity == b.parent.identity:
        return min(a.start.updates, b.start.updates)
    return None


def _parting(a: Journal, b: Journal, last: int) -> tuple[int | None, list[Difference]]:
    """The first update up to the `last` on which two journals disagree, and how."""
    for step in sorted(a.keys() | b.keys()):
        if step > last:
            break
        if step not in a:
            return step, [Difference("line", "missing", "present")]
        if step not in b:
            return step, [Difference("line", "present", "missing")]
        figures = disagreements(a[step], b[step])
        if figures:
            return step, figures
    return None, []


def _circumstances(run: Run, step: int) -> dict[str, object]:
    settings = run.record.settings
    changeable = {flag(name): getattr(settings, name) for name, row in FLAGS.items() if row.changeable}
    environment = dict(run.record.environment_of(step))
    if environment.get("data") == run.record.training.identity:  # which the settings show
        del environment["data"]
    return changeable | environment


def _weights(
    run: Run,
    journal: Journal,
    step: int,
    max_seconds: float,
    code: Sequence[GivenCode],
    objective: GivenObjective | None,
) -> Tensors:
    run = maker(run, step + 1)  # a branch has the state at its fork
    snapshots = Snapshots(run)
    snapshot = snapshots.newest(step)
    if snapshot == step:
        return files.read(snapshots.path(step)).weights
    start = snapshot or run.record.start.updates
    seconds = sum(line.seconds for line in journal.values() if start < line.step <= step)
    if seconds > max_seconds:
        raise InputError(
            f"computing update {step:,} of {run.folder} again takes about {seconds:,.0f} s; raise --max-seconds"
        )
    if step - start > len(journal):  # so that a wild step cannot pass for a quick one
        raise InputError(f"the journal of {run.folder} lacks lines")
    own_code = None
    if code and run.record.code:
        own_code = code[0]
    if run.record.recipe.objective.kind != "own":
        objective = None
    again = Rerun(run, journal, snapshot, step, code=own_code, objective=objective)
    again.advance_through(step)
    if again.trainer.fingerprint() != journal[step].fingerprint:
        raise InputError(f"update {step:,} of {run.folder} gives different numbers here than in its journal")
    return tensors_of(again.trainer.passes.weights)


def _first_tensor(first: Tensors, second: Tensors) -> TensorDifference | None:
    for name, a in first.items():
        b = second.get(name)
        if b is None or a.shape != b.shape:
            raise InputError(f"the models have different shapes, from {name} on")
        differing = (a != b) | (np.signbit(a) != np.signbit(b))
        if differing.any():
            with np.errstate(all="ignore"):
                return TensorDifference(name, int(differing.sum()), a.size, float(np.abs(a - b).max()))
    return None
