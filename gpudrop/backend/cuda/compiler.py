"""Compiles one kernel form at a time with NVRTC, and keeps the cubins on disk.

CuPy's own route is not used: it forces flush-to-zero, and its cache ignores the contents of headers.
"""

import hashlib
import re
from functools import cache
from pathlib import Path
from typing import NamedTuple

import msgspec

from gpudrop.backend.cuda import libraries
from gpudrop.backend.cuda.device import Kernel
from gpudrop.base import disk
from gpudrop.base.errors import DeviceError

# Without contraction the PTX says just what the GPU computes, so bits can match NumPy's and each other's.
# Warning 177 is about constants that only another kernel of the same file uses.
OPTIONS = ("-std=c++17", "--fmad=false", "--ptxas-options=-v", "--diag-suppress=177")
_OLDEST_ARCH = 60


class Compiled(msgspec.Struct, frozen=True):
    symbol: str
    parameters: tuple[str, ...]  # each parameter's PTX type, such as "u32" or "f32"
    log: str
    checksum: str  # of the cubin, the symbol and the parameters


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
    return disk.writable_cache(disk.user_cache("kernels"))


def target(arch: int) -> int | None:
    """What to compile for: a cubin also runs on the later cards of its major version, which NVRTC may not know."""
    known: tuple[int, ...] = libraries.nvrtc().getSupportedArchs()
    return max(
        (each for each in known if each // 10 == arch // 10 and _OLDEST_ARCH <= each <= arch), default=None
    )


def build(kernel: Kernel, arch: int) -> Built:
    """The cubin of a kernel for one architecture. A damaged entry in the cache is compiled again."""
    source = _expanded(f"{kernel.file}.cu", set())
    cubin = (
        cache_folder() / f"{digest(kernel.name, arch, OPTIONS, libraries.nvrtc().getVersion(), source)}.cubin"
    )
    description = cubin.with_suffix(".json")
    try:
        compiled = msgspec.json.decode(description.read_bytes(), type=Compiled)
        if digest(cubin.read_bytes(), compiled.symbol, compiled.parameters) == compiled.checksum:
            return Built(cubin, compiled)
    except (OSError, ValueError, msgspec.DecodeError):
        pass
    binary, compiled = _compile(kernel, arch, source)
    try:
        cubin.parent.mkdir(parents=True, exist_ok=True)  # a cache may be emptied at any time
        _publish(cubin, binary)
        _publish(description, msgspec.json.encode(compiled))
    except OSError as error:
        raise DeviceError(f"cannot keep a compiled kernel in {cubin.parent}: {error}") from error
    return Built(cubin, compiled)


def _expanded(name: str, included: set[str]) -> str:
    """A file with its headers written into it, each once, so that one string is all that a kernel depends on."""
    included.add(name)
    lines = [f'#line 1 "{name}"']
    for number, line in enumerate(sources()[name].splitlines(), 1):
        if (header := re.fullmatch(r'#include "(.+)"', line)) and header[1] not in included:
            lines += [_expanded(header[1], included), f'#line {number + 1} "{name}"']
        else:
            lines.append("" if header or line == "#pragma once" else line)
    return "\n".join(lines)


def _compile(kernel: Kernel, arch: int, source: str) -> tuple[bytes, Compiled]:
    nvrtc = libraries.nvrtc()
    # From 12.9 NVRTC has a cache of its own wherever there is a driver, and we want its PTX and its log each time.
    uncached = ["--no-cache"] if nvrtc.getVersion() >= (12, 9) else []
    program = nvrtc.createProgram(source, f"{kernel.file}.cu", [], [])
    try:
        nvrtc.addNameExpression(program, kernel.name)
        try:
            nvrtc.compileProgram(program, [f"--gpu-architecture=sm_{arch}", *OPTIONS, *uncached])
        except nvrtc.NVRTCError as error:
            log = nvrtc.getProgramLog(program).strip() or error
            raise DeviceError(f"NVRTC cannot compile {kernel.name} for sm_{arch}: {log}") from None
        symbol = nvrtc.getLoweredName(program, kernel.name)
        binary = nvrtc.getCUBIN(program) + b"\0"  # CuPy cuts the last byte, as if it ended a string
        parameters = _parameters(nvrtc.getPTX(program).decode(), symbol)
        return binary, Compiled(
            symbol, parameters, nvrtc.getProgramLog(program), digest(binary, symbol, parameters)
        )
    finally:
        nvrtc.destroyProgram(program)


def _parameters(ptx: str, symbol: str) -> tuple[str, ...]:
    listed = ptx.split(f".entry {symbol}(", 1)[1].split(")", 1)[0]
    return tuple(re.findall(r"\.param \.(\w+)", listed))


def _publish(path: Path, content: bytes) -> None:
    """Other processes see the whole file or none of it."""
    try:
        with disk.whole_file(path, lasting=False) as partial:
            partial.write_bytes(content)
    except PermissionError:
        # Windows replaces no file that is open, as it is when another process has just compiled the same kernel.
        if path.suffix == ".cubin" and path.read_bytes() != content:
            raise


def digest(*parts: object) -> str:
    return hashlib.sha256(msgspec.msgpack.encode(parts)).hexdigest()[:32]
