"""A batch of token rows on the host, and the record of it that a forward uploads."""

import hashlib
import math
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from gpudrop.autograd.tokens import as_ids, buckets
from gpudrop.backend.array import Array, Shape
from gpudrop.backend.base import Backend
from gpudrop.backend.dtypes import INT32, HostArray
from gpudrop.backend.ops import IGNORE
from gpudrop.errors import InputError


class Batch:
    """An immutable copy of `[rows, length]` token ids.

    `targets` holds the token that should follow each input, or -100 to ignore it. `documents` labels each
    token: attention and positions start afresh wherever the label changes, and a negative label is padding.
    """

    _packed: HostArray | None = None

    def __init__(
        self, inputs: ArrayLike, targets: ArrayLike | None = None, documents: ArrayLike | None = None
    ) -> None:
        self._inputs = as_ids("inputs", inputs)
        if self._inputs.ndim != 2 or self._inputs.size == 0:
            raise InputError(f"inputs must be rows of token ids, such as [[1, 2]], not of shape {self.shape}")
        self._targets = self._like_inputs("targets", targets, IGNORE)
        self._documents = self._like_inputs("documents", documents, 0)
        if (self._targets[self._documents < 0] != IGNORE).any():
            raise InputError(f"padding (a negative document label) must have the target {IGNORE}")

    @property
    def inputs(self) -> HostArray:
        return self._inputs

    @property
    def targets(self) -> HostArray:
        return self._targets

    @property
    def documents(self) -> HostArray:
        return self._documents

    @property
    def shape(self) -> tuple[int, ...]:
        return self._inputs.shape

    @cached_property
    def count(self) -> int:
        """The number of valid targets."""
        return int(np.count_nonzero(self._targets != IGNORE))

    @cached_property
    def identity(self) -> str:
        """A hash of the tokens and their layout."""
        parts = (np.array(self.shape), self._inputs, self._targets, visibility(self._documents)[1])
        return hashlib.sha256(b"".join(part.astype("<i4").tobytes() for part in parts)).hexdigest()[:32]

    def __repr__(self) -> str:
        return f"Batch(shape={self.shape}, count={self.count})"

    def __getstate__(self) -> dict[str, object]:
        """Other ranks get the tokens alone."""
        return {name: value for name, value in vars(self).items() if name != "_packed"}

    def _like_inputs(self, name: str, values: ArrayLike | None, default: int) -> HostArray:
        ids = as_ids(name, np.full(self.shape, default) if values is None else values)
        if ids.shape != self.shape:
            raise InputError(f"{name} has shape {ids.shape}, but inputs has {self.shape}")
        return ids


class BatchRecord(NamedTuple):
    """All that a forward and its backward need to know of a batch: views of one int32 upload."""

    inputs: Array
    targets: Array
    positions: Array
    starts: Array
    ends: Array
    order: Array
    bucket_ends: Array
    target_count: Array


def pack(batch: Batch, first_position: int = 0) -> HostArray:
    if batch._packed is not None and not first_position:
        return batch._packed
    positions, starts, ends = visibility(batch.documents)
    fields = [batch.inputs, batch.targets, positions + first_position, starts, ends]
    fields += [*buckets(batch.inputs.reshape(-1)), np.array([batch.count])]
    return np.concatenate([field.reshape(-1) for field in fields], dtype=INT32)


def prepacked(batch: Batch) -> Batch:
    """The batch, which now keeps what `pack` makes of it, at more than twice its own size."""
    batch._packed = pack(batch)
    batch._packed.flags.writeable = False
    return batch


def unpack(packed: Array, shape: Shape) -> BatchRecord:
    size = math.prod(shape)
    shapes = [shape] * 5 + [(size,), (size,), (1,)]
    return BatchRecord(*(packed.view(index * size, field) for index, field in enumerate(shapes)))


def upload(batch: Batch, backend: Backend) -> BatchRecord:
    return unpack(backend.upload(pack(batch)), batch.shape)


def visibility(documents: HostArray) -> tuple[HostArray, HostArray, HostArray]:
    """Each token's position, the first key that it sees, and the end of the queries that see it."""
    length = documents.shape[1]
    index = np.arange(length)
    edges = np.ones((len(documents), length + 1), bool)
    edges[:, 1:-1] = documents[:, 1:] != documents[:, :-1]
    starts = np.maximum.accumulate(np.where(edges[:, :-1], index, 0), axis=1)
    ends = np.minimum.accumulate(np.where(edges[:, 1:], index + 1, length)[:, ::-1], axis=1)[:, ::-1]
    padding = documents < 0
    return (
        np.where(padding, 0, index - starts),
        np.where(padding, index + 1, starts),
        np.where(padding, index, ends),
    )
