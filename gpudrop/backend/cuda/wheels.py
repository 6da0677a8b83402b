"""NVIDIA's wheels, of which an environment may hold CUDA 12's and 13's at once: any PyTorch brings one set."""

import ctypes
import os
import re
import sys
from contextlib import suppress
from importlib.metadata import PackagePath, distributions

_LIBRARY_WHEELS = {
    12: ("nvidia-cuda-nvrtc-cu12", "nvidia-cublas-cu12"),
    13: ("nvidia-cuda-nvrtc", "nvidia-cublas"),
}
# In the order in which they are opened. A library asks for the one before it by name: cuBLAS at once, and NVRTC when
# it first compiles. Unless the wheel's is open by then, a toolkit on the search path supplies another version.
_LIBRARIES = ("nvrtc-builtins", "nvrtc", "cublasLt", "cublas")


def cupy_major() -> int | None:
    """The CUDA that CuPy's wheel is built for, known before CuPy is imported. None unless it has one wheel."""
    majors = [major for major in _LIBRARY_WHEELS if any(distributions(name=f"cupy-cuda{major}x"))]
    return majors[0] if len(majors) == 1 else None


def has_libraries(major: int) -> bool:
    return major in _LIBRARY_WHEELS and all(map(_files, _LIBRARY_WHEELS[major]))


def load_libraries(major: int) -> None:
    """Load one CUDA's NVRTC and cuBLAS, each from its wheel or else from the system, if either has it.

    CuPy's finder, `cuda.pathfinder`, takes a library that is loaded already, and otherwise the newest that it finds.
    """
    if sys.platform == "win32":
        names = f"nvrtc64_{major}0_0.dll", f"cublas64_{major}.dll"
    else:
        names = f"libnvrtc.so.{major}", f"libcublas.so.{major}"
    for wheel, name in zip(_LIBRARY_WHEELS[major], names, strict=True):
        for path in _library_paths(wheel) or [name]:
            with suppress(OSError):  # the finder looks further, and says what is missing
                ctypes.CDLL(path)


def nccl_major(library: str) -> int | None:
    """Both of NCCL's wheels write the same file, so its size tells which came last. None if it is from neither."""
    for major in _LIBRARY_WHEELS:
        for file in _files(f"nvidia-nccl-cu{major}"):
            if file.size == os.path.getsize(library) and os.path.samefile(str(file.locate()), library):
                return major
    return None


def _library_paths(wheel: str) -> list[str]:
    files, paths = _files(wheel), []
    for library in _LIBRARIES:
        name = re.compile(rf"lib{library}\.so[.\d]+|{library}64_[\d_]+\.dll")
        paths += [str(file.locate()) for file in files if name.fullmatch(file.name)]
    return paths


def _files(wheel: str) -> list[PackagePath]:
    """Of the first copy on the path, as for an import."""
    return next((found.files or [] for found in distributions(name=wheel)), [])
