"""Ops that users define, with their own gradient."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

from gpudrop.autograd.recording import record
from gpudrop.autograd.slot import Slot
from gpudrop.autograd.tensor import Tensor
from gpudrop.errors import InputError


class Function(ABC):
    """Subclass this, then call an instance with tensors.

    Both methods see untracked tensors, and may use the toolkit or, through DLPack, NumPy and CuPy.
    """

    @abstractmethod
    def forward(self, *inputs: Tensor) -> tuple[Tensor, Sequence[Tensor]]:
        """Return the output, and the tensors that `backward` will need."""

    @abstractmethod
    def backward(self, gradient: Tensor, *kept: Tensor) -> Sequence[Tensor | None]:
        """Return a gradient, or None, for each input."""

    def __call__(self, *inputs: Tensor) -> Tensor:
        name = type(self).__name__
        if not all(isinstance(given, Tensor) for given in inputs):
            raise InputError(f"{name} takes tensors only; give other settings to its constructor")
        match self.forward(*(given.detach() for given in inputs)):
            case Tensor() as output, [*kept]:
                return record(_Custom(self, kept), inputs, output.detach().data)
        raise InputError(f"{name}.forward must return a tensor and a list of the tensors to keep")


@dataclass
class _Custom:
    function: Function
    kept: Sequence[Tensor]

    def backward(self, dout: Slot, *dinputs: Slot) -> None:
        name = f"{type(self.function).__name__}.backward"
        gradients = self.function.backward(Tensor(dout.take()), *self.kept)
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
