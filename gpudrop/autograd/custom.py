"""Ops that users define, with their own gradient."""

import weakref
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from gpudrop.autograd.recording import record
from gpudrop.autograd.slot import Slot
from gpudrop.autograd.tensor import Tensor
from gpudrop.backend.array import ALIGNMENT, Array
from gpudrop.base.errors import InputError


class Function(ABC):
    """Subclass this, then call an instance with tensors.

    Both methods see untracked tensors, and may use the toolkit, `launch` or, through DLPack, NumPy and CuPy.
    """

    @abstractmethod
    def forward(self, *inputs: Tensor) -> tuple[Tensor, Sequence[Tensor]]:
        """Return the output, and the tensors that `backward` will need."""

    @abstractmethod
    def backward(self, gradient: Tensor, *kept: Tensor) -> Sequence[Tensor | None]:
        """Return a gradient, or None, for each input."""

    def __call__(self, *inputs: Tensor) -> Tensor:
        if not all(isinstance(given, Tensor) for given in inputs):
            raise InputError(
                f"{type(self).__name__} takes tensors only; give other settings to its constructor"
            )
        with _lending([_untracked(given) for given in inputs]) as lent:
            output, kept = _forward(self, lent)
        return record(_Custom(self, kept), inputs, output)


def _forward(function: Function, inputs: Sequence[Tensor]) -> tuple[Array, list[Tensor]]:
    match function.forward(*inputs):
        case Tensor() as output, [*kept]:
            return output.detach().data, _lent_anew(kept)
    raise InputError(
        f"{type(function).__name__}.forward must return a tensor and a list of the tensors to keep"
    )


class _Lent(Tensor):
    """A parameter's values with no copy, until somebody could change them or see them change.

    A node may keep one, since a tape refuses a backward once the weights have changed.
    """

    views_weights = True

    def _exported(self) -> Array:
        if self.views_weights:
            self._data, self.views_weights = self._data.copy(), False
        return self._data


def _untracked(x: Tensor) -> Tensor:
    """Off a new array's alignment, a product could round otherwise, so such weights are copied."""
    return _Lent(x.data) if x.views_weights and x.data.offset % ALIGNMENT == 0 else x.detach()


def _lent_anew(kept: Sequence[Tensor]) -> list[Tensor]:
    """So that the node and the user's code never hold the same loan."""
    return [_untracked(x) if isinstance(x, _Lent) else x for x in kept]


@contextmanager
def _lending(tensors: list[Tensor]) -> Iterator[list[Tensor]]:
    """A loan that the user's code still holds afterwards becomes a copy."""
    loans = [weakref.ref(x) for x in tensors if isinstance(x, _Lent)]
    yield tensors
    tensors.clear()
    for loan in loans:
        if (held := loan()) is not None:
            held.detach()


@dataclass
class _Custom:
    function: Function
    kept: Sequence[Tensor]

    def backward(self, dout: Slot, *dinputs: Slot) -> None:
        name = f"{type(self.function).__name__}.backward"
        with _lending(_lent_anew(self.kept)) as kept:
            gradients = self.function.backward(Tensor(dout.take()), *kept)
        if not isinstance(gradients, Sequence) or len(gradients) != len(dinputs):
            raise InputError(f"{name} must return a list with one gradient, or None, for each input")
        for index, (gradient, slot) in enumerate(zip(gradients, dinputs, strict=True)):
            if gradient is None:
                continue
            wanted = (slot.shape, slot.dtype.name, slot.backend.name)
            found = (
                (gradient.shape, gradient.dtype, gradient.device)
                if isinstance(gradient, Tensor)
                else gradient
            )
            if not isinstance(gradient, Tensor) or found != wanted:
                raise InputError(
                    f"{name}: gradient {index} must be a tensor like its input, {wanted}, not {found}"
                )
            slot.add(gradient.data)
