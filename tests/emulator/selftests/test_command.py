"""python -m tests.emulator, and what only a new process can show."""

import json
import os
import subprocess
import sys
from pathlib import Path

from tests.emulator.selftests.tools import compile_cubin

ROOT = Path(__file__).parents[3]
SOURCE = 'extern "C" __global__ void subject(float* y) { y[threadIdx.x] = 4; }'
LAUNCH = """
import sys, cupy
y = cupy.empty(8, "float32")
cupy.RawModule(path=sys.argv[1]).get_function("subject")((1,), (int(sys.argv[2]),), (y,))
"""


def python(*arguments, **environment):
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, cwd=ROOT, env=os.environ | environment, capture_output=True, text=True)


def script(folder, text):
    (folder / "program.py").write_text(text)
    return folder / "program.py"


def test_a_script_runs_a_cubin_from_an_earlier_process_and_keeps_its_exit_code(tmp_path):
    program = script(tmp_path, LAUNCH + "print(y.get().sum(), sys.argv[3:]); sys.exit(3)")
    options = "--card", "sm_75", "--order", "5", "--stats", tmp_path / "stats.json"
    result = python("-m", "tests.emulator", *options, program, compile_cubin(SOURCE, "sm_75"), 8, "--card")
    assert (result.returncode, result.stdout, result.stderr) == (3, "32.0 ['--card']\n", "")
    assert json.loads((tmp_path / "stats.json").read_text())["launches"] == {"subject": 1}


def test_a_fault_fails_a_program_that_never_waited_for_it(tmp_path):
    result = python("-m", "tests.emulator", script(tmp_path, LAUNCH), compile_cubin(SOURCE), 9)
    assert result.returncode == 1
    assert "EmulatorError: out of bounds in subject, block (0, 0, 0), thread (8, 0, 0)" in result.stderr


def test_a_module_runs_by_name():
    result = python("-m", "tests.emulator", "calendar", "2000", "2")
    assert (result.returncode, result.stdout.split()[:2]) == (0, ["February", "2000"])


def test_an_emulated_program_does_not_see_the_cache_of_real_runs(tmp_path):
    program = script(tmp_path, "import platformdirs; print(platformdirs.user_cache_dir('gpudrop'))")
    result = python("-m", "tests.emulator", program, XDG_CACHE_HOME=str(tmp_path))
    assert result.stdout.strip() == str(tmp_path / "gpudrop-emulator" / "programs" / "gpudrop")


def test_looking_for_a_real_gpu_leaves_installing_possible():
    steps = "e.real_gpu_present(); e.install('sm_90'); e.install(); import cupy"
    result = python(
        "-c", f"from tests import emulator as e; {steps}; print(cupy.cuda.Device().compute_capability)"
    )
    assert result.stdout == "90\n"


def test_installing_after_cupy_is_refused():
    result = python("-c", "import cupy; from tests import emulator; emulator.install()")
    assert "must be installed before cupy is imported" in result.stderr
