"""The tensor that users hold: an array, and a place on a tape if it is tracked."""

from __future__ import annotations

from collections.abc import Callable
from numbers import Number
from typing import Any, Protocol, TypeVar, cast

import numpy as np
from numpy.typing import ArrayLike

from gpudrop.autograd.slot import Slot, converted
from gpudrop.backend.array import Array, Shape
from gpudrop.backend.base import Backend
from gpudrop.backend.dtypes import BFLOAT16, DType, HostArray, wide
from gpudrop.base.errors import InputError

Axes = int | tuple[int, ...] | None
Method = TypeVar("Method", bound=Callable[..., "Tensor"])

_methods: dict[str, Callable[..., Tensor]] = {}


def method(function: Method) -> Method:
    """Supply a function that an operator or a method of `Tensor` calls. It is built on `Tensor`, so it comes later."""
    _methods[function.__name__] = function
    return function


class Recipe(Protocol):
    """The node of an op that can make its output again, with the same bits, from what it keeps anyway."""

    def output(self) -> Array: ...


class Tensor:
    """An immutable array of floats on one device. Make one with `gpudrop.tensor`."""

    __array_ufunc__ = None  # `ndarray * tensor` comes to our operators instead of looping over elements
    __iter__ = None  # or Python would loop over a tensor by indexing it
    views_weights = False  # whether `data` is a store's own memory, which the next update will change

    def __init__(self, data: Array, slot: Slot | None = None) -> None:
        self._data = data
        self.slot = slot
        self.recipe: Recipe | None = None
        # Fills in the values when they are first needed, unless something else has done so by then.
        self.deferred: Callable[[], None] | None = None

    @property
    def data(self) -> Array:
        if self.deferred is not None:
            fill, self.deferred = self.deferred, None
            fill()
        return self._data

    @property
    def finest_data(self) -> Array:
        """`data`, or a parameter's master weights."""
        return self.data

    @property
    def wide_data(self) -> Array:
        """The values in float32 or better."""
        return converted(self.finest_data, wide(self.element))

    @property
    def backend(self) -> Backend:
        return cast(Backend, self._data.backend)

    @property
    def element(self) -> DType:
        """`dtype`, as NumPy's object."""
        return self._data.dtype

    @property
    def shape(self) -> Shape:
        return self._data.shape

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return self._data.size

    @property
    def dtype(self) -> str:
        return self.element.name

    @property
    def device(self) -> str:
        return self.backend.name

    @property
    def requires_grad(self) -> bool:
        """Whether this is a parameter, or was computed from one on a tape."""
        return self.slot is not None

    @property
    def grad(self) -> Tensor | None:
        """Only parameters keep a gradient."""
        return None

    def numpy(self) -> HostArray:
        """A copy on the host. This waits for the device."""
        return self.backend.show(self.data)

    def item(self) -> float:
        if self.size != 1:
            raise InputError(f"only a tensor of one element is a number, and this one has shape {self.shape}")
        return float(self.numpy().reshape(()))

    def detach(self) -> Tensor:
        """The same values, untracked."""
        return Tensor(self._exported())

    def _exported(self) -> Array:
        """Weights are copied, so that nobody can change them behind the revision's back."""
        return self.data.copy() if self.views_weights else self.data

    def __float__(self) -> float:
        return self.item()

    def __bool__(self) -> bool:
        return bool(self.item())

    def __eq__(self, other: object) -> bool:
        """Tensors are equal only to themselves. Against numbers, a plain False would pass for a mask."""
        if isinstance(other, Number | np.ndarray):
            raise InputError("a tensor is not compared element by element; compare its numpy() or its item()")
        return self is other

    __hash__ = object.__hash__

    def __format__(self, spec: str) -> str:
        return format(self.item(), spec) if spec else repr(self)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> HostArray:
        if copy is False:
            raise InputError("np.asarray copies a tensor; np.from_dlpack shares its memory")
        return np.asarray(self.numpy(), dtype)

    def __dlpack__(self, **options: Any) -> Any:
        return self.backend.lend(self._exported()).__dlpack__(**options)

    def __dlpack_device__(self) -> Any:
        return self.backend.lend(self._data.view(0, (0,))).__dlpack_device__()

    def __repr__(self) -> str:
        values = self.numpy().astype(wide(self.element))
        text = np.array2string(values, separator=", ", prefix="tensor(")
        tracked = ", requires_grad=True" if self.requires_grad else ""
        return f"tensor({text}, dtype={self.dtype!r}, device={self.device!r}{tracked})"

    def __add__(self, other: Operand) -> Tensor:
        return _methods["add"](self, other)

    def __radd__(self, other: Operand) -> Tensor:
        return _methods["add"](other, self)

    def __sub__(self, other: Operand) -> Tensor:
        return _methods["sub"](self, other)

    def __rsub__(self, other: Operand) -> Tensor:
        return _methods["sub"](other, self)

    def __mul__(self, other: Operand) -> Tensor:
        return _methods["mul"](self, other)

    def __rmul__(self, other: Operand) -> Tensor:
        return _methods["mul"](other, self)

    def __truediv__(self, other: Operand) -> Tensor:
        return _methods["div"](self, other)

    def __rtruediv__(self, other: Operand) -> Tensor:
        return _methods["div"](other, self)

    def __lt__(self, other: Operand) -> Tensor:  # type: ignore[misc]
        return _methods["compare"]("less", self, other)

    def __le__(self, other: Operand) -> Tensor:  # type: ignore[misc]
        return _methods["compare"]("at_most", self, other)

    def __gt__(self, other: Operand) -> Tensor:  # type: ignore[misc]
        return _methods["compare"]("less", other, self)

    def __ge__(self, other: Operand) -> Tensor:  # type: ignore[misc]
        return _methods["compare"]("at_most", other, self)

    def __neg__(self) -> Tensor:
        return _methods["mul"](self, -1)

    def __matmul__(self, other: Operand) -> Tensor:
        return _methods["matmul"](self, other)

    def __rmatmul__(self, other: Operand) -> Tensor:
        return _methods["matmul"](other, self)

    def sum(self, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
        return _methods["sum"](self, axis, keepdims=keepdims)

    def mean(self, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
        return _methods["mean"](self, axis, keepdims=keepdims)

    def reshape(self, *shape: int | Shape) -> Tensor:
        return _methods["reshape"](self, shape[0] if len(shape) == 1 else shape)

    def transpose(self, *axes: int | Shape | None) -> Tensor:
        return _methods["transpose"](self, axes[0] if len(axes) == 1 else axes or None)

    @property
    def T(self) -> Tensor:
        return self.transpose()

    def __getitem__(self, index: Any) -> Tensor:
        return _methods["sliced"](self, index)

    def astype(self, dtype: str) -> Tensor:
        return _methods["astype"](self, dtype)


Operand = Tensor | float | HostArray


def as_numbers(values: ArrayLike | Tensor) -> HostArray:
    try:
        host = np.asarray(values)
    except (ValueError, TypeError) as error:
        raise InputError(f"a tensor needs a rectangular array of numbers on the host: {error}") from None
    if host.dtype.kind not in "biuf" and host.dtype != BFLOAT16:
        raise InputError(f"a tensor holds real numbers, not {host.dtype}")
    return host


def wide_data_of(tensor: Tensor | None) -> Array | None:
    return None if tensor is None else tensor.wide_data
