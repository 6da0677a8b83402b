"""A weight as a layer declares it, and where the weights of a model lie in their flat stores."""

import itertools
import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from numbers import Real
from typing import Any, Literal, NoReturn, Self

import numpy as np
from numpy.typing import ArrayLike

from gpudrop.autograd.creation import uniform_weights
from gpudrop.autograd.frozen import Dense, Frozen
from gpudrop.autograd.layout import concatenate
from gpudrop.autograd.parameter import Parameter, Seat, Store
from gpudrop.autograd.recompute import in_forward
from gpudrop.autograd.tensor import Tensor, as_numbers
from gpudrop.backend import ops
from gpudrop.backend.array import Array, Shape
from gpudrop.backend.base import Backend
from gpudrop.backend.dtypes import DType, HostArray, wide
from gpudrop.backend.offload.parts import NO_PART, Offload
from gpudrop.backend.ops import Halves
from gpudrop.base import checks
from gpudrop.base.errors import InputError, StateError
from gpudrop.base.rng import Generator

_ALIGNMENT = 128  # elements: 256 bytes in the narrowest dtype
# A table is padded to a multiple of this, so that a row of 16-bit logits is whole 16-byte accesses.
_TABLE_ROWS = 8

# vector: a gain or a bias, which keeps float32 and does not decay
# linear: a linear layer's `[in, out]`, stored `[out, in]` so that several can lie end to end as one
# table:  has a row for each token, and grows with the vocabulary
# rows:   is looked up as a table is, but keeps its size
Role = Literal["vector", "linear", "table", "rows", "other"]
Start = float | Callable[[Shape, Generator], ArrayLike]
Values = Iterable[tuple[str, Any]]  # weights by name, one at a time: arrays, or what a quantized one takes


class Named:
    """A part of a layer. Its name is that of the attribute which holds it, unless it is given another."""

    _name: str | int | None = None

    def named(self, name: str) -> Self:
        """With "", it adds nothing to the names of what it holds."""
        self._name = str(name)
        return self


class Weight(Named, Parameter):
    """A parameter that a layer declares. It gets its memory, dtype and values when the model is made.

    `start` is a number, or a function of the shape and a `Generator`. By default a matrix is Xavier's, and all else 0.
    """

    def __init__(self, shape: int | Shape, start: Start | None = None, *, role: Role | None = None) -> None:
        if not isinstance(shape, tuple | list):
            shape = (shape,)
        self._shape = tuple(checks.whole("each side of a weight", side) for side in shape)
        if start is None:
            start = xavier if self.ndim == 2 else 0.0
        if not role:
            role = "vector" if self.ndim < 2 else "other"
        if not (isinstance(start, Real) or callable(start)):
            raise InputError(
                f"a weight starts as a number, or a function of its shape and a generator, not {start!r}"
            )
        self.start: Start = start
        self.role: Role = role
        self.follows: Weight | None = None  # with no gap, so that one product serves both
        self.halves = Halves()  # of outputs that RoPE turns, which are quantized in transformers' order
        self.spared = False  # whether it stays in floats when its model is quantized
        self.is_small = False  # as a `Linear` may say
        self.fixed = False  # whether it is frozen in every model
        # A large table that is only looked up. Frozen, it stays on the host, and an adapter trains none of its rows.
        self.aside = False
        self.adapted_as: str | None = None  # its name, if it has an adapter

    def __getattr__(self, name: str) -> NoReturn:
        if name in ("_data", "slot", "store"):
            raise StateError(
                "this weight has no memory yet: give its layers to a Decoder, or call their `allocate`"
            )
        raise AttributeError(f"'Weight' object has no attribute {name!r}")

    def __repr__(self) -> str:
        if "store" in vars(self):
            return super().__repr__()
        return f"Weight({self.shape})"

    @property
    def data(self) -> Array:
        self._check_reading()
        return super().data

    @property
    def finest_data(self) -> Array:
        self._check_reading()
        return super().finest_data

    @property
    def padded_shape(self) -> Shape:
        if self.role == "table":
            return round_up(self.shape[0], _TABLE_ROWS), *self.shape[1:]
        return self.shape

    @property
    def order(self) -> Literal["C", "F"]:
        """Of its elements in memory, as NumPy names it."""
        return "F" if self.role == "linear" else "C"

    @property
    def is_matrix(self) -> bool:
        """Whether it maps one width to another, and so suits Muon."""
        return self.ndim == 2 and self.role in ("linear", "other") and not self.is_small

    def stored_as(self, precision: DType) -> DType:
        """The dtype of its one copy when it is frozen, and of the copy that is computed with when it is not."""
        if self.role == "vector":
            return wide(precision)
        return precision

    def adjoins(self, following: "Weight") -> bool:
        """Whether one `matrix` can be made of both."""
        return following.store is self.store and following.offset == self.offset + self.size

    def matrix(self, stretch: Sequence["Weight"]) -> Tensor:
        """`[out, in]`, of linear weights that lie end to end from this one."""
        return joined(stretch, (sum(weight.shape[1] for weight in stretch), self.shape[0]))

    def frozen_form(self, stretch: Sequence["Weight"]) -> Frozen:
        """What makes the products of that `matrix`, once it is frozen."""
        matrix = self.matrix(stretch)
        return Dense(matrix.data, matrix.shape[0])

    def first_values(self, generator: Generator) -> HostArray:
        if callable(self.start):
            return np.asarray(self.start(self.shape, generator))
        return np.full(self.shape, self.start)

    def _check_reading(self) -> None:
        if self.adapted_as is not None and in_forward.get() is not None:
            raise InputError(
                f"the model reads {self.adapted_as} itself, which would leave out its adapter; multiply by it with "
                "its Linear's `product(x)`, or leave it out of --lora-targets"
            )

    def _place(self, store: Store, part: range, precision: DType) -> None:
        if "store" in vars(self):
            raise InputError("these layers belong to a model already; make new ones for each")
        self.precision = precision  # of the model
        dtype, padding = self.stored_as(precision), len(part) - self.size
        super().__init__(
            store, part.start, self.shape, dtype=dtype, transposed=self.order == "F", padding=padding
        )


