"""Which of NVIDIA's libraries a process gets when a toolkit is installed beside the wheels."""

import os
import shutil
import subprocess
import sys
from importlib.metadata import distribution
from pathlib import Path

import pytest

from gpudrop.backend.cuda import wheels

# NVRTC opens its builtins when it first compiles.
MAPPED = """
from gpudrop.backend.cuda import libraries
libraries.cublas_path()
nvrtc = libraries.nvrtc()
nvrtc.compileProgram(nvrtc.createProgram("__global__ void k() {}", "k.cu", [], []), [])
print(open("/proc/self/maps").read())
"""


@pytest.mark.emulated  # whose environment is Linux, with CUDA 13's wheels
def test_a_toolkit_on_the_library_path_supplies_no_library_that_the_wheels_have(tmp_path):
    files = [*distribution("nvidia-cublas").files, *distribution("nvidia-cuda-nvrtc").files]
    names = ("libcublas.so", "libcublasLt.so", "libnvrtc.so", "libnvrtc-builtins.so")
    ours = {Path(file.locate()).resolve() for file in files if file.name.startswith(names)}
    for library in ours:
        try:
            os.link(library, tmp_path / library.name)  # a process's map shows the name that was opened
        except OSError:
            shutil.copy(library, tmp_path)
    environment = os.environ | {"LD_LIBRARY_PATH": str(tmp_path)}
    done = subprocess.run([sys.executable, "-c", MAPPED], env=environment, capture_output=True, text=True)
    for library in ours:
        (tmp_path / library.name).unlink()
    assert done.returncode == 0, done.stderr
    mapped = {Path(line.split(maxsplit=5)[-1]) for line in done.stdout.splitlines() if line}
    assert len(ours) == len(names)
    assert {path for path in mapped if path.name.startswith(names)} == ours


def test_on_windows_each_library_is_opened_after_the_one_that_it_needs(tmp_path, monkeypatch):
    records = {
        "nvidia_cuda_nvrtc_cu12": ["nvrtc64_120_0.dll", "nvrtc64_120_0.alt.dll", "nvrtc-builtins64_129.dll"],
        "nvidia_cublas_cu12": ["cublas64_12.dll", "cublasLt64_12.dll", "nvblas64_12.dll"],
    }
    for wheel, names in records.items():
        (record := tmp_path / f"{wheel}-12.9.dist-info" / "RECORD").parent.mkdir()
        record.write_text("".join(f"{name},,\n" for name in names))
        for name in names:
            (tmp_path / name).touch()
    opened = []
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "platform", "win32")
    monkeypatch.setattr(wheels.ctypes, "CDLL", opened.append)
    wheels.load_libraries(12)
    expected = ["nvrtc-builtins64_129.dll", "nvrtc64_120_0.dll", "cublasLt64_12.dll", "cublas64_12.dll"]
    assert opened == [str(tmp_path / name) for name in expected]
