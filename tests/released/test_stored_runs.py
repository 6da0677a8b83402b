"""Runs that earlier code made on this machine, opened through today's public interface.

Where a backend has the revision that it had, they are held to their bits. Else they need `allow_drift`, and are held to
what rounding can explain.
"""

import json
import shutil
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
from safetensors.numpy import load_file

import gpudrop as gd
from tests.released import cases, history, program
from tests.released.tools import ON, journal, python

pytestmark = [pytest.mark.released, pytest.mark.usefixtures("_no_pictures")]

MAKERS = cases.makers() if history.has_releases() else []
STORED = [
    pytest.param(
        (maker, name),
        id=f"{maker.name}-{maker.device}-{name}",
        marks=[pytest.mark.emulated] if maker.device == "cuda" else [],
    )
    for maker in MAKERS
    for name in maker.cases
]
CPU_TEXTS = [one for one in STORED if one.id.endswith("-cpu-text")]
FIRST_TEXT = CPU_TEXTS[:1]
ROUNDED = {"loss", "val_loss", "val_loss_before", "grad_norm"}
NEAR_ZERO = {"margin", "val_margin", "gap"}  # of DPO and GRPO
MOVED = "a bit has moved: put it back, or raise the backend's revision in ARITHMETIC"


class Stored(NamedTuple):
    """What `program.py` left of a case in `folder`, with a copy of the stopped run to work on."""

    folder: Path
    run: Path
    settings: dict
    seen: dict
    drifts: bool
    repacked: bool  # whether its examples went into rows in their order, so that it now trains on other rows


@pytest.fixture(params=STORED)
def stored(request, once, package_of, tmp_path, monkeypatch):
    maker, name = request.param
    package = package_of(maker.commit)

    def make(folder):
        """One process makes all of this maker's cases that the selected tests need."""
        selected = [item.callspec.params for item in request.session.items if "stored" in item.fixturenames]
        names = [one for one in maker.cases if {"stored": (maker, one)} in selected]
        cases.furnish(folder, maker, names)
        python(package, folder, *ON[maker.device], program.__file__)

    home = once(f"runs-{maker.name}-{maker.device}", make)
    monkeypatch.chdir(home)
    seen = json.loads((home / name / "seen.json").read_text())
    assert Path(seen["package"]).is_relative_to(package)
    run = shutil.copytree(home / name / "stopped", tmp_path / "run")
    settings = json.loads((home / "cases.json").read_text())[name]
    repacked = maker.name == "0.1.0" and settings["data"] == "chats.jsonl"
    return Stored(home / name, run, settings, seen, maker.drifts, repacked)


def bits(tensors):
    return {name: (values.dtype, values.shape, values.tobytes()) for name, values in tensors.items()}


def assert_holds_the_model(model, stored):
    decoder = program.load(model, stored.settings)
    assert bits(program.weights(decoder)) == bits(np.load(stored.folder / "weights.npz"))
    np.testing.assert_allclose(
        program.logits(decoder), np.load(stored.folder / "logits.npy"), rtol=0, atol=1e-4
    )


def assert_ends_as_the_unbroken_run(run, stored):
    """A later journal may have more keys."""
    unbroken = stored.folder / "unbroken"
    if (
        stored.repacked
    ):  # its rows are others, so only what went before, the rates and the course of the loss compare
        lines, expected = journal(run), journal(unbroken)
        assert [line["fingerprint"] for line in lines[: program.STOP]] == [
            line["fingerprint"] for line in expected[: program.STOP]
        ]
        assert [line["lr"] for line in lines] == [line["lr"] for line in expected]
        assert lines[-1]["val_loss"] == pytest.approx(expected[-1]["val_loss"], rel=1e-2)
        return
    for line, expected in zip(journal(run), journal(unbroken), strict=True):
        for key in sorted(expected.keys() - {"seconds"}):
            where = f"{key} of update {line['step']}"
            if not stored.drifts or line["step"] <= program.STOP:
                assert line[key] == expected[key], f"{where}: {MOVED}"
            elif key in ROUNDED and expected[key] is not None:
                assert line[key] == pytest.approx(expected[key], rel=1e-2), where
            elif key in NEAR_ZERO:
                assert line[key] == pytest.approx(expected[key], abs=1e-3), where
            elif key != "fingerprint":
                assert line[key] == expected[key], where

    start, reached, expected = (
        np.concatenate(
            [values.ravel() for values in program.weights(program.load(one, stored.settings)).values()]
        )
        for one in (stored.folder / "stopped", run, unbroken)
    )
    # Lost moments or another rate would barely show in three losses, but do in the way that the weights went.
    error = np.linalg.norm(reached - expected) / np.linalg.norm(expected - start)
    assert error <= (0.05 if stored.drifts else 0)


def test_a_run_opens_and_scores_the_same(stored):
    assert_holds_the_model(stored.run, stored)
    validation = program.score(stored.run, stored.settings, stored_split=True)
    assert validation == pytest.approx(stored.seen["validation"], abs=1e-4)
    assert program.score(stored.run, stored.settings) == pytest.approx(stored.seen["unseen"], abs=1e-4)
    assert program.sample(stored.run, stored.settings) == stored.seen["sample"]


def test_a_model_file_opens_and_is_saved_again(stored, tmp_path):
    assert_holds_the_model(stored.folder / "model", stored)
    program.load(stored.folder / "model", stored.settings).save(tmp_path / "again")
    assert_holds_the_model(tmp_path / "again", stored)


