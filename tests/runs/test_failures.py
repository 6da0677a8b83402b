"""A crash, a full disk, damage, a rival and a NaN each leave a run that can go on."""

import contextlib
import errno
import itertools
import os
import shutil
import stat
from pathlib import Path

import numpy as np
import pytest

import gpudrop as gd
from gpudrop.base.disk import failing_to
from gpudrop.checkpoints import snapshot_files
from gpudrop.checkpoints.journal import read_journal
from gpudrop.checkpoints.snapshots import Snapshots
from gpudrop.model import files
from gpudrop.runs import loop
from tests.runs.tools import (
    SNAPSHOT_FILES,
    After,
    column,
    contents,
    outcome,
    saved_fingerprint,
    snapshot,
    snapshots,
)

SAVING = {"steps": 2, "save_every": 1, "keep": 1, "eval_every": 0}


class Disk:
    """Calls `fault(kind)` before each fsync, rename and removal, and halfway through each write."""

    def __init__(self, patch, fault):
        self._patch, self._fault, self._busy = patch, fault, False
        for name in ("fsync", "rename", "replace", "unlink", "rmdir", "mkdir"):
            self._before(name)
        for module in (files, snapshot_files):
            self._halfway(module, "write_tensors", lambda path, *_: path)
        self._halfway(Path, "write_bytes", lambda path, content: path)
        self._halfway(loop, "append_line", lambda path, metrics: path)

    def _meet(self, kind):
        if not self._busy:
            self._busy = True
            try:
                self._fault(kind)
            finally:
                self._busy = False

    def _before(self, name):
        real = getattr(os, name)

        def call(*arguments, **keywords):
            self._meet(name)
            return real(*arguments, **keywords)

        self._patch.setattr(os, name, call)

    def _halfway(self, owner, name, target):
        real = getattr(owner, name)

        def call(*arguments, **keywords):
            real(*arguments, **keywords)
            path = target(*arguments, **keywords)
            whole = path.read_bytes()
            os.truncate(path, max(len(whole) - 20, 0))
            with failing_to("write", path) if name == "append_line" else contextlib.nullcontext():
                self._meet("write")
            with path.open("wb") as file:
                file.write(whole)

        self._patch.setattr(owner, name, call)


def finish(grouped, folder):
    """What a person would do: resume, or train again if the run never came to be."""
    if (folder / "run.json").exists():
        return gd.resume(folder)
    return grouped(out=folder, **SAVING)


@pytest.mark.slow
def test_death_at_any_write_fsync_rename_or_removal_leaves_a_run_that_ends_equal(grouped, tmp_path, caplog):
    living, deaths, kinds = tmp_path / "living", [], set()

    def die(kind):
        """A killed process leaves just what the system has been given, which a copy shows."""
        if living.exists():
            kinds.add(kind)
            deaths.append(shutil.copytree(living, tmp_path / f"death-{len(deaths)}"))

    with pytest.MonkeyPatch.context() as patch:
        Disk(patch, die)
        gd.resume(grouped(out=living, stop_after=1, **SAVING))
    assert kinds >= {"write", "fsync", "rename", "replace", "unlink", "rmdir"}
    unbroken = outcome(grouped(**SAVING))
    newest = [max(snapshots(folder), default=-1) for folder in deaths]
    assert newest == sorted(newest)
    assert set(newest) == {-1, 0, 1, 2}
    for folder in deaths:
        assert outcome(finish(grouped, folder)) == unbroken
        assert [path.name for path in (folder / "snapshots").iterdir()] == ["00000002"]
    assert "damaged" not in caplog.text


@pytest.mark.slow
def test_a_full_disk_at_any_call_is_named_and_the_run_ends_equal(grouped, tmp_path, caplog):
    unbroken = outcome(grouped(**SAVING))
    for failing in itertools.count():
        folder, calls, error = tmp_path / f"full-{failing}", itertools.count(), None

        def fill(kind, calls=calls, failing=failing):
            if next(calls) == failing:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

        with pytest.MonkeyPatch.context() as patch:
            Disk(patch, fill)
            try:
                grouped(out=folder, **SAVING)
            except gd.InputError as raised:
                error = str(raised)
        if next(calls) <= failing:
            break
        # A call that had nothing to do, such as making a folder that is there, may fail unnoticed.
        assert error is None or (str(folder) in error and os.strerror(errno.ENOSPC) in error)
        assert outcome(finish(grouped, folder)) == unbroken
    assert failing > 60
    assert "damaged" not in caplog.text


