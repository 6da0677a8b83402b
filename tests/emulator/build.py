"""Compiles native/ and nccl/ into a shared library each, once for each version of the sources and of the machine."""

import os
import platform
import re
import shutil
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from filelock import FileLock

from . import cache

SOURCES = Path(__file__).parent / "native"
FLAGS = [
    "-std=c++20",
    "-O2",
    "-march=native",
    "-ftree-vectorize",
    "-fvect-cost-model=dynamic",
    "-fno-math-errno",
    "-fno-trapping-math",
    "-ffp-contract=off",  # a fused multiply-add would change the bits
    "-fwrapv",  # as PTX's signed integers do
    "-fno-strict-aliasing",
    "-fvisibility=hidden",
    "-fPIC",
    "-Wall",
]
# Known from g++ 12, on x86 only. A vector load stalls after narrower stores to its bytes.
OPTIONAL_FLAGS = ["-mmove-max=256", "-mstore-max=256"]


def library_path():
    from cuda import pathfinder  # it comes with CuPy, which a machine that runs no emulator may lack

    headers = Path(pathfinder.find_nvidia_header_directory("cublas"))
    inputs = [path.read_bytes() for path in [*sorted(SOURCES.iterdir()), headers / "cublas_api.h"]]
    flags = repr(FLAGS + OPTIONAL_FLAGS).encode()
    path = cache.folder("native") / f"{cache.digest(*inputs, flags, _host())}.so"
    if not path.exists():
        with FileLock(path.with_suffix(".lock")):
            if not path.exists():
                _build(path, headers)
    return path


def nccl_path():
    source = Path(__file__).parent / "nccl" / "exports.cpp"
    path = (
        cache.folder("native") / f"nccl-{cache.digest(source.read_bytes(), repr(FLAGS).encode(), _host())}.so"
    )
    if not path.exists():
        with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
            _compiler(*FLAGS, "-shared", "-Wl,-soname,libnccl.so.2", source, "-o", Path(scratch, path.name))
            Path(scratch, path.name).replace(path)
    return path


def _host():
    """What the library's use of -march=native and of the C library ties it to."""
    features = re.findall(r"^(?:flags|Features).*", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    return repr((platform.machine(), platform.libc_ver(), features[:1])).encode()


def _build(path, headers):
    if not shutil.which("g++"):
        raise RuntimeError("the emulated GPU needs g++ 11 or later")
    probe = subprocess.run(["g++", *OPTIONAL_FLAGS, "-E", "-xc++", os.devnull], capture_output=True)
    flags = FLAGS + OPTIONAL_FLAGS if probe.returncode == 0 else FLAGS
    with tempfile.TemporaryDirectory(dir=path.parent) as scratch:

        def compile_one(source):
            target = Path(scratch, f"{source.stem}.o")
            _compiler(*flags, "-isystem", headers, "-c", source, "-o", target)
            return target

        with ThreadPoolExecutor(os.cpu_count()) as pool:
            objects = list(pool.map(compile_one, sorted(SOURCES.glob("*.cpp"))))
        _compiler("-shared", *objects, "-o", Path(scratch, path.name))
        Path(scratch, path.name).replace(path)


def _compiler(*arguments):
    result = subprocess.run(["g++", *arguments], capture_output=True, text=True)
    if result.returncode:
        raise RuntimeError(f"the emulated GPU did not build:\n{result.stderr}")