def test_a_run_exports_what_it_did_and_both_exports_open(stored, tmp_path):
    formats = program.export_formats(stored.settings)
    if not formats:
        with pytest.raises(gd.InputError, match=r"export|family"):
            gd.export(stored.run, tmp_path / "refused")
    for name, options in formats.items():
        exports = gd.export(stored.run, tmp_path / name, **options), stored.folder / name
        now, then = (load_file(*folder.glob("*.safetensors")) for folder in exports)
        assert now.keys() == then.keys()
        for tensor in then:
            np.testing.assert_allclose(now[tensor], then[tensor], rtol=0, atol=1e-6, strict=True)
        # An int8 run also rounds the inputs of its products, which no export does.
        tolerance = 2e-2 if stored.settings.get("quantize") == "int8" else 1e-4
        for folder in exports:
            found = program.score(folder, stored.settings | {"device": "cpu"})
            assert found == pytest.approx(stored.seen["unseen"], abs=tolerance)


def test_a_run_resumes(stored):
    code = program.given_again(stored.settings)
    if stored.drifts:
        with pytest.raises(gd.InputError, match=r"arithmetic .* --allow-drift"):
            gd.resume(stored.run, **code)
    if stored.repacked:
        with pytest.raises(gd.InputError, match=r"packing was in order and is now best fit"):
            gd.resume(stored.run, **code)
    gd.resume(stored.run, allow_drift=stored.drifts, stop_after=program.STOP + 1, **code)
    record = gd.resume(stored.run, **code).record  # from today's snapshot, with no flag
    drifts = {resumption.step: resumption.drift for resumption in record.resumes}
    assert [step for step in drifts if drifts[step]] == ([program.STOP] if stored.drifts else [])
    assert_ends_as_the_unbroken_run(stored.run, stored)
    compared = gd.diff(stored.run, stored.folder / "unbroken", max_seconds=0)
    assert compared.settings == []
    assert stored.drifts or compared.step is None


def test_a_run_branches(stored, tmp_path):
    branch = gd.train(from_run=stored.run, out=tmp_path / "branch", **program.given_again(stored.settings))
    assert_ends_as_the_unbroken_run(branch.folder, stored)
    if stored.repacked:
        resumed = gd.resume(stored.run, allow_drift=True)
        assert journal(branch.folder)[-1]["fingerprint"] == journal(resumed.folder)[-1]["fingerprint"]


def test_a_run_replays(stored):
    found = gd.replay(stored.run, program.STOP, **program.given_again(stored.settings, rewarded=False))
    if stored.repacked:
        assert found.mismatch is not None
        return
    assert found.metrics.loss == pytest.approx(journal(stored.run)[program.STOP - 1]["loss"], rel=1e-2)
    assert stored.drifts or found.mismatch is None, MOVED


@pytest.mark.parametrize("stored", FIRST_TEXT, indirect=True)
def test_a_run_that_each_release_took_further_resumes_and_replays(stored, package_of):
    """Its snapshots are of several versions."""
    for step, commit in enumerate(list(history.RELEASES.values())[1:], program.STOP + 1):
        words = ["-m", "gpudrop", "resume", stored.run, f"--stop-after={step}", "--allow-drift"]
        python(package_of(commit), Path.cwd(), *words)
    gd.resume(stored.run, allow_drift=stored.drifts)
    assert_ends_as_the_unbroken_run(stored.run, stored)
    for line in journal(stored.run):
        found = gd.replay(stored.run, line["step"])
        assert found.metrics.loss == pytest.approx(line["loss"], rel=1e-2)
        assert stored.drifts or found.mismatch is None, MOVED


@pytest.mark.parametrize("stored", CPU_TEXTS, indirect=True)
def test_a_finished_run_has_its_best_model_is_drawn_and_is_taken_further(stored, tmp_path, monkeypatch):
    run = shutil.copytree(stored.folder / "unbroken", tmp_path / "finished")
    lines = journal(run)
    best = min(line["val_loss"] for line in lines if line.get("val_loss") is not None)
    assert gd.score(f"{run}@best", device="cpu").loss == pytest.approx(best, abs=1e-4)
    longer = gd.train(from_run=run, out=tmp_path / "longer", steps=len(lines) + 1)
    assert journal(longer.folder)[:-1] == journal(run) == lines
    monkeypatch.undo()
    assert gd.report(run, longer.folder, out=tmp_path / "both.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("release", history.RELEASES)
def test_a_release_reads_what_today_s_code_stores_or_asks_for_a_newer_gpudrop(release, package_of, tmp_path):
    """So a format cannot change and keep its version."""
    (tmp_path / "book.txt").write_text("one more line\n" * 50)
    run = gd.train(tmp_path / "book.txt", out=tmp_path / "run", model="bridge", steps=1, device="cpu")
    decoder = gd.load(run, device="cpu")
    decoder.save(tmp_path / "model")
    opening = """
import gpudrop as gd
for model in ("run", "model"):
    try:
        print(gd.fingerprint(gd.load(model, device="cpu").parameters()))
    except gd.InputError as error:
        print(error)
"""
    answers = python(package_of(history.RELEASES[release]), tmp_path, "-c", opening).splitlines()
    assert len(answers) == 2
    for answer in answers:
        assert answer == gd.fingerprint(decoder.parameters()) or "needs a newer gpudrop" in answer
