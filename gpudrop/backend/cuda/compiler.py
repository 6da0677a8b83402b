"""Compiles one kernel form at a time with NVRTC, and keeps the cubins on disk.

CuPy's own route is not used: it forces flush-to-zero, and its cache ignores the contents of headers.
"""

import hashlib
import os
import re
import tempfile
from functools import cache
from pathlib import Path
from typing import NamedTuple

import msgspec
import platformdirs

from gpudrop.backend.cuda import libraries
from gpudrop.backend.cuda.device import Kernel
from gpudrop.errors import DeviceError

# Without contraction the PTX says just what the GPU computes, so bits can match NumPy's and each other's.
OPTIONS = ("-std=c++17", "--fmad=false", "--ptxas-options=-v")


class Compiled(msgspec.Struct, frozen=True):
    symbol: str
    parameters: tuple[str, ...]  # each parameter's PTX type, such as "u32" or "f32"
    log: str
    cubin_hash: str


class Built(NamedTuple):
    cubin: Path
    compiled: Compiled


def kernels_folder() -> Path:
    package = Path(__file__).resolve().parents[2]
    installed = package / "_kernels"
    return installed if installed.is_dir() else package.parent / "kernels"


@cache
def sources() -> dict[str, str]:
    folder = kernels_folder()
    return {
        path.relative_to(folder).as_posix(): path.read_text("utf-8") for path in sorted(folder.rglob("*.cu*"))
    }


@cache
def cache_folder() -> Path:
    """The user's cache, or a folder for this process alone if that cannot be written."""
    folder = Path(platformdirs.user_cache_dir("gpudrop")) / "kernels"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError:
        return Path(tempfile.mkdtemp(prefix="gpudrop-"))
    return folder


def build(kernel: Kernel, arch: int) -> Built:
    """The cubin of a kernel for one architecture. A damaged entry in the cache is compiled again."""
    source, headers = _unit(kernel.file)
    inputs = [kernel.name, arch, OPTIONS, libraries.nvrtc().getVersion(), source, headers]
    cubin = cache_folder() / f"{_hash(msgspec.json.encode(inputs))}.cubin"
    description = cubin.with_suffix(".json")
    try:
        compiled = msgspec.json.decode(description.read_bytes(), type=Compiled)
        if _hash(cubin.read_bytes()) == compiled.cubin_hash:
            return Built(cubin, compiled)
    except (OSError, msgspec.DecodeError):
        pass
    binary, compiled = _compile(kernel, arch, source, headers)
    try:
        _publish(cubin, binary)
        _publish(description, msgspec.json.encode(compiled))
    except OSError as error:
        raise DeviceError(f"cannot keep a compiled kernel in {cubin.parent}: {error}") from error
    return Built(cubin, compiled)


def _unit(file: str) -> tuple[str, dict[str, str]]:
    """A file's source, and the headers that it includes, however indirectly."""
    source, headers = sources()[f"{file}.cu"], {}
    unread = [source]
    while unread:
        for name in re.findall(r'^#include "(.+)"', unread.pop(), re.MULTILINE):
            if name not in headers:
                headers[name] = sources()[name]
                unread.append(headers[name])
    return source, headers


def _compile(kernel: Kernel, arch: int, source: str, headers: dict[str, str]) -> tuple[bytes, Compiled]:
    nvrtc = libraries.nvrtc()
    program = nvrtc.createProgram(source, f"{kernel.file}.cu", list(headers.values()), list(headers))
    try:
        nvrtc.addNameExpression(program, kernel.name)
        try:
            nvrtc.compileProgram(program, [f"--gpu-architecture=sm_{arch}", *OPTIONS])
        except nvrtc.NVRTCError as error:
            log = nvrtc.getProgramLog(program).strip() or error
            raise DeviceError(f"NVRTC cannot compile {kernel.name} for sm_{arch}: {log}") from None
        symbol = nvrtc.getLoweredName(program, kernel.name)
        binary = nvrtc.getCUBIN(program) + b"\0"  # CuPy cuts the last byte, as if it ended a string
        parameters = _parameters(nvrtc.getPTX(program).decode(), symbol)
        return binary, Compiled(symbol, parameters, nvrtc.getProgramLog(program), _hash(binary))
    finally:
        nvrtc.destroyProgram(program)


def _parameters(ptx: str, symbol: str) -> tuple[str, ...]:
    listed = ptx.split(f".entry {symbol}(", 1)[1].split(")", 1)[0]
    return tuple(re.findall(r"\.param \.(\w+)", listed))


def _publish(path: Path, content: bytes) -> None:
    """Other processes see the whole file or none of it."""
    handle, partial = tempfile.mkstemp(dir=path.parent, suffix=".partial")
    with os.fdopen(handle, "wb") as file:
        file.write(content)
    os.replace(partial, path)


def _hash(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:32]
