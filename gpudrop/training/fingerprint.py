"""A short name for the exact bits of some weights."""

import hashlib
from collections.abc import Iterable, Mapping, Sequence

from gpudrop.autograd.parameter import Parameter
from gpudrop.backend import ops
from gpudrop.backend.array import Array
from gpudrop.backend.dtypes import UINT64, HostArray
from gpudrop.optim.spans import ChunkResults, Parameters, Span, chunk_places, named, spans_of


def fingerprint(parameters: Parameters) -> str:
    """A checksum of the master weights, computed on their device. It is the same on every device."""
    checked = named(parameters)
    return Checksums(checked, ChunkResults.of(spans_of(checked), UINT64)).fingerprint()


def digest_of(sums: Iterable[HostArray]) -> str:
    """The fingerprint, from the checksums of each parameter's chunks in order."""
    return hashlib.blake2b(b"".join(part.astype("<u8").tobytes() for part in sums), digest_size=8).hexdigest()


class Checksums:
    """Each chunk's checksum on the device, and which of them still hold for the weights.

    An optimizer leaves those of the weights that it moves, so after an update there is seldom anything to compute.
    """

    def __init__(self, parameters: Mapping[str, Parameter], sums: ChunkResults) -> None:
        """The spans of `sums` cover the `parameters`, in any order."""
        self._whole = sums.whole
        self.shares: Mapping[Span, Array] = dict(sums.shares)
        members = [member for span in self.shares for member in span.members.values()]
        places = dict(zip(members, chunk_places(members), strict=True))
        self._in_order = {name: places[parameter] for name, parameter in parameters.items()}
        self._current: set[Span] = set()
        self._revisions = self._present_revisions()
        self._known: dict[str, HostArray] = {}

    def fingerprint(self) -> str:
        return digest_of(self.by_name().values())

    def by_name(self) -> Mapping[str, HostArray]:
        self.forget()
        stale = [span for span in self.shares if span not in self._current]
        if stale:
            for span in stale:
                for piece in span.pieces:
                    ops.fingerprint(span.weights[piece.elements], piece.chunks, self.shares[span][piece.rows])
            self.learn(stale, self._whole.read())
        return self._known

    def forget(self, spans: Sequence[Span] = ()) -> None:
        """These spans are about to change. If anyone else has changed a weight, no checksum holds."""
        if self._revisions != self._present_revisions():
            self._current.clear()
        self._current.difference_update(spans)

    def learn(self, spans: Iterable[Span], whole: HostArray) -> None:
        """These spans' checksums have been written since `forget`, and `whole` is a later download of all."""
        self._known = {name: whole[place] for name, place in self._in_order.items()}
        self._revisions = self._present_revisions()
        self._current.update(spans)

    def _present_revisions(self) -> list[int]:
        return [span.store.revision for span in self.shares]
