"""The commands that go on with a run, look inside it and compare it."""

import re
from pathlib import Path

import pytest

from gpudrop.runs import loop
from tests.runs.tools import GROUPED, edit_journal, flags, outcome

SETTINGS = " ".join(flags(GROUPED))
TRAIN = f"train book.txt {SETTINGS}"


@pytest.fixture
def no_pictures(monkeypatch):
    monkeypatch.setattr(loop, "report", lambda run: None)


@pytest.mark.usefixtures("no_pictures")
def test_the_printed_command_resumes_and_diff_tells_same_from_different(gpudrop):
    gpudrop(f"{TRAIN} --out whole")
    stopped = gpudrop(f"{TRAIN} --stop-after 2 --out='-my run'").out
    status, out, _ = gpudrop("diff whole './-my run'")
    assert (status, out) == (1, "The runs agree through update 2, and whole goes on to update 6.\n")

    status, out, err = gpudrop(stopped.partition("To go on: gpudrop ")[2])
    assert (status, "going on after update 2" in err) == (0, True)
    assert re.fullmatch(r"Saved -my run after update 6: .*\n", out)
    assert gpudrop("resume whole")[:2] == (0, "whole has already got that far\n")
    assert gpudrop("diff whole './-my run'")[:2] == (
        0,
        "The runs are the same through their last update, 6.\n",
    )

    gpudrop(f"{TRAIN} --out other --beta2 0.5")
    status, out, _ = gpudrop("diff whole other")
    assert status == 1
    assert re.search(
        r"--beta2 +0.99 +0.5\nThe runs first differ at update \d:.*differs is embedding", out, re.DOTALL
    )


@pytest.mark.usefixtures("no_pictures")
def test_data_takes_several_paths_and_a_warning_is_one_line(gpudrop):
    Path("more.txt").write_text("And some more text.\n" * 9)
    gpudrop(f"train book.txt more.txt {SETTINGS} --out whole")
    gpudrop(f"train book.txt more.txt {SETTINGS} --out run --stop-after 4 --save-every 2")
    Path("book.txt").rename("a.txt")
    Path("more.txt").rename("b.txt")
    Path("run/snapshots/00000004/state.json").write_text("{}")
    assert "the data has changed" in gpudrop("resume run --data b.txt a.txt").err
    status, _, err = gpudrop("resume run --data a.txt b.txt")
    assert status == 0
    assert re.match(r"Warning: the snapshot .*00000004 is damaged.*\nDevice", err)
    assert outcome("run") == outcome("whole")


@pytest.mark.usefixtures("no_pictures")
def test_replay_shows_the_update_and_fails_on_an_edited_journal(gpudrop):
    Path("book.txt").write_text("\x1b[2J\u202e[red]\n" * 100, encoding="utf-8")
    gpudrop(f"{TRAIN} --out run")
    status, out, _ = gpudrop("replay run --step 3")
    assert status == 0
    assert re.search(r"2\.2 +\S*book\.txt:\d+ +'", out)
    assert all(part in out for part in ("\\x1b[", "Worst tokens", "blocks.0.down", "feed_forward"))
    assert not {"\x1b", "\u202e"} & set(out)
    assert out.endswith("Updates 1 to 3 match the journal.\n")

    edit_journal("run", 2, loss=1.5)
    status, out, _ = gpudrop("replay run --step 3")
    assert status == 1
    assert re.search(r"Update 2 does not match the journal:\n.*\n +loss +1.5 +5\.", out)


@pytest.mark.usefixtures("no_pictures")
def test_a_nan_ends_with_an_error_whose_command_finds_it(gpudrop):
    status, _, err = gpudrop(f"{TRAIN} --out 'a run' --lr 1e300 --save-every 1")
    assert status == 2
    out = gpudrop(re.search(r"Error: update 1 .*`gpudrop (.*)`", err)[1]).out
    assert "The first non-finite value is in `weights` of the op adamw: microbatch 2, optimizer." in out


def test_train_leaves_a_picture_and_report_draws_several_runs(gpudrop):
    gpudrop(f"{TRAIN} --out run")
    assert gpudrop("report run run")[:2] == (0, "report.png\n")
    assert Path("run/report.png").read_bytes()[:4] == Path("report.png").read_bytes()[:4] == b"\x89PNG"
