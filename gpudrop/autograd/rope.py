"""Rotary positions, by themselves or with what else comes between the product and attention."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from gpudrop.autograd.arithmetic import alike
from gpudrop.autograd.norms import Norm
from gpudrop.autograd.recompute import when_needed
from gpudrop.autograd.recording import record
from gpudrop.autograd.rotation import RopeScaling, Rotation
from gpudrop.autograd.slot import Slot, accumulating
from gpudrop.autograd.tensor import Tensor, wide_data_of
from gpudrop.autograd.tiles import outside_tiles
from gpudrop.autograd.tokens import Tokens, as_ids
from gpudrop.backend import ops
from gpudrop.backend.array import Array
from gpudrop.backend.dtypes import INT32, wide
from gpudrop.backend.ops import Heads
from gpudrop.base import checks
from gpudrop.base.errors import InputError


def rope(
    x: Tensor,
    positions: Tokens | ArrayLike | None = None,
    *,
    head_size: int,
    heads: int | None = None,
    base: float = 10_000.0,
    scaling: RopeScaling | None = None,
) -> Tensor:
    """Turn adjacent pairs of `x` `[rows, length, heads * head_size]` by their token's position, by default 0, 1, 2...

    Given `heads`, only that many turn, and the rest is copied. So queries, keys and values may lie side by side.
    """
    alike("rope", x)
    size, base = checks.whole("head_size", head_size), checks.real("base", base, above=0)
    if x.ndim != 3 or size % 2 or x.shape[-1] % size or not x.size:
        raise InputError(
            f"rope: needs [rows, length, heads * {size}] and an even head size, not shape {x.shape}"
        )
    most = x.shape[-1] // size
    rotated = size * (most if heads is None else checks.whole("heads", heads, most=most))
    if not isinstance(scaling, RopeScaling | None):
        raise InputError(f"rope: scaling must be a config's `rope_scaling`, not {scaling!r}")
    return _Rope(*angles(x, positions, Rotation(size, size, base, scaling)), rotated).of(x)


def prepare_heads(
    x: Tensor,
    positions: Tokens | None,
    heads: Heads,
    rotation: Rotation,
    bias: Tensor | None,
    norms: Sequence[Norm] | None,
    value_norm: bool = False,
) -> Tensor:
    """All between the product and attention, in one pass: a bias, the RMS `norms` of queries and keys, and RoPE.

    With those, `value_norm` is one of the values that has no gain. Queries may come alone, with one norm.
    """
    rows, cos_sin = angles(x, positions, rotation) if rotation.turned else (None, None)
    if bias is None and not norms:
        if rows is None or cos_sin is None:
            return x
        return _Rope(rows, cos_sin, (heads.query + heads.kv) * heads.size).of(x)
    query_gain, key_gain, eps = None, None, 0.0
    if norms:
        query_gain, key_gain, eps = norms[0].gain, norms[1].gain if heads.kv else None, norms[0].eps
    gains = wide_data_of(query_gain), wide_data_of(key_gain)
    steps = _Steps(heads, rows, cos_sin, wide_data_of(bias), *gains, eps, value_norm)
    node = _Prepared(steps, x.data.matrix() if norms else None)
    out = x.backend.empty(x.shape, x.element)
    prepared = record(node, [x, bias, query_gain, key_gain], out)
    return when_needed(lambda: ops.qkv(x.data.matrix(), out.matrix(), *steps), prepared)


def angles(x: Tensor, positions: Tokens | ArrayLike | None, rotation: Rotation) -> tuple[Array, Array]:
    """A table of cosines and sines, and each token's row in it."""
    backend, dtype = x.backend, wide(x.element)
    if isinstance(positions, Tokens):
        if (key := (rotation, dtype)) not in positions.tables:
            whole = rotation.cos_sin(np.arange(positions.context if backend.holds_values else 1))
            shape = positions.context, rotation.head_size
            positions.tables[key] = backend.lasting(np.broadcast_to(whole.astype(dtype), shape), "weights")
        rows, table = positions.positions, positions.tables[key]
    else:
        outside_tiles("rope without the model's `tokens`")
        given = np.broadcast_to(np.arange(x.shape[1]), x.shape[:2]) if positions is None else positions
        distinct, index = np.unique(given := as_ids("positions", given), return_inverse=True)
        rows = backend.upload(index.reshape(given.shape).astype(INT32))
        table = backend.upload(rotation.cos_sin(distinct).astype(dtype))
    if rows.shape != x.shape[:2]:
        raise InputError(f"rope: positions of shape {rows.shape} do not go with a tensor of shape {x.shape}")
    return rows.reshape(rows.size), table


class _Steps(NamedTuple):
    """The arguments that `ops.qkv` and its backward share."""

    heads: Heads
    positions: Array | None
    cos_sin: Array | None
    bias: Array | None
    query_gain: Array | None
    key_gain: Array | None
    eps: float
    value_norm: bool


@dataclass
class _Prepared:
    steps: _Steps
    x: Array | None  # which only the norms need

    def backward(self, dout: Slot, dx: Slot, *dweights: Slot) -> None:
        upstream = dout.take().matrix()
        through = upstream.like()
        with accumulating(*dweights) as ((dbias, dquery_gain, dkey_gain), add):
            ops.qkv_backward(upstream, through, *self.steps, self.x, dbias, dquery_gain, dkey_gain, add)
        dx.add(through)


@dataclass
class _Rope:
    positions: Array
    cos_sin: Array
    rotated: int

    def of(self, x: Tensor) -> Tensor:
        out = x.backend.empty(x.shape, x.element)
        return when_needed(lambda: self._rotate(x.data, out, inverse=False), record(self, [x], out))

    def backward(self, dout: Slot, dx: Slot) -> None:
        upstream = dout.take()
        through = upstream.like()
        self._rotate(upstream, through, inverse=True)
        dx.add(through)

    def _rotate(self, x: Array, out: Array, *, inverse: bool) -> None:
        ops.rope(x.matrix(), self.positions, self.cos_sin, out.matrix(), self.rotated, inverse)
