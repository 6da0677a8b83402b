"""What the command line shows of a run while it trains."""

import re
import threading
from pathlib import Path

import pytest

from gpudrop.checkpoints.snapshots import Snapshots
from gpudrop.cli import terminal
from gpudrop.runs import live, loop
from gpudrop.runs.resolve import Resolution
from gpudrop.runs.stepper import Stepper
from gpudrop.training.passes import DecoderPasses
from tests.runs.tools import journal

TOY = "--model bridge --device cpu --out run"


@pytest.fixture(autouse=True)
def _no_pictures_and_short_answers(monkeypatch):
    monkeypatch.setattr(live, "DEFAULT_SHOWN_TOKENS", 12)
    monkeypatch.setattr(loop, "report", lambda run: None)


def test_it_shows_each_source_and_sample_and_how_to_go_on_after_patience(gpudrop):
    Path("more.txt").write_text("and so on\n" * 100)
    line = f"train book.txt more.txt {TOY} --mix 3,1 --steps 9 --lr 5 --eval-every 1 --patience 1"
    status, out, err = gpudrop(f"{line} --sample-prompt 'is one'")
    first = journal("run")[0]
    assert status == 0
    assert "75.0% from book.txt\n" in err
    assert f", book.txt {first['val_loss/1']:.4f}, more.txt {first['val_loss/2']:.4f}\n  > is one\n" in err
    advice = re.search(r"as 1 validation in a row did not improve. To go on: gpudrop (.*)", out)[1]
    assert len(journal("run")) < 9
    assert gpudrop(f"{advice} --sample-prompt ''").status == 0
    assert (len(journal("run")), "val_samples" in journal("run")[-1]) == (9, False)


def test_a_pipe_hears_of_each_phase_that_takes_long(gpudrop, monkeypatch):
    heard, lines, note = threading.Condition(), [], terminal.note

    def noting(text):
        note(text)
        with heard:
            lines.append(text)
            heard.notify()

    def stall(owner, name, line):
        """The call goes on only when the line has come."""
        original = getattr(owner, name)

        def stalled(*arguments, **named):
            with heard:
                assert heard.wait_for(
                    lambda: any(re.fullmatch(rf"{line}  [\d:]+ so far", one) for one in lines), 60
                )
            return original(*arguments, **named)

        monkeypatch.setattr(owner, name, stalled)

    monkeypatch.setattr(terminal, "note", noting)
    monkeypatch.setattr(terminal, "_MOST_SILENCE", 0.02)
    stall(Resolution, "job", "Preparing the run")
    stall(Stepper, "_feed", "Loading the weights")
    stall(Snapshots, "save", "Saving update 0")
    stall(Stepper, "group", "Update 1/1")
    original = Stepper.update

    def update(stepper, group):
        stall(DecoderPasses, "_count_in", "Validating after update 1, batch 1")
        return original(stepper, group)

    monkeypatch.setattr(Stepper, "update", update)  # as the planner evaluates too
    assert gpudrop(f"train book.txt {TOY} --steps 1").status == 0
    assert not any("tell" in thread.name for thread in threading.enumerate())


def test_an_update_after_a_silence_gets_a_line(gpudrop, monkeypatch):
    monkeypatch.setattr(terminal, "_LINE_SECONDS", 0)
    err = gpudrop(f"train book.txt {TOY} --steps 25 --eval-every 0").err
    assert len(re.findall(r"Update \d+/25 .* left  loss", err)) == 25
