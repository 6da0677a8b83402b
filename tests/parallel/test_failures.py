import sys
import time

import psutil
import pytest

import gpudrop as gd
from gpudrop.parallel.launch import launched
from gpudrop.runs import loop
from tests.parallel.team import MPIEXEC, python, run
from tests.parallel.tools import SETTINGS, write_answers
from tests.runs.tools import flags, outcome, snapshots

SAVING = SETTINGS | {"save_every": 1, "eval_every": 0}


@pytest.fixture
def broken(tmp_path, monkeypatch):
    """Resumes a run on two ranks with a fault. Checks that all end soon, and that the run goes on unharmed."""
    monkeypatch.setattr(loop, "report", lambda run: None)
    data, folder = write_answers(tmp_path), tmp_path / "run"

    def resume(rank, how, where):
        gd.train(data, out=folder, stop_after=1, **SAVING)
        program = [*python(), "tests.parallel.faulty", tmp_path, rank, how, where, "resume", folder]
        ended = run("sh", "-c", 'LAUNCHER=$$ exec "$@"', "sh", MPIEXEC, "-n", 2, *program)
        ranks = [int(path.read_text()) for path in tmp_path.glob("pid-*")]
        while any(map(alive, ranks)) and time.time() - (tmp_path / "fault").stat().st_mtime < 30:
            time.sleep(0.05)
        assert time.time() - (tmp_path / "fault").stat().st_mtime < 30
        assert ended.returncode != 0
        assert "0" not in statuses(tmp_path)
        saved = snapshots(folder)[-1]
        gd.load(folder, device="cpu")
        assert outcome(gd.resume(folder)) == outcome(gd.train(data, out=tmp_path / "unbroken", **SAVING))
        return ended, saved

    return resume


def alive(pid):
    """A process shows as a zombie once its main thread has ended, and holds its locks until the last one has."""
    try:
        process = psutil.Process(pid)
        return process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1
    except psutil.NoSuchProcess:
        return False


def statuses(folder):
    return [path.read_text() for path in folder.glob("status-*")]


@pytest.mark.parametrize(
    ("rank", "where", "last"),
    [
        pytest.param(1, "start", 1, marks=pytest.mark.thorough),
        (0, "step", 2),
        pytest.param(1, "gathering", 3, marks=pytest.mark.thorough),
    ],
)
def test_when_one_rank_raises_all_exit_and_the_cause_is_told_once(broken, rank, where, last):
    ended, saved = broken(rank, "raise", where)
    assert (ended.stderr.count("OSError: a planted fault"), saved) == (1, last)
    assert ("Error: rank 1 failed" in ended.stderr) == (rank == 1)


@pytest.mark.parametrize(
    ("rank", "where", "last"),
    [
        pytest.param(0, "start", 1, marks=pytest.mark.thorough),
        (1, "step", 2),
        pytest.param(0, "writing", 3, marks=pytest.mark.slow),
    ],
)
def test_when_one_rank_is_killed_all_exit(broken, rank, where, last):
    assert broken(rank, "kill", where)[1] == last


@pytest.mark.thorough
def test_a_rank_that_fails_does_not_wait_long_for_one_that_is_stuck(broken):
    ended, _ = broken(0, "stall", "start")
    assert "Error: rank 1 failed" in ended.stderr


@pytest.mark.parametrize(
    ("how", "status"),
    [
        ("ctrl-c", "130"),
        pytest.param("terminate", "143", marks=pytest.mark.slow),
        pytest.param("hang-up", "129", marks=pytest.mark.thorough),
    ],
)
def test_a_signal_saves_the_update_in_hand_and_stops_all(broken, tmp_path, how, status):
    ended, saved = broken(1, how, "step")
    assert (saved, statuses(tmp_path)) == (3, [status] * 2)
    assert ended.stderr.count("To go on: gpudrop resume") == 1


def test_rank_0_alone_prints_and_says_that_ranks_are_idle(tmp_path):
    settings = flags(SETTINGS | {"every": 1, "steps": 2})
    ended = run(
        MPIEXEC,
        "-n",
        2,
        *python(),
        "gpudrop",
        "train",
        write_answers(tmp_path),
        *settings,
        "--out",
        tmp_path / "run",
    )
    lines = (ended.stdout + ended.stderr).splitlines()
    assert (ended.returncode, len(lines)) == (0, len(set(lines)))
    assert "idle 50% of the time" in ended.stderr
    assert "--batch 1 --every 2 --lanes 2" in ended.stderr


def test_a_mistake_is_told_once():
    line = [*python(), "gpudrop", "train"]
    ended = run(MPIEXEC, "-n", 2, *line, "--evry", 2)
    assert (ended.returncode, ended.stderr.count("--evry")) == (2, 1)
    ended = run(MPIEXEC, "-n", 1, *line, "--seed", 1, ":", "-n", 1, *line, "--seed", 2)
    assert (ended.returncode, ended.stderr.count("the ranks were given different arguments")) == (2, 1)


@pytest.mark.emulated
@pytest.mark.parametrize(
    ("second", "refusal"),
    [
        (["--cards", "2", "--card", "sm_90"], "choose cards of one model"),
        ([], "launch one process for each card"),
    ],
)
def test_each_rank_needs_its_own_card_of_one_model(tmp_path, second, refusal):
    line = ["gpudrop", "train", write_answers(tmp_path), "--model", "bridge", "--out", tmp_path / "run"]
    ended = run(MPIEXEC, "-n", 1, *python("cuda"), *line, ":", "-n", 1, *python("cuda", *second), *line)
    assert (ended.returncode, ended.stderr.count(refusal)) == (2, 1)
    assert not (tmp_path / "run").exists()


WITHOUT_MPI = "import sys; sys.modules['mpi4py'] = None; from gpudrop.cli import main; main()"


def test_one_process_needs_no_mpi_and_several_say_how_to_get_it(tmp_path):
    line = [sys.executable, "-c", WITHOUT_MPI, "train", write_answers(tmp_path), *flags(SETTINGS), "--out"]
    assert run(*line, tmp_path / "one", SLURM_PROCID="0", SLURM_NTASKS="4").returncode == 0
    ended = run(*line, tmp_path / "two", SLURM_PROCID="0", SLURM_STEP_NUM_TASKS="2")
    assert (ended.returncode, ended.stderr.count('pip install ".[mpi]"')) == (2, 1)


def test_a_launcher_of_another_mpi_is_refused():
    ended = run(*python(), "gpudrop", "train", OMPI_COMM_WORLD_RANK="0", OMPI_COMM_WORLD_SIZE="2")
    assert (ended.returncode, "2 processes were launched, but MPI sees 1" in ended.stderr) == (2, True)
    assert launched().size == 1
