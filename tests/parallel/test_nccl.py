"""What NCCL does behind a run's back: it waits with no limit, and takes memory late."""

import pytest

import gpudrop as gd
from gpudrop.parallel.links import TimeLimit
from tests.parallel.team import MPIEXEC, python, run

# Rank 1 sticks in a call of NCCL. Only one rank has a short limit, which says whose wait is on trial.
STUCK = """
import os, sys, time, gpudrop as gd
from tests.emulator.nccl.api import Nccl
call, impatient = sys.argv[1:]
if os.environ["PMI_RANK"] == impatient:
    os.environ["GPUDROP_NCCL_TIMEOUT"] = "2"
if os.environ["PMI_RANK"] == "1":
    setattr(Nccl, call, lambda self: time.sleep(600))
config = gd.DecoderConfig.preset("bridge")
gd.lead(lambda: bool(gd.CutTrainer(config, gd.Cut(range(1)), gd.AdamW, device="cuda")))
"""
TAKEN_LATE = """
import functools, gpudrop as gd
from gpudrop.backend.dtypes import FLOAT32
from gpudrop.backend.select import select
from gpudrop.parallel.launch import world
from gpudrop.runs import environment as team

def all_to_all(ranks):
    backend = ranks.backend("cuda")
    words, others = backend.zeros((3,), FLOAT32), {0, 1, 2} - {ranks.rank}
    sends = [(words[ranks.rank : ranks.rank + 1], rank) for rank in others]
    ranks.link(backend).exchange(sends, [(words[rank : rank + 1], rank) for rank in others])

def work():
    ranks, backend = world(), select("cuda")
    surveyed = team.survey(ranks, backend, None)
    ranks.call(all_to_all, functools.partial(all_to_all, ranks))
    print(surveyed - backend.room())

team._check = lambda backend, spec: backend.room()
gd.lead(work)
"""


def on_cards(count, folder, program, *arguments):
    (script := folder / "script.py").write_text(program)
    line = [*python("cuda", "--cards", str(count)), script, *arguments]
    return run(MPIEXEC, "-n", count, *line, MPIEXEC_TIMEOUT="60", TMPDIR=str(folder))


@pytest.mark.thorough
@pytest.mark.emulated
@pytest.mark.parametrize(
    ("call", "rank", "what"),
    [
        ("ncclCommInitRankConfig", 0, "join the other ranks"),
        ("ncclGroupEnd", 0, "finish a transfer"),
        ("ncclGroupEnd", 1, "start a transfer"),
        ("ncclCommDestroy", 1, "close"),
    ],
)
def test_a_wait_that_outlasts_the_limit_ends_all_ranks_and_is_named(tmp_path, call, rank, what):
    ended = on_cards(2, tmp_path, STUCK, call, rank)
    assert f"Error: rank {rank} failed: NCCL took over 2 seconds to {what};" in ended.stderr
    assert ended.returncode != 0
    assert "TIMED OUT" not in ended.stdout + ended.stderr


@pytest.mark.parametrize("seconds", ["0", "-1", "nan", "10m"])
def test_a_limit_that_is_no_time_is_refused(monkeypatch, seconds):
    monkeypatch.setenv("GPUDROP_NCCL_TIMEOUT", seconds)
    with pytest.raises(gd.InputError, match="GPUDROP_NCCL_TIMEOUT must be a number of seconds"):
        TimeLimit(print)


@pytest.mark.emulated
def test_nccl_takes_no_memory_after_the_free_memory_is_measured(tmp_path):
    ended = on_cards(3, tmp_path, TAKEN_LATE)
    assert (ended.returncode, ended.stdout) == (0, "0\n"), ended.stderr
