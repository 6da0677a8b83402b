"""A batch of token rows on the host, and the record of it that a forward uploads."""

import hashlib
import math
from collections.abc import Mapping
from functools import cached_property
from types import MappingProxyType

import numpy as np
from numpy.typing import ArrayLike

from gpudrop.autograd.tensor import as_numbers
from gpudrop.autograd.tokens import as_ids, buckets, visibility
from gpudrop.backend.array import Array, Shape
from gpudrop.backend.dtypes import INT32, HostArray
from gpudrop.backend.ops import IGNORE
from gpudrop.base.errors import InputError

_Fields = tuple[Array, Array, Array, Array, Array, Array, Array, Array]


class Batch:
    """An immutable copy of `[rows, length]` token ids.

    `targets` holds the token that should follow each input, or -100 to ignore it. `documents` labels each
    token: attention and positions start afresh wherever the label changes, and a negative label is padding.
    `columns` are more numbers for each token, by name, for an objective.
    """

    _packed: HostArray | None = None

    def __init__(
        self,
        inputs: ArrayLike,
        targets: ArrayLike | None = None,
        documents: ArrayLike | None = None,
        columns: Mapping[str, ArrayLike] | None = None,
    ) -> None:
        self._inputs = as_ids("inputs", inputs)
        if self._inputs.ndim != 2 or self._inputs.size == 0:
            raise InputError(f"inputs must be rows of token ids, such as [[1, 2]], not of shape {self.shape}")
        self._targets = self._like_inputs("targets", targets, IGNORE)
        self._documents = self._like_inputs("documents", documents, 0)
        self._columns = as_columns({} if columns is None else columns, self.shape)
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
    def columns(self) -> Mapping[str, HostArray]:
        return MappingProxyType(self._columns)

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
        """Other ranks pack it for themselves."""
        return {name: value for name, value in vars(self).items() if name != "_packed"}

    def _like_inputs(self, name: str, values: ArrayLike | None, default: int) -> HostArray:
        if values is None:
            values = np.full(self.shape, default)
        ids = as_ids(name, values)
        if ids.shape != self.shape:
            raise InputError(f"{name} has shape {ids.shape}, but inputs has {self.shape}")
        return ids


def as_columns(given: Mapping[str, ArrayLike], shape: Shape) -> dict[str, HostArray]:
    """Immutable copies in float64."""
    if not isinstance(given, Mapping):
        raise InputError(f"columns are a dict of arrays by name, not a {type(given).__name__}")
    columns = {}
    for name, values in given.items():
        column = columns[name] = as_numbers(values).astype(np.float64)
        if column.shape != shape:
            raise InputError(f"the column {name!r} has shape {column.shape}, but inputs has {shape}")
        column.flags.writeable = False
    return columns


def with_columns(batch: Batch, **columns: ArrayLike) -> Batch:
    """The same tokens, and whatever was packed of them."""
    other = Batch.__new__(Batch)
    vars(other).update(vars(batch), _columns=as_columns(columns, batch.shape))
    return other


def pack(batch: Batch) -> HostArray:
    """The first fields of `Tokens`, end to end, for one upload."""
    if batch._packed is not None:
        return batch._packed
    positions, starts, ends = visibility(batch.documents)
    fields = [batch.inputs, batch.targets, positions, starts, ends]
    fields += [*buckets(batch.inputs.reshape(-1)), np.array([batch.count])]
    return np.concatenate([field.reshape(-1) for field in fields], dtype=INT32)


def prepacked(batch: Batch) -> Batch:
    """The batch, which now keeps what `pack` makes of it, at more than twice its own size."""
    batch._packed = pack(batch)
    batch._packed.flags.writeable = False
    return batch


def position_buckets(batch: Batch) -> HostArray:
    """What the gradient of learned positions needs beside `pack`."""
    return np.concatenate(buckets(visibility(batch.documents)[0].reshape(-1)))


def selection(batch: Batch) -> HostArray:
    """The places of the tokens that have a target, filled up with others to one of a few counts, and their targets.

    Each count has a graph of its own. It is empty if few tokens would be spared.
    """
    targets = batch.targets.reshape(-1)
    count = next((count for count in selection_sizes(targets.size) if count >= batch.count), 0)
    if not count:
        return np.empty(0, INT32)
    places = np.sort(np.argsort(targets == IGNORE, kind="stable")[:count])
    return np.concatenate([places, targets[places], *buckets(places)], dtype=INT32)


def selection_sizes(tokens: int) -> list[int]:
    return [tokens * eighths // 8 for eighths in (1, 2, 4, 6) if tokens * eighths >= 8]


def unpack(packed: Array, shape: Shape) -> tuple[_Fields, Array]:
    """Views of what `pack` made, as the first fields of `Tokens`, and of whatever was uploaded after it."""
    size = math.prod(shape)
    inputs, targets, positions, starts, ends = (packed.view(index * size, shape) for index in range(5))
    order, bucket_ends = (packed.view(index * size, (size,)) for index in (5, 6))
    count, rest = packed.view(7 * size, (1,)), packed[7 * size + 1 :]
    return (inputs, targets, positions, starts, ends, order, bucket_ends, count), rest
