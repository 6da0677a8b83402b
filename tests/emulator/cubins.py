"""Gets from a cubin back to its PTX, and reads from it what only the assembler knows."""

import struct

from . import cache
from .errors import EmulatorError

ELF_MAGIC = b"\x7fELF"
_REGISTER_COUNT = 0x2F  # EIATTR_REGCOUNT
_SIZED_RECORD = 4  # EIFMT_SVAL


def remember(cubin, ptx):
    cache.write_atomically(_path(cubin), ptx)


def ptx_of(cubin):
    try:
        return _path(cubin).read_text()
    except FileNotFoundError:
        raise EmulatorError(
            "bad module",
            "this cubin is damaged or was not compiled under the emulator, so its PTX is unknown",
        ) from None


def register_counts(cubin):
    """The registers a thread, by kernel name."""
    if len(cubin) < _extent(cubin):
        raise EmulatorError("bad module", "the cubin is cut short; CuPy's getCUBIN drops its last byte")
    sections = _sections(cubin)
    records, counts, position = sections.get(".nv.info", b""), {}, 0
    while position < len(records):
        form, attribute, size = struct.unpack_from("<BBH", records, position)
        if attribute == _REGISTER_COUNT:
            symbol, count = struct.unpack_from("<II", records, position + 4)
            (name,) = struct.unpack_from("<I", sections[".symtab"], 24 * symbol)
            counts[_string(sections[".strtab"], name)] = count
        position += 4 + (size if form == _SIZED_RECORD else 0)
    return counts


def _path(cubin):
    return cache.folder("ptx") / f"{cache.digest(cubin.rstrip(bytes(1)))}.ptx"


def _extent(elf):
    programs, sections, _, _, program_size, program_count, size, count = struct.unpack_from(
        "<QQIHHHHH", elf, 0x20
    )
    return max(programs + program_size * program_count, sections + size * count)


def _sections(elf):
    (table,), (size, count, names) = (
        struct.unpack_from("<Q", elf, 0x28),
        struct.unpack_from("<HHH", elf, 0x3A),
    )
    headers = [struct.unpack_from("<I20xQQ", elf, table + index * size) for index in range(count)]
    contents = [elf[offset : offset + length] for _, offset, length in headers]
    return {
        _string(contents[names], header[0]): content
        for header, content in zip(headers, contents, strict=True)
    }


def _string(table, start):
    return table[start : table.index(0, start)].decode()
