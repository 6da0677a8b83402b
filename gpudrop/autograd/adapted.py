"""A frozen product plus low-rank ones: `x @ base.T + scale * dropout(x) @ a.T @ b.T`.

The adapters' product is written first, and the base's adds to it, which costs that product almost nothing and spares
a pass over the output. Backward makes the input's gradient in the same way. Several adapters whose outputs lie side by
side share each op: their `a` lie end to end, and so do their `b`.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from gpudrop.autograd.masks import Draw
from gpudrop.autograd.recompute import Kept, fetch, keep, when_needed
from gpudrop.autograd.recording import record
from gpudrop.autograd.slot import Slot, converted
from gpudrop.autograd.tensor import Tensor
from gpudrop.backend import ops
from gpudrop.backend.array import Array


def adapted(x: Tensor, base: Tensor, a: Tensor, b: Tensor, scales: Array, draws: Sequence[Draw]) -> Tensor:
    """`a` is `[adapters * rank, in]`, `b` is `[out, rank]`, and `draws` has a mask for each adapter, or none.

    `scales` is as `ops.low_rank` takes it.
    """
    values, matrix = x.data.matrix(), base.data
    low, y = values.like((a.shape[0], values.shape[0])), values.like((*x.shape[:-1], base.shape[0]))
    node = _Adapted(keep(x), keep(base), a.data, b.data, scales, draws, low)
    for rows, draw in node.parts():
        ops.matmul(a.data[rows], _dropped(values, draw, checked=True), low[rows], transpose_b=True)

    def multiply() -> None:
        ops.low_rank(low, node.b, scales, y.matrix())
        ops.matmul(values, matrix, y.matrix(), transpose_b=True, add=True)

    return when_needed(multiply, record(node, [x, a, b], y))


@dataclass
class _Adapted:
    x: Kept
    base: Kept
    a: Array
    b: Array
    scales: Array
    draws: Sequence[Draw]
    low: Array  # `a @ dropout(x).T`, which has each adapter's rows in one piece

    def parts(self) -> list[tuple[slice, Draw | None]]:
        """The rows of `a` that see the same input."""
        rank = self.b.shape[1]
        each: list[tuple[slice, Draw | None]] = [
            (slice(n * rank, (n + 1) * rank), draw) for n, draw in enumerate(self.draws)
        ]
        return each or [(slice(None), None)]

    def backward(self, dy: Slot, dx: Slot, da: Slot, db: Slot) -> None:
        g, dlow = converted(dy.take(), self.a.dtype).matrix(), self.low.like()
        self._to_b(g, dlow, db)
        if da.wanted:
            self._to_a(dlow, da)
        if dx.wanted:
            through = self._to_x(dlow)
            ops.matmul(g, fetch(self.base), through, add=True)
            dx.add(through)

    def _to_b(self, g: Array, dlow: Array, db: Slot) -> None:
        """It fills `dlow` too."""
        total = self.scales.like(self.b.shape) if db.wanted else None
        ops.low_rank_backward(g, self.low, self.b, self.scales, dlow, total)
        if total is not None:
            db.add(total)

    def _to_a(self, dlow: Array, da: Slot) -> None:
        x = fetch(self.x).matrix()
        with da.accumulator() as (total, add):
            for rows, draw in self.parts():
                ops.matmul(dlow[rows], _dropped(x, draw), total[rows], add=add)

    def _to_x(self, dlow: Array) -> Array:
        def share(rows: slice, draw: Draw | None) -> Array:
            ops.matmul(
                dlow[rows], self.a[rows], out := dlow.like((dlow.shape[1], self.a.shape[1])), transpose_a=True
            )
            return _dropped(out, draw)

        first, *others = self.parts()
        total = share(*first)
        for other in others:
            ops.binary(total, share(*other), total, "add")
        return total


def _dropped(x: Array, draw: Draw | None, *, checked: bool = False) -> Array:
    """Only the forward is `checked` for values that are not finite."""
    if draw is None:
        return x
    ops.dropout(x, out := x.like(), draw.cursor, draw.mask, draw.flag if checked else None)
    return out
