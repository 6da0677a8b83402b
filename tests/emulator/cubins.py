"""Gets from a cubin back to its PTX, and reads from it what only ptxas knows.

The PTX travels after the end of the ELF image, where NVIDIA's tools ignore it. A table keyed by the cubin
would not do: ptxas can make one cubin of two programs that the emulator must tell apart.
"""

import struct

from .errors import EmulatorError

ELF_MAGIC = b"\x7fELF"
_MARKER = b"\0PTX for the emulator\0"
_REGISTER_COUNT = 0x2F  # EIATTR_REGCOUNT
_SIZED_RECORD = 4  # EIFMT_SVAL


def with_ptx(cubin, ptx):
    """Takes and gives a cubin as CuPy's getCUBIN does: without its last byte, which is zero."""
    return cubin + _MARKER + ptx


def ptx_of(cubin):
    _, marker, ptx = cubin.partition(_MARKER)
    if not marker:
        raise EmulatorError("bad module", "this cubin was not compiled under the emulator, so it has no PTX")
    if not ptx.endswith(b"\0"):
        raise EmulatorError("bad module", "the cubin is cut short; CuPy's getCUBIN drops its last byte")
    return ptx.rstrip(b"\0").decode()


def register_counts(cubin):
    """The registers a thread, by kernel name."""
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
