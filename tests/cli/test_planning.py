import re
import threading

import gpudrop as gd
from gpudrop.cli import planning, terminal


def test_a_given_budget_is_not_taken_for_the_card(gpudrop, monkeypatch):
    monkeypatch.setattr("gpudrop.backend.select.why_no_cuda", lambda: "there is none")
    usual, given = gpudrop("plan").out, gpudrop("plan --memory 8GB").out
    assert ("8 GB card" in usual, "a card needs" in usual) == (True, False)
    assert "8 GB card" not in given
    assert "8.00 GB  a card needs about 1.6 GB more than its budget" in given


def test_a_slow_plan_tells_a_pipe_and_prints_the_same(gpudrop, monkeypatch):
    quick = gpudrop("plan --json")
    told, note, plan = threading.Event(), terminal.note, gd.plan
    monkeypatch.setattr(terminal, "_PATIENCE", 0)
    monkeypatch.setattr(terminal, "note", lambda text: (note(text), told.set()))
    monkeypatch.setattr(planning.gd, "plan", lambda *data, **flags: told.wait(60) and plan(*data, **flags))
    slow = gpudrop("plan --json")
    assert slow.out == quick.out
    assert slow.err.startswith("Planning the run")


def test_train_and_plan_count_an_adapter_s_parameters_alike(gpudrop):
    shape = "--context 8 --batch 2 --every 2 --steps 1 --device cpu"
    assert gpudrop(f"train book.txt {shape} --out base").status == 0
    job = f"book.txt --model base --lora 2 {shape}"
    planned, trained = gpudrop(f"plan {job}").out, gpudrop(f"train {job} --out run").err
    assert re.search(rf"parameters, and {planned.split()[0]} with adapters of rank 2", trained)
    assert "1 update of 4 rows of 8 tokens in 2 microbatches" in trained