@pytest.mark.posix("they sync folders")
def test_a_snapshot_and_its_journal_reach_the_disk_before_it_gets_its_name(grouped, monkeypatch):
    synced, checked, fsync, rename = [], [], os.fsync, os.rename

    def renaming(source, target):
        if Path(target).name.isdigit():
            needed = [source, *Path(source).iterdir(), Path(target).parents[1] / "metrics.jsonl"]
            checked.append(all(os.stat(path).st_ino in synced for path in needed))
            synced.clear()
        rename(source, target)

    monkeypatch.setattr(os, "fsync", lambda file: synced.append(os.fstat(file).st_ino) or fsync(file))
    monkeypatch.setattr(os, "rename", renaming)
    run = grouped(**SAVING)
    assert checked == [True] * 3
    assert (run.folder / "snapshots").stat().st_ino in synced


def test_a_failed_save_leaves_the_one_snapshot_that_is_kept(grouped, monkeypatch, tmp_path):
    def full(*arguments, write=snapshot_files.write_tensors):
        write(*arguments)
        raise OSError(errno.ENOSPC, "No space left on device")

    filling = After(2, lambda: monkeypatch.setattr(snapshot_files, "write_tensors", full))
    with pytest.raises(gd.InputError, match=r"optimizer\.safetensors: No space left"):
        grouped(out=tmp_path / "run", callbacks=[filling], **SAVING)
    assert [path.name for path in (tmp_path / "run" / "snapshots").iterdir()] == ["00000001"]
    assert saved_fingerprint(tmp_path / "run") == column(tmp_path / "run", "fingerprint")[0]


def flip(content):
    middle = len(content) // 2
    return content[:middle] + bytes([content[middle] ^ 1]) + content[middle + 1 :]


@pytest.mark.parametrize("name", SNAPSHOT_FILES)
@pytest.mark.parametrize("spoil", [flip, lambda content: content[:-1]], ids=["flipped", "truncated"])
def test_a_damaged_snapshot_gets_a_warning_and_the_one_before_is_used(grouped, caplog, name, spoil):
    run = grouped(save_every=2, stop_after=4)
    path = snapshot(run, 4) / name
    path.write_bytes(spoiled := spoil(path.read_bytes()))
    assert saved_fingerprint(run) == column(run, "fingerprint")[1]
    with pytest.raises(gd.InputError, match=f"is damaged: .*{name}"):
        gd.load(snapshot(run, 4))
    caplog.clear()
    resumed = gd.resume(run)
    assert "00000004 is damaged" in caplog.text
    assert name in caplog.text
    assert resumed.record.resumes[0].step == 2
    assert outcome(resumed) == outcome(grouped())
    assert (run.folder / "snapshots" / "00000004.damaged" / name).read_bytes() == spoiled


def test_zeros_in_the_journal_end_it_after_the_last_snapshot_and_are_damage_before_it(grouped):
    run = grouped(eval_every=2, stop_after=4)
    best, path = saved_fingerprint(f"{run.folder}@best"), run.folder / "metrics.jsonl"
    synced = path.read_bytes()
    path.write_bytes(synced + bytes(300) + synced[-50:])
    assert saved_fingerprint(f"{run.folder}@best") == best
    assert list(read_journal(path)) == [1, 2, 3, 4]
    path.write_bytes(synced[:-50] + bytes(20) + synced[-30:])
    with pytest.raises(gd.InputError, match="line 4"):
        saved_fingerprint(f"{run.folder}@best")


