"""Looking rows up by token id."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from gpudrop.autograd.arithmetic import alike, astype
from gpudrop.autograd.masks import Draw, arguments_of, drop
from gpudrop.autograd.recording import record
from gpudrop.autograd.slot import Slot
from gpudrop.autograd.tensor import Tensor
from gpudrop.autograd.tokens import Tokens, as_ids, buckets, check_ids
from gpudrop.backend import ops
from gpudrop.backend.array import Array
from gpudrop.backend.dtypes import wide
from gpudrop.backend.ops import Mask
from gpudrop.base.errors import InputError


class NewRows(NamedTuple):
    """Rows that train, and that a frozen table has copies of in some `runs` of its own rows."""

    values: Tensor
    runs: Sequence[range]

    @property
    def places(self) -> list[tuple[slice, slice]]:
        """Each run's rows of the `values`, and of the table."""
        places, done = [], 0
        for run in self.runs:
            places.append((slice(done, done + len(run)), slice(run.start, run.stop)))
            done += len(run)
        return places


def embedding(table: Tensor, ids: Tokens | ArrayLike) -> Tensor:
    """`table[ids]`, with a gradient that is exactly the same each time."""
    return astype(lookup(table, ids), table.dtype)


def lookup(
    table: Tensor, ids: Tokens | ArrayLike, new: NewRows | None = None, draw: Draw | None = None
) -> Tensor:
    """In float32 or better: rows of the master weights, if the table has them, and after any dropout."""
    if draw is not None and draw.explicit:
        return drop(lookup(table, ids, new), draw)
    alike("embedding", table)
    if table.ndim != 2:
        raise InputError(f"embedding: the table must be a matrix, not of shape {table.shape}")
    if isinstance(ids, Tokens):
        ids.fits("embedding", table.shape[0])
        inputs, order, bucket_ends = ids.inputs, ids.order, ids.bucket_ends
    else:
        check_ids("ids", given := as_ids("ids", ids), table.shape[0])
        inputs, order, bucket_ends = map(table.backend.upload, (given, *buckets(given.reshape(-1))))
    rows, flat = table.finest_data, inputs.reshape(inputs.size)
    out = rows.like((*inputs.shape, table.shape[1]), wide(rows.dtype))
    cursor, mask, flag = arguments_of(draw)
    ops.embedding(rows, flat, out.matrix(), cursor, mask, flag)
    if new is not None:
        return record(_NewLookup(flat, table.shape[0], new.runs, cursor, mask), [new.values], out)
    return record(_Lookup(flat, order, bucket_ends, cursor, mask), [table], out)


@dataclass
class _Lookup:
    ids: Array
    order: Array
    bucket_ends: Array
    cursor: Array | None
    mask: Mask | None

    def backward(self, dout: Slot, dtable: Slot) -> None:
        with dtable.accumulator() as accumulator:
            total = accumulator.for_adding()  # only the rows that were looked up are written
            ops.embedding_backward(
                dout.take().matrix(), self.ids, self.order, self.bucket_ends, total, self.cursor, self.mask
            )


@dataclass
class _NewLookup:
    """Only the new rows get a gradient, by a product with one-hot rows, so that the table needs none."""

    ids: Array
    vocab: int
    runs: Sequence[range]
    cursor: Array | None
    mask: Mask | None

    def backward(self, dout: Slot, drows: Slot) -> None:
        upstream = dout.take().matrix()
        if self.cursor is not None and self.mask is not None:
            dropped = upstream.like()
            ops.dropout(upstream, dropped, self.cursor, self.mask)
            upstream = dropped
        one_hot = self._one_hot(upstream)
        with drows.accumulator() as (total, add):
            ops.matmul(one_hot, upstream, total, transpose_a=True, add=add)

    def _one_hot(self, like: Array) -> Array:
        """`[tokens, new rows]`. The ids are compared as floats, which hold every one exactly."""
        upload, numbers = like.backend.upload, np.arange(self.vocab, dtype=like.dtype)
        of_rows = np.concatenate([numbers[run.start : run.stop] for run in self.runs])
        of_tokens, out = like.like((self.ids.size, 1)), like.like((self.ids.size, len(of_rows)))
        differs, one = out.like(), upload(np.ones(1, like.dtype))
        ops.embedding(upload(numbers[:, None]), self.ids, of_tokens)
        ops.binary(of_tokens, upload(of_rows), out, "sub")
        ops.binary(one, out, differs, "keep")
        ops.binary(one, differs, out, "sub")
        return out
