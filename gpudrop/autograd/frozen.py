"""Products with a frozen matrix, which makes them itself from whatever form it is stored in."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from gpudrop.autograd.parameter import Store
from gpudrop.autograd.recompute import Kept, fetch, when_needed
from gpudrop.autograd.recording import current, record
from gpudrop.autograd.slot import Slot, converted
from gpudrop.autograd.tensor import Tensor
from gpudrop.backend import ops
from gpudrop.backend.array import Array


class Up(NamedTuple):
    """What adapters add to an output, as `ops.low_rank` takes it."""

    low: Array
    b: Array
    scales: Array


class Down(NamedTuple):
    """What adapters add to an input's gradient: `dlow.T @ a`."""

    dlow: Array
    a: Array


class Frozen(Protocol):
    """A matrix `[out, in]`. It is handed the adapters' terms unmultiplied, to add them where that costs it least."""

    @property
    def outputs(self) -> int: ...

    def forward(self, x: Array, y: Array, up: Up | None = None) -> None:
        """`y = x @ matrix.T + up`, where `x` and `y` are matrices."""

    def backward(self, dy: Array, dx: Array, down: Down | None = None, add: bool = False) -> None:
        """`dx = dy @ matrix + down`, or with `add`, `dx += dy @ matrix`."""


@dataclass
class Dense:
    """A matrix of floats, or the recipe that makes one for each product.

    The adapters' term is written first and the product adds to it, which spares a pass over the result.
    """

    matrix: Kept
    outputs: int

    def forward(self, x: Array, y: Array, up: Up | None = None) -> None:
        if up is not None:
            ops.low_rank(*up, y)
        ops.matmul(x, fetch(self.matrix), y, transpose_b=True, add=up is not None)

    def backward(self, dy: Array, dx: Array, down: Down | None = None, add: bool = False) -> None:
        if down is not None:
            ops.matmul(*down, dx, transpose_a=True)
        ops.matmul(dy, fetch(self.matrix), dx, add=add or down is not None)


@dataclass
class SideBySide:
    """Matrices that cannot be multiplied as one. Each makes its own columns of the output."""

    parts: Sequence[Frozen]

    @property
    def outputs(self) -> int:
        return sum(part.outputs for part in self.parts)

    def forward(self, x: Array, y: Array, up: Up | None = None) -> None:
        for part, columns, own in self._each(y):
            part.forward(x, own)
            ops.strided_copy(own, y, target=columns)
        if up is not None:
            term = y.like()
            ops.low_rank(*up, term)
            ops.binary(y, term, y, "add")

    def backward(self, dy: Array, dx: Array, down: Down | None = None, add: bool = False) -> None:
        for part, columns, own in self._each(dy):
            ops.strided_copy(dy, own, source=columns)
            part.backward(own, dx, down, add)
            down, add = None, True

    def _each(self, whole: Array) -> Iterator[tuple[Frozen, ops.Slices, Array]]:
        """Each part, its columns, and room for them."""
        first = 0
        for part in self.parts:
            columns = slice(None), slice(first, first + part.outputs)
            yield part, columns, whole.like((whole.shape[0], part.outputs))
            first += part.outputs


def frozen_product(x: Tensor, matrix: Frozen, store: Store) -> Tensor:
    """`x @ matrix.T`. Backward needs nothing of `x`, but the matrix's `store` must not change until then."""
    recording = current()
    if recording is not None and x.requires_grad:
        recording.revisions.setdefault(store, store.revision)
    values = x.data.matrix()
    y = values.like((*x.shape[:-1], matrix.outputs))
    return when_needed(lambda: matrix.forward(values, y.matrix()), record(_Product(matrix), [x], y))


@dataclass
class _Product:
    matrix: Frozen

    def backward(self, dy: Slot, dx: Slot) -> None:
        g = converted(dy.take(), dx.dtype).matrix()
        through = g.like(dx.shape)
        self.matrix.backward(g, through.matrix())
        dx.add(through)
