"""Token ids: checked on the host, so that both backends refuse the same ones in the same words, then uploaded."""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from gpudrop.autograd.masks import Draw
from gpudrop.backend.array import Array, Shape
from gpudrop.backend.dtypes import INT32, DType, HostArray
from gpudrop.backend.ops import IGNORE
from gpudrop.base.errors import InputError


class Kept(NamedTuple):
    """A state of one row. That of attention has its `shape` for `each_token`, or for each of the last `window`."""

    shape: Shape
    dtype: DType
    each_token: bool = False
    window: int | None = None


@dataclass
class States:
    """What a forward in decoding has of a cache: memory for each state that its layers ask for, in their order.

    A layer that a forward calls twice has two states. The tokens of a row follow each other, with no padding.
    """

    next: Callable[[Kept], Array]
    are_new: bool  # every row begins at position 0, so nothing in the cache is read
    goes_on: Array  # for each row, in W: 0 if it begins at position 0, and else 1
    latest: dict[object, tuple[Kept, Array]] = field(default_factory=dict)  # by the declared state
    unwritten: set[object] = field(default_factory=set)  # those that were read, and wait for their `write`
    stores: list[Callable[[], None]] = field(default_factory=list)  # for the end of the forward

    def take(self, declared: object, kept: Kept) -> Array:
        """`[rows, *shape]`, or for attention `[rows, places, *shape]`."""
        memory = self.next(kept)
        self.latest[declared] = kept, memory
        return memory


@dataclass(frozen=True, eq=False)
class Tokens:
    """A batch on the device, with all else that one pass over it needs. Layers hand it on; only `shape` is public."""

    inputs: Array
    targets: Array
    positions: Array
    starts: Array  # see `visibility`
    ends: Array
    order: Array  # see `buckets`
    bucket_ends: Array
    target_count: Array
    vocab_size: int  # the ids were checked against this, and the positions against the context
    context: int
    tables: dict[Hashable, Array]  # that last as long as the model, such as RoPE's
    draws: Mapping[Any, Draw | None] = field(default_factory=dict)  # for each of the model's dropout sites
    drawn: set[object] = field(default_factory=set)  # the sites that have used theirs
    # The tokens for the head, if not all are. Their `inputs` are their places in the batch.
    with_targets: "Tokens | None" = None
    is_selection: bool = False
    # As `order` and `bucket_ends`, if the model learns its positions.
    position_buckets: tuple[Array, ...] = ()
    states: States | None = None  # in decoding

    @property
    def shape(self) -> Shape:
        """`(rows, length)`."""
        return self.inputs.shape

    def state(self, declared: object, shape: Shape, dtype: DType) -> Array | None:
        """In decoding, the memory `[rows, *shape]` of a layer's `State`, which the caller updates in place.

        Where a row begins at position 0, it holds anything at all.
        """
        if self.states is None:
            return None
        return self.states.take(declared, Kept(shape, dtype))

    def of_positions(self) -> "Tokens":
        """To look each token's position up in a table."""
        order, ends = self.position_buckets
        return replace(self, inputs=self.positions, order=order, bucket_ends=ends, vocab_size=self.context)

    def selecting(self, selection: Array) -> "Tokens":
        """With the tokens for the head: their places, their targets and their buckets, end to end."""
        count = selection.size // 4
        places, targets, order, ends = (selection[n * count : (n + 1) * count] for n in range(4))
        some = replace(self, inputs=places, targets=targets, order=order, bucket_ends=ends, is_selection=True)
        return replace(self, with_targets=replace(some, vocab_size=self.inputs.size))

    def fits(self, name: str, vocab_size: int) -> None:
        if vocab_size < self.vocab_size:
            raise InputError(
                f"{name}: has room for {vocab_size:,} ids, but the vocabulary has {self.vocab_size:,}"
            )


def as_ids(name: str, values: ArrayLike) -> HostArray:
    """An immutable int32 copy."""
    try:
        given = np.asarray(values)
    except ValueError:
        raise InputError(f"the rows of {name} must all have the same length") from None
    if given.dtype.kind not in "iu" and given.size:
        raise InputError(f"{name} must be whole numbers, not {given.dtype}")
    ids = given.astype(INT32, order="C")
    if (ids != given).any():
        raise InputError(f"{name} holds {given[ids != given].flat[0]}, which is too large for a token id")
    ids.flags.writeable = False
    return ids


def check_ids(name: str, ids: HostArray, vocab: int, *, may_ignore: bool = False) -> None:
    wrong = (ids < 0) | (ids >= vocab)
    if may_ignore:
        wrong &= ids != IGNORE
    if wrong.any():
        where = np.argwhere(wrong)[0].tolist()
        allowed = f"0 to {vocab - 1}" + (f", or {IGNORE} to ignore one" if may_ignore else "")
        raise InputError(f"{name}{where} is {ids[tuple(where)]}, but the ids are {allowed}")


def buckets(ids: HostArray) -> tuple[HostArray, HostArray]:
    """The `order` and `bucket_ends` that `ops.embedding_backward` takes, for flat `ids`."""
    order = np.argsort(ids, kind="stable").astype(INT32)
    firsts = np.flatnonzero(np.diff(ids[order], prepend=-1))
    ends = np.zeros(ids.size, INT32)
    ends[firsts] = np.append(firsts[1:], ids.size)[: firsts.size]
    return order, ends


def visibility(documents: HostArray) -> tuple[HostArray, HostArray, HostArray]:
    """Each token's position, and the start and the end of its document, which for padding is empty."""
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
