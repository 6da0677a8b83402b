"""Token ids on the host: checked there, so that both backends refuse the same ones in the same words."""

import numpy as np
from numpy.typing import ArrayLike

from gpudrop.backend.dtypes import INT32, HostArray
from gpudrop.backend.ops import IGNORE
from gpudrop.errors import InputError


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