def test_with_no_whole_snapshot_it_says_so_before_redoing_anything(grouped, caplog):
    run, said = grouped(keep=1, stop_after=4), []
    (snapshot(run, 4) / "state.json").unlink()
    with pytest.raises(gd.InputError, match="no complete snapshot"):
        gd.load(run)
    gd.resume(run, callbacks=[After(1, lambda: said.append(caplog.text))])
    assert "no complete snapshot, so it starts again from update 1" in said[0]
    assert outcome(run) == outcome(grouped())


def test_a_snapshot_that_the_drive_fails_to_read_is_not_taken_for_damaged(grouped, monkeypatch):
    def unreadable(*_):
        raise OSError(errno.EIO, "Input/output error")

    run = grouped(stop_after=2)
    before = contents(run)
    monkeypatch.setattr(snapshot_files.hashlib, "file_digest", unreadable)
    with pytest.raises(gd.InputError, match=r"model\.safetensors: Input/output error"):
        gd.resume(run)
    assert contents(run) == before


def test_a_used_folder_is_refused_untouched(grouped, tmp_path):
    run = grouped()
    (tmp_path / "theirs").mkdir()
    (tmp_path / "theirs" / "validation.safetensors").write_text("not ours")
    before = contents(tmp_path)
    for used in (run.folder, run.folder / "run.json", tmp_path / "theirs"):
        with pytest.raises(gd.InputError, match="already in use"):
            grouped(out=used)
    assert contents(tmp_path) == before


def test_a_second_writer_is_refused_and_touches_nothing(grouped, tmp_path):
    folder, untouched = tmp_path / "run", []

    def rival():
        before = contents(folder)
        with pytest.raises(gd.InputError, match="another process is training"):
            gd.resume(folder)
        with pytest.raises(gd.InputError, match="already in use"):
            grouped(out=folder)
        untouched.append(contents(folder) == before)

    assert outcome(grouped(out=folder, callbacks=[After(2, rival)])) == outcome(grouped())
    assert untouched == [True]


@pytest.mark.posix("they make flock fail")
@pytest.mark.filterwarnings("ignore:flock not supported")
@pytest.mark.parametrize("number", [errno.ENOSYS, errno.ENOLCK, errno.ENOTSUP])
def test_a_drive_with_no_locks_and_no_folder_sync_still_works(grouped, monkeypatch, number):
    unbroken, fsync = outcome(grouped()), os.fsync

    def no_locks(*_):
        raise OSError(number, os.strerror(number))

    def files_only(descriptor):
        if stat.S_ISDIR(os.fstat(descriptor).st_mode):
            raise OSError(errno.EINVAL, "Invalid argument")
        fsync(descriptor)

    monkeypatch.setattr("fcntl.flock", no_locks)
    monkeypatch.setattr(os, "fsync", files_only)
    assert outcome(gd.resume(grouped(stop_after=3))) == unbroken


@pytest.mark.parametrize(
    ("settings", "step"),
    [({}, 2), ({"steps": 1, "eval_every": 0}, 1), ({"save_every": 1}, 1), ({"eval_every": 1}, 1)],
)
def test_a_nan_names_its_update_and_is_neither_saved_nor_logged(grouped, tmp_path, settings, step):
    with pytest.raises(gd.NonFiniteError, match=f"update {step} .*gpudrop replay .* --step {step}`"):
        grouped(out=tmp_path / "run", lr=1e300, **settings)
    assert (column(tmp_path / "run", "step"), column(tmp_path / "run", "val_loss")) == ([1], [None])
    assert snapshots(tmp_path / "run") == [0]
    assert all(
        np.isfinite(p.numpy()).all() for p in gd.load(tmp_path / "run", device="cpu").parameters().values()
    )


def test_a_reader_whose_snapshot_is_pruned_under_it_takes_the_newer_one(grouped, monkeypatch, caplog):
    run, steps = grouped(keep=1, stop_after=2), Snapshots.steps

    def listed_just_before_a_save(snapshots):
        monkeypatch.setattr(Snapshots, "steps", steps)
        listed = steps(snapshots)
        gd.resume(run)
        return listed

    monkeypatch.setattr(Snapshots, "steps", listed_just_before_a_save)
    assert saved_fingerprint(run) == column(run, "fingerprint")[5]
    assert "damaged" not in caplog.text
