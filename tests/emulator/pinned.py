"""Pinned host memory, and the rule that the host leaves it alone while the card may be using it.

The card works on a twin of each block. Bytes pass to the twin when work on them is submitted, and back when the
host has seen the last download to them finish. In between, the host's bytes must stay as they were left.
"""

import bisect
import ctypes
import mmap
from dataclasses import dataclass, field, replace
from operator import attrgetter

import numpy as np

from .errors import EmulatorError
from .streams import without_collection
from .work import DOWNLOAD

POISON = 0xFF  # what the host reads where a download may be landing: NaN in any float, -1 in any integer
_NO_RESERVE = getattr(mmap, "MAP_NORESERVE", 0x4000)
_begin, _end = attrgetter("begin"), attrgetter("end")


def _sparse(size):
    return np.frombuffer(mmap.mmap(-1, size, mmap.MAP_PRIVATE | _NO_RESERVE), np.uint8)


@dataclass(eq=False)
class Block:
    begin: int
    end: int
    host: np.ndarray
    twin: np.ndarray
    registered: bool
    shift: int = field(init=False)  # from an address on the host to the one that the card uses

    def __post_init__(self):
        self.shift = self.twin.ctypes.data - self.begin


@dataclass(eq=False)
class Loan:
    """Bytes that the card may be using, and the latest step of each stream to read them and to write them."""

    block: Block
    begin: int
    end: int
    readers: dict = field(default_factory=dict)
    writers: dict = field(default_factory=dict)

    def sides(self):
        part = slice(self.begin - self.block.begin, self.end - self.block.begin)
        return self.block.host[part], self.block.twin[part]

    def users(self):
        """A stream's owner is gone with it, and so is whatever would have used its uploads."""
        return [
            *self.writers.values(),
            *(step for step in self.readers.values() if not step.stream.destroyed),
        ]

    def fault(self, verb):
        where = f"pinned bytes between {self.begin:#x} and {self.end:#x}"
        return EmulatorError("host race", f"the host {verb} {where} without waiting for {self.users()[0]}")


class PinnedMemory:
    def __init__(self, hold):
        """`hold` takes a fault, to raise it at the next wait."""
        self._hold = hold
        self._blocks, self._loans = [], []  # each sorted and apart

    def add(self, size, address):
        """Pins the bytes at the address, or new ones if it is None, and returns where they are."""
        registered = address is not None
        host = (
            np.frombuffer((ctypes.c_uint8 * size).from_address(address), np.uint8)
            if registered
            else _sparse(size)
        )
        begin = host.ctypes.data
        twin = _sparse(host.size + mmap.PAGESIZE)[begin % mmap.PAGESIZE :][: host.size]  # aligned alike
        with without_collection():
            bisect.insort(self._blocks, Block(begin, begin + host.size, host, twin, registered), key=_begin)
        return begin

    def remove(self, block):
        with without_collection():
            self._blocks.remove(block)
            for loan in self._loans:
                if loan.block is block and loan.users():
                    self._hold(loan.fault("unregistered" if block.registered else "freed"))
            self._loans = [loan for loan in self._loans if loan.block is not block]

    def block_at(self, address, size=1):
        """The first block that has any of these bytes, or None."""
        blocks = self._blocks
        index = bisect.bisect_right(blocks, address, key=_end)
        return blocks[index] if index < len(blocks) and blocks[index].begin < address + size else None

    def block_holding(self, address, size):
        """The block that holds these host bytes, or None if they are pageable."""
        block = self.block_at(address, size)
        if block and not block.begin <= address <= block.end - size:
            detail = f"only some of the {size} bytes at {address:#x} are in one block of pinned memory"
            raise EmulatorError("out of bounds", detail)
        return block

    def lend(self, step, block, begin, end):
        """A step that uses these bytes has been submitted."""
        with without_collection():
            if block not in self._blocks:
                raise EmulatorError("host race", f"{step} uses pinned memory that the host has freed")
            first, last = self._split_at(begin), self._split_at(end)
            loans, position = [], begin
            for loan in self._loans[first:last]:
                loans += [Loan(block, position, loan.begin), loan] if position < loan.begin else [loan]
                position = loan.end
            if position < end:
                loans.append(Loan(block, position, end))
            self._loans[first:last] = loans
            for loan in loans:
                host, twin = loan.sides()
                if not loan.users():
                    twin[:] = host
                if step.work.kind != DOWNLOAD:
                    loan.readers[step.stream] = step
                    continue
                if not loan.writers:
                    self._require_unchanged(loan)
                    host[:] = POISON
                loan.writers[step.stream] = step

    def take_back(self):
        """Ends the loans whose work the host has seen finish."""

        def unfinished(steps):
            return {stream: step for stream, step in steps.items() if step.count > stream.observed}

        with without_collection():
            for loan in self._loans:
                readers, writers = unfinished(loan.readers), unfinished(loan.writers)
                if not writers and (loan.writers or not readers):
                    self._require_unchanged(loan)
                    if loan.writers:
                        host, twin = loan.sides()
                        host[:] = twin
                loan.readers, loan.writers = readers, writers
            self._loans = [loan for loan in self._loans if loan.readers or loan.writers]

    def _require_unchanged(self, loan):
        if loan.users():
            host, twin = loan.sides()
            if (host != (POISON if loan.writers else twin)).any():
                self._hold(loan.fault("changed"))

    def _split_at(self, address):
        """Returns the index of the first loan that starts at the address or beyond."""
        index = bisect.bisect_right(self._loans, address, key=_end)
        if index == len(self._loans) or (loan := self._loans[index]).begin >= address:
            return index
        rest = replace(loan, begin=address, readers=dict(loan.readers), writers=dict(loan.writers))
        loan.end = address
        self._loans.insert(index + 1, rest)
        return index + 1
