"""The recipe is the one description of a run: flags reach it through their table, and a resume only reads it."""

import ast
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from msgspec.structs import asdict

import gpudrop as gd
from gpudrop.checkpoints.folder import open_run
from gpudrop.data import store
from gpudrop.data.tokenize.tokenizer import ByteTokenizer
from gpudrop.flags import FLAGS
from gpudrop.runs import resolve
from tests.runs.tools import BOOK, GROUPED, column, flags, outcome

UNUSUAL = {
    "freeze": ["embedding"],
    "encoding": "utf-8",
    "val_fraction": 0.2,
    "context": 12,
    "batch": 3,
    "every": 4,
    "lanes": 2,
    "steps": 5,
    "optimizer": "muon",
    "lr": 0.02,
    "schedule": "wsd",
    "min_lr": 0.01,
    "warmup": 1,
    "beta1": 0.5,
    "beta2": 0.6,
    "momentum": 0.7,
    "weight_decay": 0.3,
    "clip": 0.4,
    "dropout": 0.1,
    "attention_dropout": "1:0.0,5:0.2",
    "embedding_dropout": 0.25,
    "seed": 9,
    "dtype": "float64",
}


def test_each_flag_comes_back_from_its_place_in_the_stored_recipe(train):
    record = open_run(train(**UNUSUAL, stop_after=1)).record
    assert {name: record.recipe.at(FLAGS[name].place) for name in UNUSUAL} == UNUSUAL
    assert UNUSUAL.items() <= asdict(record.settings).items()
    assert not record.flags.keys() & UNUSUAL.keys()


def test_what_a_resume_may_change_is_no_part_of_the_recipe_or_the_identity(grouped):
    changes = {"eval_every": 1, "save_every": 1, "keep": 5, "recompute": "block", "memory": "1GB"}
    plain, other = grouped(steps=1).record, grouped(steps=1, **changes).record
    assert (plain.recipe, plain.identity) == (other.recipe, other.identity)
    assert [name for name, row in FLAGS.items() if row.changeable and row.place] == []
    assert grouped(steps=1, seed=1).record.identity != plain.identity


def test_a_resume_resolves_nothing(grouped, monkeypatch):
    unbroken, stopped = grouped(), grouped(stop_after=2)
    monkeypatch.delattr(resolve.Resolution, "__init__")
    assert outcome(gd.resume(stopped)) == outcome(unbroken)


def test_an_unchanged_file_that_gives_other_tokens_is_drift_and_a_changed_one_is_refused(
    grouped, book, monkeypatch
):
    run, encode = grouped(stop_after=2), ByteTokenizer.encode_pieces
    validation = gd.score(run, device="cpu").targets
    monkeypatch.setattr(store, "READING", store.READING + 1)
    monkeypatch.setattr(ByteTokenizer, "encode_pieces", lambda *given: [ids[::20] for ids in encode(*given)])
    book.write_bytes(BOOK + b"more")
    with pytest.raises(gd.InputError, match="the data has changed"):
        gd.resume(run, allow_drift=True)
    book.write_bytes(BOOK)
    with pytest.raises(gd.InputError, match=r"the data now gives different tokens .* --allow-drift"):
        gd.resume(run)
    gd.resume(run, allow_drift=True, stop_after=4)
    record = gd.resume(run).record
    assert [resumption.drift for resumption in record.resumes] == [True, False]
    assert gd.score(run, device="cpu").targets == validation
    assert gd.replay(run, 6).mismatch is None


def reworded(source):
    """With every sentence in capitals. A sentence is a string with one of some small words in it."""
    tree = ast.parse(source)
    for node in ast.walk(tree):
        if isinstance(node, ast.Constant) and re.search(r"(^| )(the|with|of|is) ", str(node.value)):
            node.value = re.sub(r"(?<!%)[a-z]", lambda letter: letter[0].upper(), node.value)
    return ast.unparse(tree)


@pytest.mark.slow
def test_the_manual_s_new_flag_works_and_neither_it_nor_new_words_stop_an_older_run(
    grouped, book, tmp_path, pytestconfig
):
    """The manual's patch is applied to a copy of the package, in which every message is reworded too."""
    unbroken, stopped = grouped(), grouped(stop_after=2)
    copy = tmp_path / "copy"
    shutil.copytree(Path(gd.__file__).parent, copy / "gpudrop", ignore=shutil.ignore_patterns("__pycache__"))
    page = (pytestconfig.rootpath / "docs" / "internals" / "recipe.md").read_text("utf-8")
    hunks = re.findall(r"^# (gpudrop/\S+)\n (.+)\n\+(.+)\n", page, re.M)
    assert len({path for path, _, _ in hunks}) == 2
    for path, before, added in hunks:
        source = (copy / path).read_text("utf-8")
        assert source.count(f"{before}\n") == 1
        (copy / path).write_text(source.replace(f"{before}\n", f"{before}\n{added}\n"), "utf-8")
    for package in ("base", "checkpoints", "data", "memory", "runs", "training"):
        for file in (copy / "gpudrop" / package).rglob("*.py"):
            file.write_text(reworded(file.read_text("utf-8")), "utf-8")

    def gpudrop(*words):
        command = [sys.executable, "-m", "gpudrop", *map(str, words)]
        subprocess.run(command, cwd=copy, env=os.environ | {"PYTHONPATH": str(copy)}, check=True)

    gpudrop("resume", stopped.folder)
    assert outcome(stopped) == outcome(unbroken)
    gpudrop("train", book, *flags(GROUPED), "--eps", 0.1, "--out", tmp_path / "new")
    assert column(tmp_path / "new", "fingerprint")[0] != column(unbroken, "fingerprint")[0]


def test_a_branch_keeps_its_parent_s_recomputation_until_its_shape_changes(grouped, tmp_path):
    parent = grouped(recompute="block", stop_after=2)
    same, other = (
        gd.train(from_run=parent, out=tmp_path / str(batch), batch=batch, stop_after=3) for batch in (2, 1)
    )
    assert (same.record.settings.recompute, other.record.settings.recompute) == ("block", "none")
