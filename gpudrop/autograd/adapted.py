"""A frozen product plus low-rank ones: `x @ base.T + scale * dropout(x) @ a.T @ b.T`.

The base adds the adapters' term as it makes its own product, forward and backward. Several adapters whose outputs lie
side by side share each op: their `a` lie end to end, and so do their `b`.
"""

from dataclasses import dataclass
from functools import partial

from gpudrop.autograd.frozen import Down, Frozen, Up
from gpudrop.autograd.masks import Draw
from gpudrop.autograd.recompute import Kept, fetch, keep, once, when_needed
from gpudrop.autograd.recording import record
from gpudrop.autograd.slot import Slot, accumulating, converted
from gpudrop.autograd.tensor import Tensor
from gpudrop.autograd.tiles import in_tile, is_long
from gpudrop.backend import ops
from gpudrop.backend.array import Array


def adapted(x: Tensor, base: Frozen, a: Tensor, b: Tensor, scales: Array, draw: Draw | None) -> Tensor:
    """`a` is `[adapters * rank, in]`, `b` is `[out, rank]`, and `scales` is as `ops.low_rank` takes it.

    The `draw` is the first adapter's. Each of the others has the words that follow those of the one before.
    """
    values = x.data.matrix()
    lower = partial(_low, values, a.data, scales.shape[1], draw)
    if is_long(x.shape) or in_tile():  # of which a recomputed block keeps nothing but its input
        low = lower()
    else:  # it is thin, and to make it again would read all of `x`
        low = once(lower)
    y = values.like((*x.shape[:-1], base.outputs))
    node = _Adapted(keep(x), base, a.data, b.data, scales, draw, low)

    def multiply() -> None:
        base.forward(values, y.matrix(), Up(low, node.b, scales))

    return when_needed(multiply, record(node, [x, a, b], y))


def _low(x: Array, a: Array, adapters: int, draw: Draw | None) -> Array:
    low = x.like((a.shape[0], x.shape[0]))
    if draw is None:
        ops.matmul(a, x, low, transpose_b=True)
    else:
        ops.dropped_matmul(x, a, low, adapters, draw.cursor, draw.mask, draw.flag, draw.whole)
    return low


@dataclass
class _Adapted:
    x: Kept
    base: Frozen
    a: Array
    b: Array
    scales: Array
    draw: Draw | None
    low: Array  # `a @ dropout(x).T`, which has each adapter's rows in one piece

    def backward(self, dy: Slot, dx: Slot, da: Slot, db: Slot) -> None:
        g, dlow = converted(dy.take(), self.a.dtype).matrix(), self.low.like()
        self._to_b(g, dlow, db)
        if self.draw is not None:
            through = self._through_dropout(dlow, self.draw, da, dx)
            if through is not None:
                self.base.backward(g, through, add=True)
                dx.add(through)
            return
        if da.wanted:
            self._to_a(dlow, da)
        if dx.wanted:
            through = g.like((g.shape[0], self.a.shape[1]))
            self.base.backward(g, through, Down(dlow, self.a))
            dx.add(through)

    def _to_b(self, g: Array, dlow: Array, db: Slot) -> None:
        """It fills `dlow` too."""
        total = self.scales.like(self.b.shape) if db.wanted else None
        ops.low_rank_backward(g, self.low, self.b, self.scales, dlow, total)
        if total is not None:
            db.add(total)

    def _to_a(self, dlow: Array, da: Slot) -> None:
        """If `x` has to be made again, it is gone before its gradient takes room."""
        x = fetch(self.x).matrix()
        with da.accumulator() as (total, add):
            ops.matmul(dlow, x, total, add=add)

    def _through_dropout(self, dlow: Array, draw: Draw, da: Slot, dx: Slot) -> Array | None:
        """It adds to `da` and returns the adapters' part of `dx`, in one op, which makes each mask once for both."""
        x = fetch(self.x).matrix() if da.wanted else None
        through = dlow.like((dlow.shape[1], self.a.shape[1])) if dx.wanted else None
        adapters = self.scales.shape[1]
        with accumulating(da) as ((total,), add):
            ops.dropped_matmul_backward(
                dlow, x, self.a, total, through, adapters, draw.cursor, draw.mask, add, draw.whole
            )
        return through
