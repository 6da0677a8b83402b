import numpy as np
import pytest

import gpudrop as gd
from tests.runs.tools import contents, edit_journal


def test_runs_with_the_same_bits_are_the_same_however_they_were_saved_and_validated(grouped):
    comparison = gd.diff(grouped(eval_every=1), gd.resume(grouped(eval_every=2, stop_after=3)))
    assert comparison.same
    assert (comparison.circumstances, comparison.updates) == ([("--eval-every", 1, 2)], (6, 6))


def test_a_run_that_stopped_early_differs_without_parting(grouped):
    comparison = gd.diff(grouped(), grouped(stop_after=4))
    assert (comparison.same, comparison.step, comparison.updates) == (False, None, (6, 4))


def test_a_setting_that_changed_no_bit_is_still_a_difference(grouped):
    comparison = gd.diff(grouped(clip=1e6), grouped(clip=0))
    assert (comparison.same, comparison.step, comparison.settings) == (False, None, [("--clip", 1e6, 0)])


def test_a_default_shows_by_its_name(grouped):
    found = gd.diff(grouped(steps=1), grouped(steps=1, optimizer="muon")).settings
    assert {("--optimizer", "adamw", "muon"), ("--schedule", "cosine", "linear")} <= {*found}


def test_it_finds_the_update_and_the_tensor_with_or_without_snapshots(grouped, tmp_path):
    settings = [{"warmup": 3, "min_lr": floor} for floor in (1e-4, 5e-4)]  # whose rates part at update 4
    runs = [grouped(**one) for one in settings]
    stopped = [grouped(**one, stop_after=4) for one in settings]
    first, second = (gd.load(run, device="cpu").parameters()["embedding"].numpy() for run in stopped)
    before = contents(tmp_path)
    for comparison in (gd.diff(*runs), gd.diff(*stopped, max_seconds=0)):
        assert (comparison.same, comparison.step) == (False, 4)
        assert comparison.settings == [("--min-lr", 1e-4, 5e-4)]
        assert [figure.name for figure in comparison.figures] == ["lr", "fingerprint"]
        assert comparison.tensor == ("embedding", (first != second).sum(), 1024, np.abs(first - second).max())
    assert contents(tmp_path) == before


@pytest.mark.parametrize(
    "cause", ["raise --max-seconds", "say where it is", "different numbers here", "different shapes"]
)
def test_it_says_why_the_tensor_cannot_be_had(grouped, book, caplog, cause):
    runs = grouped(), grouped(**{"model": "bridge"} if cause == "different shapes" else {"seed": 1})
    if cause == "say where it is":
        book.unlink()
    if cause == "different numbers here":
        edit_journal(runs[1], 1, fingerprint="0")
    comparison = gd.diff(*runs, max_seconds=0 if cause == "raise --max-seconds" else 60)
    assert (comparison.step, comparison.tensor) == (1, None)
    assert cause in caplog.text
