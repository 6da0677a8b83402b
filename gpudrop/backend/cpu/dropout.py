"""Dropout masks, regenerated from the counter wherever they are needed."""

import numpy as np

from gpudrop.backend.cpu.threads import flat_pieces, spread
from gpudrop.backend.dtypes import DType, HostArray, wide, widen
from gpudrop.backend.ops import Mask
from gpudrop.base import rng


def multiplier(cursor: HostArray, mask: Mask, start: int, count: int, dtype: DType) -> HostArray:
    """Elements `start` to `start + count - 1` of the mask."""
    position, threshold, scale = _fields(cursor)
    kept = rng.words(mask.key, position + mask.offset + start, count) >= np.uint64(threshold)
    values: HostArray = np.multiply(kept, dtype.type(scale), dtype=dtype)
    return values


def attention_multiplier(
    cursor: HostArray, mask: Mask, matrices: HostArray, length: int, queries: slice, keys: slice, dtype: DType
) -> HostArray:
    """A tile of each of these `matrices`, which count the heads of the whole batch."""
    position, threshold, scale = _fields(cursor)
    firsts = matrices * np.uint64(rng.attention_side(length) ** 2) + np.uint64(position + mask.offset)
    kept = rng.attention_kept(mask.key, firsts, threshold, length, queries, keys)
    values: HostArray = np.multiply(kept, dtype.type(scale), dtype=dtype)
    return values


def dropped(x: HostArray, cursor: HostArray, mask: Mask, start: int) -> HostArray:
    """`x` times the mask from element `start` on, rounded to `x`'s dtype."""
    product = multiplier(cursor, mask, start, x.size, wide(x.dtype)).reshape(x.shape)
    product *= widen(x)
    return product.astype(x.dtype, copy=False)


def dropout_mask(out: HostArray, cursor: HostArray, mask: Mask) -> None:
    out = out.reshape(-1)

    def work(piece: slice) -> None:
        out[piece] = multiplier(cursor, mask, piece.start, piece.stop - piece.start, out.dtype)

    spread(work, flat_pieces(out.size))


def dropout(x: HostArray, y: HostArray, cursor: HostArray, mask: Mask, flag: HostArray | None) -> None:
    x, y = x.reshape(-1), y.reshape(-1)

    def work(piece: slice) -> None:
        y[piece] = dropped(x[piece], cursor, mask, piece.start)
        if flag is not None:
            flag_nonfinite(y[piece], flag)

    spread(work, flat_pieces(x.size))


def flag_nonfinite(x: HostArray, flag: HostArray) -> None:
    if not np.isfinite(x).all():
        flag[...] = 1


def _fields(cursor: HostArray) -> tuple[int, int, float]:
    return cursor.item(0), cursor.item(1), cursor.view(np.float64).item(2)
