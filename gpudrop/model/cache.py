"""The memory of a model's states for some rows of text, and the forwards that go on from it."""

import itertools
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

import numpy as np

from gpudrop.autograd.recording import recording_to
from gpudrop.autograd.tensor import Tensor
from gpudrop.autograd.tokens import Kept, States
from gpudrop.backend.array import ALIGNMENT, Array, Shape
from gpudrop.backend.dtypes import INT32, HostArray, wide
from gpudrop.backend.program import Programs
from gpudrop.backend.watch import region
from gpudrop.base.errors import InputError, StateError
from gpudrop.model.batch import Batch
from gpudrop.model.network import Network
from gpudrop.model.weight import round_up


class Cache:
    """Make one with `Decoder.cache`, and fill it with `Decoder.decode`. `length` counts the tokens in it.

    For a model whose layers are not all `cacheable` it keeps only the ids, and each call runs them all again.
    A window's or a recurrence's state cannot go back, so a cache of one row may keep a copy of those, with `marks`.
    """

    def __init__(self, network: Network, rows: int, capacity: int, *, marks: bool = False) -> None:
        self.network, self.rows, self.capacity = network, rows, capacity
        self.ids, self.lengths = np.zeros((rows, capacity), INT32), np.zeros(rows, INT32)
        self._programs = Programs(network.arena())  # its own, as their graphs point into this cache
        self._revision: int | None = network.revision
        self._kept = network.kept or []
        self._eager = Programs(network.arena(), capture=False)  # for any row, and any number of tokens
        self._states = self._reserve(self._kept, rows)
        moving = [at for at, kept in enumerate(self._kept) if marks and not self._has_every_token(kept)]
        self._saved = dict(zip(moving, self._reserve([self._kept[at] for at in moving], rows), strict=True))
        self._marked = 0  # the length at which they were saved

    @property
    def length(self) -> int:
        return int(self.lengths[0])

    @property
    def nbytes(self) -> int:
        return sum(state.nbytes for state in self._states)

    def clear(self) -> None:
        self.lengths[:], self._marked, self._revision = 0, 0, self.network.revision

    # The rest is for the package, and is not public.

    def extend(self, batch: Batch) -> Tensor:
        """Add as many tokens to each row, and return the logits that follow the last of each."""
        self._check(batch)
        network, first = self.network, self.length
        end = first + batch.shape[1]
        self.ids[:, first:end] = batch.inputs
        if network.kept is None:
            first, batch = 0, Batch(self.ids[:, :end])

        def work(*inputs: Array) -> Array:
            hidden = self.hidden(slice(None), *inputs, are_new=first == 0)
            return network.logits(hidden[:, -1]).data

        inputs = self.inputs(batch, np.full(self.rows, first))
        with self.changing():
            logits = Tensor(self._programs.prepare(first == 0, work, inputs)())
        self.lengths[:] = end
        return logits

    def fill(self, row: int, ids: HostArray, at_once: int) -> None:
        """Make a row hold this text, whose beginning it holds already."""

        def work(*inputs: Array) -> None:
            self.hidden(slice(row, row + 1), *inputs, are_new=first == 0)

        for first in range(self.lengths[row], len(ids), at_once):
            piece = ids[first : first + at_once]
            kind = first == 0, row * ("kv_cache" in self.network.offload)  # whose transfers are scheduled
            with self.changing():
                self._eager.prepare(kind, work, self.inputs(Batch([piece]), np.array([first])))()
                self.note(row, piece)

    def note(self, row: int, ids: Sequence[int] | HostArray) -> None:
        """These tokens have gone through a row's states."""
        first = self.lengths[row]
        self.ids[row, first : first + len(ids)], self.lengths[row] = ids, first + len(ids)

    def copy_row(self, source: int, target: int) -> None:
        length = int(self.lengths[source])
        self.ids[target], self.lengths[target] = self.ids[source], length
        for kept, state in zip(self._kept, self._states, strict=True):
            size = used = state.size // self.rows
            if kept.each_token:
                used = min(size, length * math.prod(kept.shape))
            self.network.backend.copy(state.view(source * size, (used,)), state.view(target * size, (used,)))

    def borrow_beginning(self, row: int, ids: HostArray) -> None:
        """Make a row hold as much of this text as any does. A small part would not pay for the slower attention."""
        shared = [
            common_length(theirs[:length], ids) * all(self._goes_back(kept, length) for kept in self._kept)
            for theirs, length in zip(self.ids, self.lengths.tolist(), strict=True)
        ]
        source = int(np.argmax(shared))
        length = shared[source] if 4 * shared[source] >= len(ids) else 0
        if length and source != row:
            self.copy_row(source, row)
        self.lengths[row] = length

    def inputs(self, batch: Batch, firsts: HostArray) -> list[HostArray]:
        """What `hidden` takes, for rows of one document each that begin at these positions."""
        positions = np.add.outer(firsts, np.arange(batch.shape[1])).astype(INT32)
        return [self.network.pack(batch), positions, (positions[:, :1] > 0).astype(wide(self.network.dtype))]

    def hidden(
        self,
        rows: slice,
        packed: Array,
        positions: Array,
        goes_on: Array,
        *,
        are_new: bool = False,
        ids: Array | None = None,
    ) -> Tensor:
        """Within a program, run the tokens that follow those in some rows: the packed ones, or else the `ids`."""
        tokens = self.network.tokens(packed, positions.shape)
        tokens = replace(tokens, inputs=ids or tokens.inputs, positions=positions)
        if self.network.kept is None:
            return self.network.hidden(tokens)
        waiting = zip(self._kept, self._states, strict=True)

        def following(asked: Kept) -> Array:
            for kept, state in itertools.islice(waiting, 1):
                if kept == asked:
                    return state[rows]
            raise InputError("a cacheable model must ask for the same states in every forward")

        return self.network.hidden_with(States(following, are_new, goes_on), tokens)

    @contextmanager
    def changing(self) -> Iterator[None]:
        """Around a forward. One that ends halfway leaves states that fit no text."""
        try:
            with region("sampling"), recording_to(None):
                yield
        except BaseException:
            if not all(map(self._has_every_token, self._kept)):
                self._revision = None
            raise

    @property
    def has_marks(self) -> bool:
        return bool(self._saved)

    def mark(self) -> None:
        """Save the states that cannot go back, as they are now."""
        with self.changing():
            for at, saved in self._saved.items():
                self.network.backend.copy(self._states[at], saved)
            self._marked = self.length

    def keep_beginning_of(self, row: int, ids: HostArray) -> None:
        """Forget a row's tokens from the first that differs from these, or from the mark, or else all of them."""
        length = int(self.lengths[row])
        same = common_length(self.ids[row, :length], ids)
        if same < self._marked:
            self._marked = 0
        with self.changing():
            if same < length and not all(self._goes_back(kept, length) for kept in self._kept):
                same = self._marked
                for at, saved in self._saved.items():
                    self.network.backend.copy(saved, self._states[at])
            self.lengths[row] = same

    @property
    def is_current(self) -> bool:
        return self._revision == self.network.revision

    def check_current(self) -> None:
        if self._revision is None:
            raise StateError("a call with this cache ended halfway; clear it")
        if not self.is_current:
            raise StateError("the weights changed after this cache was made; clear it")

    def _goes_back(self, kept: Kept, length: int) -> bool:
        return kept.each_token and length <= self._shape(kept)[0]

    def _shape(self, kept: Kept) -> Shape:
        if kept.each_token:
            return min(kept.window or self.capacity, self.capacity), *kept.shape
        return kept.shape

    def _has_every_token(self, kept: Kept) -> bool:
        return self._goes_back(kept, self.capacity)

    def _reserve(self, states: list[Kept], rows: int) -> list[Array]:
        sizes = (rows * math.prod(self._shape(kept)) * kept.dtype.itemsize for kept in states)
        *starts, end = 0, *itertools.accumulate(round_up(size, ALIGNMENT) for size in sizes)
        memory = self.network.backend.reserve((end,), np.dtype(np.uint8), "kv_cache", self.network.offload)
        return [
            memory.view(start, (rows, *self._shape(kept)), kept.dtype)
            for start, kept in zip(starts, states, strict=True)
        ]

    def _check(self, batch: Batch) -> None:
        rows, length = batch.shape
        self.check_current()
        if rows != self.rows:
            raise InputError(f"the cache has {self.rows} rows, but the tokens have {rows}")
        if self.length + length > self.capacity:
            raise InputError(
                f"the cache holds {self.length} of {self.capacity} tokens; {length} more do not fit"
            )


def common_length(one: HostArray, other: HostArray) -> int:
    """Of the beginning that two texts share."""
    count = min(len(one), len(other))
    return int(np.append(one[:count] != other[:count], True).argmax())
