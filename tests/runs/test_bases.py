"""What is made from a stored model does not lose it, and tells no more of this machine than was typed."""

import errno
import os
import shutil
from pathlib import Path

import numpy as np
import pytest

import gpudrop as gd
from gpudrop import cli
from gpudrop.checkpoints import snapshot_files
from gpudrop.checkpoints.models import open_model
from tests.data.tools import chat, jsonl, write
from tests.formats.families import BATCH
from tests.formats.tools import edit_weights, write_base
from tests.runs.tools import BOOK, edit_json, outcome, snapshot
from tests.support import shaken

SMALL = {"device": "cpu", "context": 24, "batch": 1, "steps": 4, "lr": 0.01, "val_fraction": 0.1}


@pytest.fixture(autouse=True)
def _project(tmp_path, monkeypatch):
    """The cache is each test's own, as it notes where bases were."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.chdir(write(tmp_path / "private" / "project" / "book.txt", BOOK[:300]).parent)
    write_base(Path("base"), context=32)


def tune(out, model="base", **changes):
    return gd.train("book.txt", out=out, model=model, **SMALL | changes)


def logits(model, **options):
    return gd.load(model, device="cpu", **options).logits(BATCH.inputs % 256).numpy()


def adapter_on(model):
    return shaken(gd.load(model, device="cpu", lora=gd.LoRA(2)))


def finish_and_prune(run):
    gd.resume(run, keep=1, eval_every=0)
    assert not snapshot(run, 1).exists()


def replace_base():
    edit_weights(Path("base"), lambda tensors: tensors.update({"model.norm.weight": np.ones(12)}))


def no_link(source, target):
    raise OSError(errno.EXDEV, os.strerror(errno.EXDEV))


@pytest.mark.parametrize("has_links", [True, False])
def test_an_adapter_outlives_the_snapshot_that_it_adapts(monkeypatch, has_links):
    if not has_links:
        monkeypatch.setattr(os, "link", no_link)
    first = tune("first", stop_after=1, eval_every=0)
    unbroken = tune("unbroken", "first", lora=2)
    tune("adapter", "first", lora=2, stop_after=2)
    (kept,) = Path("adapter").glob("base-*/model.safetensors")
    assert kept.samefile(snapshot(first, 1) / "model.safetensors") == has_links
    finish_and_prune(first)
    shutil.rmtree("first")
    assert outcome(gd.resume("adapter")) == outcome(unbroken)
    assert gd.replay("adapter", 1).mismatch is None
    assert open_model("adapter").base.tokenizer().description == first.record.tokenizer
    np.testing.assert_allclose(logits(gd.export("adapter", "merged")), logits("adapter"), atol=1e-4)


def test_what_goes_on_from_such_an_adapter_keeps_the_base_too():
    tune("first")
    tune("adapter", "first@best", lora=2)
    gd.train(from_run="adapter", out="branch", steps=6)
    tune("further", "adapter", keep=1, eval_every=0)
    expected = logits("branch"), logits("further")
    shutil.rmtree("first")
    shutil.rmtree("adapter")
    np.testing.assert_array_equal((logits("branch"), logits("further")), expected)
    assert gd.replay("further", 1).mismatch is None


def test_a_full_fine_tune_replays_its_first_update_once_its_base_is_pruned():
    first = tune("first", stop_after=1, eval_every=0)
    second = tune("second", "first", keep=1, eval_every=0)
    finish_and_prune(first)
    assert not snapshot(second, 0).exists()
    assert gd.replay(second, 1).mismatch is None


def test_an_adapter_is_saved_with_a_snapshot_that_was_pruned_since_it_loaded():
    first = tune("first", stop_after=1, eval_every=0)
    model = adapter_on("first")
    finish_and_prune(first)
    model.save("saved")
    model.save("saved")
    np.testing.assert_array_equal(logits("saved"), model.logits(BATCH.inputs % 256).numpy())


def test_a_folder_of_runs_and_their_base_may_be_renamed(tmp_path, monkeypatch):
    tune("runs/adapter", lora=2)
    gd.train(from_run="runs/adapter", out="runs/branch", steps=6)
    adapter_on("base").save("models/saved")
    names = "runs/adapter", "runs/branch", "models/saved"
    expected = [logits(name) for name in names]
    project = Path.cwd()
    monkeypatch.chdir(tmp_path)
    project.rename("renamed")
    np.testing.assert_array_equal([logits(Path("renamed", name)) for name in names], expected)
    assert gd.export("renamed/runs/adapter", "peft", format="peft").is_dir()
    assert gd.replay("renamed/runs/branch", 1, data="renamed/book.txt").mismatch is None


@pytest.mark.parametrize(
    "line",
    [
        "eval run --device cpu",
        "sample run --device cpu --max-tokens 2",
        "export run out --format peft",
        "replay run --step 1",
        "resume run",
        "train --from run --out branch",
        "train book.txt --model run --steps 1 --context 24 --device cpu",
    ],
)
def test_base_names_any_copy_with_the_right_hash(line, capsys):
    def status(*more):
        with pytest.raises(SystemExit) as ending:
            cli.main([*line.split(), *more])
        return ending.value.code, capsys.readouterr().err

    tune("run", lora=2, stop_after=2)
    shutil.copytree("base", "copy")
    replace_base()
    refused, said = status()
    assert (refused, "has other weights now; say where it is with --base" in said) == (2, True), said
    refused, said = status("--base", "base")
    assert (refused, "--base base has other weights" in said) == (2, True), said
    assert status("--base", "copy")[0] == 0


def test_a_resume_and_a_branch_remember_where_the_base_is(tmp_path, monkeypatch):
    unbroken, run = tune("unbroken", lora=2), tune("run", lora=2, stop_after=2)
    expected = logits(unbroken)
    Path("base").rename("moved")
    gd.train(from_run=run, out="branch", base="moved")
    gd.resume(run, base="moved")
    assert outcome(run) == outcome(unbroken)
    project = Path.cwd()
    monkeypatch.chdir(tmp_path)
    np.testing.assert_array_equal([logits(project / "run"), logits(project / "branch")], [expected] * 2)


def test_a_revision_that_the_hub_no_longer_has_is_named_with_base(monkeypatch):
    def gone(*_, **__):
        raise OSError("there is no such revision")

    def from_the_hub(record):
        record["recipe"]["model"]["adaptation"]["base"]["address"] = "owner/name@0123abc"

    monkeypatch.setattr("huggingface_hub.snapshot_download", gone)
    edit_json(tune("run", lora=2, stop_after=1).folder / "run.json", from_the_hub)
    with pytest.raises(gd.InputError, match="no such revision; say where it is with --base"):
        gd.resume("run")
    assert snapshot(gd.resume("run", base="base"), 4).is_dir()


def test_the_base_is_hashed_as_it_loads():
    shutil.copytree("base", "copy")
    model = adapter_on("base")
    replace_base()
    model.save("saved")
    with pytest.raises(gd.InputError, match="has other weights now"):
        logits("saved")
    np.testing.assert_array_equal(logits("saved", base="copy"), model.logits(BATCH.inputs % 256).numpy())


@pytest.mark.parametrize("name", ["base", "run", "adapter"])
def test_a_saved_adapter_opens_after_a_chdir_and_holds_no_path_that_was_not_typed(
    tmp_path, monkeypatch, name
):
    if name != "base":
        tune(name, lora=2 if name == "adapter" else None, steps=1)
    model = gd.load(name, device="cpu", lora=gd.LoRA(2))
    monkeypatch.chdir(tmp_path)
    shaken(model).save("saved")
    np.testing.assert_array_equal(logits("saved"), model.logits(BATCH.inputs % 256).numpy())
    for file in Path("saved").rglob("*.safetensors"):
        assert b"private" not in file.read_bytes()


@pytest.mark.posix("they read permission bits")
@pytest.mark.parametrize(
    ("data", "val", "folder", "expected"),
    [
        (0o600, None, 0o755, 0o600),
        (0o640, None, 0o755, 0o640),
        (0o644, None, 0o755, 0o644),
        (0o644, None, 0o700, 0o600),
        (0o644, 0o600, 0o755, 0o600),
    ],
)
def test_the_copy_of_the_validation_records_is_no_more_readable_than_they_are(data, val, folder, expected):
    def records(name, mode):
        if mode is not None:
            write(Path(name), jsonl(chat(f"{name} {n}?", "the end") for n in range(20))).chmod(mode)
            return name
        return None

    chats, held_out = records("own/chats.jsonl", data), records("own/held.jsonl", val)
    Path("own").chmod(folder)
    before = os.umask(0o022)
    try:
        gd.train(chats, val=held_out, out="run", model="base", steps=1, context=64, device="cpu")
    finally:
        os.umask(before)
    assert Path("run/validation.safetensors").stat().st_mode & 0o777 == expected


@pytest.mark.parametrize("lora", [None, 2])
def test_a_base_that_holds_a_nan_is_refused_as_that(lora):
    edit_weights(Path("base"), lambda tensors: tensors.update({"model.norm.weight": np.full(12, np.nan)}))
    with pytest.raises(gd.InputError, match=r"base is damaged: its weight \S+ has values that are NaN"):
        tune("run", lora=lora)
    assert not Path("run").exists()


def test_a_branch_that_a_full_disk_ends_at_once_is_not_said_to_resume(monkeypatch, capsys):
    def full(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    tune("run", stop_after=2)
    monkeypatch.setattr(snapshot_files, "write_tensors", full)
    with pytest.raises(SystemExit, match="2"):
        cli.main(["train", "--from", "run", "--out", "branch"])
    said = capsys.readouterr().err
    assert os.strerror(errno.ENOSPC) in said
    assert "resume" not in said
    assert not Path("branch/run.json").exists()
