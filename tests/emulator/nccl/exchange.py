"""A group of sends and receives, as work for a stream.

It starts as early as CUDA allows and ends as late, and owns its buffers in between. So a missing wait shows
on either side of it.
"""

import ctypes
import itertools
from typing import NamedTuple

from ..errors import EmulatorError
from ..library import check, library
from ..work import Footprint, edges
from .clique import Message

FILLER = 0xA5  # what a receive buffer holds while the exchange lasts


class Transfer(NamedTuple):
    sends: bool
    address: int
    nbytes: int
    message: Message

    @property
    def name(self):
        return "ncclSend" if self.sends else "ncclRecv"

    def overlaps(self, other):
        end = min(self.address + self.nbytes, other.address + other.nbytes)
        return max(self.address, other.address) < end


class Exchange:
    def __init__(self, gpu, communicator, transfers):
        for first, second in itertools.combinations(transfers, 2):
            if not (first.sends and second.sends) and first.overlaps(second):
                raise EmulatorError("overlap", f"{first.name} and {second.name} share bytes in one group")
        self._gpu, self._communicator, self._transfers = gpu, communicator, transfers
        self._at_start = {}
        self._fault = None
        self.name = " and ".join(dict.fromkeys(transfer.name for transfer in transfers))

    def footprint(self):
        return Footprint(
            *(
                edges((one.address, one.nbytes) for one in self._transfers if one.sends == sends)
                for sends in (True, False)
            )
        )

    def start(self):
        """Keeps its fault for the end, where there is a wait to raise it."""
        try:
            for transfer in self._transfers:
                if transfer.nbytes and not transfer.sends:
                    check(library().fill(transfer.address, FILLER, transfer.nbytes), transfer.name)
                    check(library().forget(transfer.address, transfer.nbytes), transfer.name)
                self._at_start[transfer] = self._read(transfer)
        except EmulatorError as fault:
            self._fault = fault

    def finish(self):
        if self._communicator.aborted:
            return
        clique = self._communicator.clique
        with clique.sharing_faults():
            if self._fault:
                raise self._fault
            for transfer in self._transfers:
                self._read(transfer)  # fails if what it sends has been forgotten since
            outgoing = {transfer.message: data for transfer, data in self._at_start.items() if transfer.sends}
            receives = [transfer for transfer in self._transfers if not transfer.sends]
            received = clique.exchange(outgoing, [each.message for each in receives], self._gpu.nccl_patience)
        for transfer in receives:
            if transfer.nbytes:
                data = received[transfer.message]
                check(library().upload(transfer.address, data, transfer.nbytes), transfer.name)

    def _read(self, transfer):
        data = ctypes.create_string_buffer(transfer.nbytes)
        if transfer.nbytes:
            must_be_written = transfer.sends and not self._gpu.skips_kernels
            check(library().download(data, transfer.address, transfer.nbytes, must_be_written), transfer.name)
        return data.raw
