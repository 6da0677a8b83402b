"""Token ids as other programs write them: nanoGPT's bare `.bin`, llm.c's with its header, and `.npy`."""

import math
import struct
from collections.abc import Iterator
from pathlib import Path
from tokenize import TokenError
from typing import BinaryIO, NamedTuple

import numpy as np

from gpudrop.backend.dtypes import DType, HostArray
from gpudrop.base.errors import InputError
from gpudrop.data.text import Seen, reading

_PIECE = 2**19
_LLMC_HEADER = 1024
_LLMC_DTYPES = {(20240520, 1): "<u2", (20240801, 7): "<u4"}  # by magic number and version
_OTHER_FORMATS = (b"PK\x03\x04", b"\x1f\x8b\x08", b"\x93NUMPY")  # torch.save or zip, gzip, and .npy


class _Layout(NamedTuple):
    dtype: DType
    ids: int
    ids_a_row: int


def read_ids(path: Path, vocab_size: int, seen: Seen) -> Iterator[tuple[HostArray, bool]]:
    """The ids in pieces, each with whether it begins a row. Only a two-dimensional `.npy` has more than one."""
    with reading(path), path.open("rb") as file:
        size = path.stat().st_size
        dtype, count, row = _npy(path, file) if path.suffix.lower() == ".npy" else _bin(path, file, size)
        if size - file.tell() != count * dtype.itemsize:
            raise InputError(f"{path} is damaged: its length is not that of {count:,} ids of {dtype.name}")
        if not count:
            raise InputError(f"{path} is empty: it holds no tokens")
        done = 0
        while done < count:
            ids = np.frombuffer(file.read(min(_PIECE, row - done % row) * dtype.itemsize), dtype)
            if (wrong := np.flatnonzero((ids < 0) | (ids >= vocab_size))).size:
                raise InputError(
                    f"{path}, token {done + wrong[0] + 1:,}: the id is {ids[wrong[0]]}, but the ids are 0 to "
                    f"{vocab_size - 1:,}; use the tokenizer that made the file"
                )
            yield ids, done % row == 0
            done += len(ids)
            seen(file.tell())


def _bin(path: Path, file: BinaryIO, size: int) -> _Layout:
    head = file.read(_LLMC_HEADER)
    magic, version, count = struct.unpack_from("<3i", head.ljust(12))
    if (magic, version) in _LLMC_DTYPES:
        return _Layout(np.dtype(_LLMC_DTYPES[magic, version]), count, count)
    if magic in {known for known, _ in _LLMC_DTYPES}:
        raise InputError(f"{path} is an llm.c token file of version {version}, which gpudrop does not know")
    if head.startswith(_OTHER_FORMATS):
        raise InputError(f"{path} is an archive or a .npy under another name, not a file of bare token ids")
    halves = np.frombuffer(head, "<u2", len(head) // 2)
    if len(halves) >= 32 and halves[1::2].max() < 4 <= halves[::2].max():  # every other id is all but zero
        raise InputError(
            f"{path} seems to hold ids of 32 bits or more, and a bare .bin has 16; save it as .npy"
        )
    file.seek(0)
    return _Layout(np.dtype("<u2"), size // 2, size // 2)


def _npy(path: Path, file: BinaryIO) -> _Layout:
    npy = np.lib.format
    try:
        read_header = (
            npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
        )
        shape, by_column, dtype = read_header(file)
    except (ValueError, SyntaxError, TokenError) as error:
        raise InputError(f"{path} is not a .npy file: {error}") from None
    if dtype.kind not in "iu" or len(shape) not in (1, 2) or by_column:
        raise InputError(
            f"{path} holds {dtype.name} of shape {shape}{' in Fortran order' * by_column}; "
            "token ids are whole numbers, in one row or several"
        )
    return _Layout(dtype, math.prod(shape), math.prod(shape) if shape[-1] == 1 else shape[-1])
