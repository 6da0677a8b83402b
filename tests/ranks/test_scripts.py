"""A user's script under a launcher, where every rank runs whatever is outside `gd.lead`."""

import sys

from tests.ranks.team import MPIEXEC, on_ranks, python, run

ONE_RANK_FAILS = """
import os, gpudrop as gd
gd.lead(int)
if os.environ["PMI_RANK"] == "1":
    raise OSError("a planted fault")
gd.lead(int)
"""


def test_a_rank_that_raises_between_two_runs_leaves_none_waiting():
    ended = run(MPIEXEC, "-n", 2, sys.executable, "-c", ONE_RANK_FAILS, MPIEXEC_TIMEOUT="30")
    assert (ended.returncode, "StateError: rank 1 has ended its program" in ended.stderr) == (1, True)


@on_ranks
def test_a_command_that_a_rank_starts_is_a_single_process():
    ended = run(*python(), "gpudrop", "--help")
    assert (ended.returncode, ended.stderr) == (0, "")