class Quantized(Weight):
    """A frozen linear weight that lies in a store of bytes, in some form of its own."""

    def __init__(self, weight: Weight) -> None:
        super().__init__(weight.shape, weight.start, role=weight.role)
        self._name, self.halves, self.adapted_as = weight._name, weight.halves, weight.adapted_as

    @property
    def element(self) -> DType:
        return self.precision

    @property
    def data(self) -> Array:
        self._check_reading()
        stored = self.matrix([self]).data
        upright = stored.like(self.shape)
        ops.transpose(stored, upright)
        return upright

    finest_data = data

    def stored_as(self, precision: DType) -> DType:
        return np.dtype(np.uint8)

    def check_size(self, elements: int) -> None:
        if elements >= 2**31:
            raise InputError(f"a matrix of shape {self.shape} is too large to quantize")

    def checked(self, values: ArrayLike | Tensor) -> HostArray:
        host = as_numbers(values)
        if host.shape != self.shape:
            raise InputError(f"cannot assign values of shape {host.shape} to a weight of shape {self.shape}")
        return host


def fuse(weights: Sequence[Weight]) -> None:
    """Have them lie end to end, wherever they share a store."""
    for first, second in itertools.pairwise(weights):
        second.follows = first


def xavier(shape: Shape, generator: Generator, scale: float = 1.0) -> HostArray:
    return uniform_weights(shape, generator, fan=sum(shape)) * scale


def first_values(weights: Mapping[str, Weight], seed: int) -> Values:
    """They are drawn in order from one generator."""
    generator = Generator(seed)
    return ((name, weight.first_values(generator)) for name, weight in weights.items())


def place(
    weights: Mapping[str, Weight],
    backend: Backend,
    dtype: DType,
    frozen: Collection[str],
    offload: Offload = NO_PART,
    looked_up: Collection[Weight] = (),
) -> list[Store]:
    """Give the weights their memory: one store for those that train, and one for each kind of the `frozen`.

    Frozen tables that are `looked_up` go to the host by themselves, and frozen vectors are too small to be worth it.
    """
    kinds: dict[tuple[bool, DType, str, Offload], list[Weight]] = {}
    for name, weight in weights.items():
        if name not in frozen:
            kind = False, dtype, "weights", offload
        else:
            part = "embedding" if weight in looked_up else "weights"
            away = NO_PART if weight.role == "vector" else offload
            if weight.aside:
                away |= {part}
            kind = True, weight.stored_as(dtype), part, away
        kinds.setdefault(kind, []).append(weight)
    stores = []
    for (is_frozen, stored, part, away), members in kinds.items():
        offsets = [0]
        for weight, following in itertools.zip_longest(members, members[1:]):
            end = offsets[-1] + math.prod(weight.padded_shape)
            if following is None or following.follows is not weight:
                end = round_up(end, _ALIGNMENT)
            offsets.append(end)
        stores.append(Store(backend, stored, offsets[-1], frozen=is_frozen, offload=away, part=part))
        for weight, ends in zip(members, itertools.pairwise(offsets), strict=True):
            weight._place(stores[-1], range(*ends), dtype)
    return stores


def give_seats(weights: Mapping[str, Weight], frozen: Collection[str]) -> None:
    """To all of a model's weights, after `place` has had those that this process holds."""
    alike: dict[Shape, list[Weight]] = {}
    for name, weight in weights.items():
        weight.seat = None
        if weight.is_matrix and name not in frozen:
            stored = weight.shape
            if weight.order == "F":
                stored = stored[::-1]
            alike.setdefault(stored, []).append(weight)
    for shape, members in alike.items():
        for number, weight in enumerate(members):
            weight.seat = Seat(shape, number, len(members))


def stretches(weights: Sequence[Weight]) -> list[list[Weight]]:
    """Those that lie end to end: all of a fused layer's, unless only some are frozen, quantized or shared."""
    found: list[list[Weight]] = []
    for weight in weights:
        if not found or not found[-1][-1].adjoins(weight):
            found.append([])
        found[-1].append(weight)
    return found


def matrix_of(weights: Sequence[Weight]) -> Tensor:
    """Linear weights as one matrix `[out, in]`, which is a copy only if they do not all lie end to end."""
    first, *others = (stretch[0].matrix(stretch) for stretch in stretches(weights))
    if not others:
        return first
    return concatenate([first, *others])


def joined(weights: Sequence[Weight], shape: Shape) -> Parameter:
    """Weights that lie end to end, as one parameter over the same memory."""
    first = weights[0]
    padding = weights[-1].reach - first.offset - math.prod(shape)
    return Parameter(first.store, first.offset, shape, dtype=first.element, padding=padding)


def round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple
