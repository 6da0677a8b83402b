"""A small part of the sweep, so that the script is known to work."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from gpudrop.backend.cuda import compiler
from tests.faults.__main__ import arguments_by_fault
from tests.faults.patterns import faults
from tests.faults.trial import families_using


def sweep(*options):
    command = [sys.executable, "-m", "tests.faults", "--jobs=2", *map(str, options)]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    rows = re.findall(r"^(\w+)((?: +\d+){4})$", done.stdout, re.MULTILINE)
    assert rows, done.stderr
    return done.returncode, {kind: [int(count) for count in counts.split()] for kind, counts in rows}


def test_each_kind_of_fault_is_found_by_its_pattern_and_only_in_code():
    source = """// An i64, if (at < size), and a __syncthreads();
    for (i64 at = 0; at < size; ++at) {
      if (at + 1 >= size) continue;
      if (at < left) store(y, size - at, load<N>(x + min(at, last), N));
      ptx::wait_for_copies();
      __syncwarp();
      if (whole && seen) return;
      tiles = (size + N - 1) / N;
      mean = x[max(at, first)] / max(count, 1);
    }\n"""
    changes = [
        (fault.kind, *re.findall(r"\[-(.*)-\]\{\+(.*)\+\}", fault.name)) for fault in faults({"a.cu": source})
    ]
    assert changes == [
        ("barrier", ("__syncwarp();", ";")),
        ("wait", ("ptx::wait_for_copies();", ";")),
        ("bounds", ("at + 1 >= size", "false")),
        ("bounds", ("at < left", "true")),
        ("bounds", (", last", ", 0x7fffffff")),
        ("bounds", (", first", ", -0x7fffffff")),
        ("bounds", ("size - at", "8")),
        ("index", ("i64", "int")),
        ("ceiling", (" + N - 1", "")),
        ("shortcut", ("whole", "true")),
        ("shortcut", ("seen", "true")),
    ]


def test_every_source_file_is_tried_by_the_tests_of_some_family():
    assert all(families_using(file) for file in compiler.sources())
    assert families_using("common/warp_rows.cuh") == {"attention", "decode"}


def test_every_argument_of_equivalence_is_about_a_fault_that_can_still_be_planted():
    assert arguments_by_fault().keys() - {fault.name for fault in faults(compiler.sources())} == set()


@pytest.mark.thorough
@pytest.mark.emulated
def test_a_sample_of_planted_faults_is_caught():
    status, counts = sweep("--file=transpose.cu", "--file=common/tiles.cuh", "--kind=barrier", "--kind=wait")
    assert (status, counts["barrier"], counts["wait"]) == (0, [5, 5, 0, 0], [1, 1, 0, 0])
    status, counts = sweep("--file=transpose.cu", "--kind=index")
    assert (status, counts["index"]) == (0, [2, 2, 0, 0])


@pytest.mark.thorough
@pytest.mark.emulated
def test_a_survivor_fails_the_sweep_unless_it_has_an_argument(tmp_path):
    (tmp_path / "none.toml").write_text("equivalent = []")
    status, counts = sweep("--file=clip.cu", "--kind=bounds", "--arguments", tmp_path / "none.toml")
    assert (status, counts["bounds"]) == (1, [2, 1, 0, 1])
    status, counts = sweep("--file=clip.cu", "--kind=bounds")
    assert (status, counts["bounds"]) == (0, [2, 1, 1, 0])
