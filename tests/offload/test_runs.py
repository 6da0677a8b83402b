import logging

import pytest

import gpudrop as gd
from gpudrop.backend.cuda.cublas import workspace_bytes
from gpudrop.backend.select import select
from gpudrop.memory.budget import LATE_ALLOWANCE
from gpudrop.runs import loop
from tests import emulator
from tests.parallel.team import team
from tests.parallel.tools import write_answers
from tests.runs.tools import BOOK, outcome

SETTINGS = {"device": "cuda", "context": 16, "batch": 1, "every": 3, "lanes": 2, "steps": 3, "dropout": 0.25}
SETTINGS |= {"val_fraction": 0.05, "eval_every": 3}


@pytest.fixture(autouse=True)
def _no_pictures(monkeypatch):
    monkeypatch.setattr(loop, "report", lambda run: None)


@pytest.fixture(params=["full", "qlora"])
def settings(request, tmp_path):
    chosen = {"data": write_answers(tmp_path), "model": "bridge", **SETTINGS}
    if request.param == "full":
        return chosen
    base = gd.train(**chosen | {"device": "cpu", "steps": 1}, out=tmp_path / "base")
    return chosen | {"model": base.folder, "lora": 2, "lora_dropout": 0.1, "quantize": "nf4"}


def train(**settings):
    return gd.train(**settings)


def test_a_run_may_change_its_offload_at_each_resume_and_is_replayed(settings, tmp_path):
    unbroken = gd.train(**settings, out=tmp_path / "unbroken")
    run = gd.train(**settings, out=tmp_path / "run", offload=["moments", "weights"], stop_after=1)
    assert run.record.settings.offload == "weights,moments"
    gd.resume(run, offload="auto", stop_after=2)
    run = gd.resume(run, offload="all", recompute="block", host_memory="1GB")
    assert outcome(run) == outcome(unbroken)
    assert run.record.identity == unbroken.record.identity
    assert gd.replay(run, 3).mismatch is None


@pytest.mark.two_gpus
@pytest.mark.parametrize(
    ("settings", "offload", "cut"),
    [
        ("full", "all", None),
        ("full", "gradients", None),
        ("qlora", "masters", None),
        ("qlora", "all", "0:1"),
        pytest.param("full", "masters", None, marks=pytest.mark.thorough),
        pytest.param("full", "all", "0:1", marks=pytest.mark.thorough),
        pytest.param("qlora", "all", None, marks=pytest.mark.thorough),
        pytest.param("qlora", "gradients", None, marks=pytest.mark.thorough),
    ],
    indirect=["settings"],
)
@pytest.mark.slow
def test_two_ranks_that_offload_leave_the_run_of_one_that_does_not(settings, offload, cut, tmp_path):
    one = gd.train(**settings, out=tmp_path / "one")
    flags = {"offload": offload, "recompute": "block", "cut": cut}
    assert outcome(team(2, "cuda").run(train, **settings, **flags, out=tmp_path / "two")) == outcome(one)


@pytest.fixture
def wide(tmp_path):
    """A model that is large beside cuBLAS's workspace."""
    (book := tmp_path / "book.txt").write_bytes(BOOK)
    shape = {"width": 64, "layers": 8, "ffn_width": 512}
    return {
        "data": book,
        "model": "tiny",
        "shape": shape,
        **SETTINGS,
        "every": 1,
        "lanes": 1,
        "steps": 2,
        "val_fraction": 0.02,
    }


@pytest.mark.emulated
def test_a_run_that_the_card_cannot_hold_offloads_by_itself_and_says_so(wide, tmp_path, caplog):
    roomy, backend = gd.train(**wide, out=tmp_path / "roomy"), select("cuda")
    least, taken = gd.plan(**wide, recompute="block").peak_bytes, backend.card.memory - backend.room()
    with emulator.memory_limit(taken + least * 2 // 3), caplog.at_level(logging.WARNING):
        crowded = gd.train(**wide, out=tmp_path / "crowded")
        with pytest.raises(gd.OutOfMemoryError, match="close other programs"):
            gd.train(**wide, out=tmp_path / "refused", offload="none")
    assert "the card cannot hold the run, so --offload " in caplog.text
    assert outcome(crowded) == outcome(roomy)
    assert crowded.record.settings == roomy.record.settings


def test_a_resume_in_less_memory_recomputes_before_it_offloads(wide, tmp_path, caplog):
    wide |= {"batch": 8}
    run = gd.train(**wide, out=tmp_path / "run", stop_after=1)
    run = gd.resume(run, memory=gd.plan(**wide, recompute="block").peak_bytes)
    assert (run.record.settings.recompute, "--offload" in caplog.text) == (
        "7",
        False,
    )  # the last of 8 saves nothing


def test_ranks_share_the_host_s_budget(wide):
    assert gd.plan(**wide, ranks=2, host_memory="2GB").host_budget_bytes == 2**30


def test_what_fits_nowhere_is_refused_before_anything_is_made(wide, tmp_path):
    workspace = workspace_bytes(select("cuda").card)  # on some cards, most of the peak
    memory = workspace + (gd.plan(**wide).peak_bytes - workspace) * 2 // 3
    with pytest.raises(gd.InputError, match=r"of RAM, and --host-memory is 1\.00 MB"):
        gd.train(**wide, out=tmp_path / "run", memory=memory, host_memory="1MB")
    assert not (tmp_path / "run").exists()


@pytest.mark.emulated
def test_eval_and_sample_run_a_model_that_is_larger_than_the_card(wide, tmp_path, caplog):
    run, backend = gd.train(**wide | {"device": "cpu"}, out=tmp_path / "run"), select("cuda")
    options = {"device": "cuda", "dtype": "float32"}

    def results(**flags):
        return gd.score(run, **options, **flags), "".join(
            gd.sample(run, "ab", max_tokens=3, **options, **flags)
        )

    expected, weights = results(), 4 * run.record.config.parameter_count
    assert "--offload" not in caplog.text
    assert backend.room() > LATE_ALLOWANCE
    with emulator.memory_limit(backend.card.memory - backend.room() + 4 * 2**20 + weights * 2 // 3):
        assert results() == expected
        with pytest.raises(
            gd.OutOfMemoryError,
            match=r"even with --offload all .* --host-memory is 1\.00 KB.* --quantize int8",
        ):
            results(host_memory="1KB")
        with pytest.raises(gd.InputError, match=r"--host-memory is 1\.00 KB"):
            results(host_memory="1KB", offload="all")
    assert caplog.text.count("the card cannot hold the model, so --offload weights") == 2
    assert gd.load(run, **options, offload="weights").parameters()["final_gain"].data.on_host
