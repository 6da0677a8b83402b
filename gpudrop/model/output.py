"""What a forward returns."""

from collections.abc import Callable
from dataclasses import dataclass

from gpudrop.autograd.recording import current
from gpudrop.autograd.tensor import Tensor
from gpudrop.base import checks
from gpudrop.base.errors import InputError
from gpudrop.dropout.ticket import Ticket
from gpudrop.model.replay import ForwardRecord


@dataclass
class Output:
    """The mean `loss` of a batch, and the `count` of targets behind it, which weighs it within a group."""

    loss: Tensor
    count: int = 1

    def __post_init__(self) -> None:
        if not isinstance(self.loss, Tensor) or self.loss.size != 1:
            raise InputError("forward must return the loss as a tensor of one element, or an Output with one")
        self.count = checks.whole("count", self.count, least=0)


class DecoderOutput(Output):
    """Logits and tickets cost nothing until they are asked for."""

    def __init__(
        self, loss: Tensor, count: int, logits: Callable[[], Tensor], record: ForwardRecord | None
    ) -> None:
        super().__init__(loss, count)
        self._logits = logits
        self._made: Tensor | None = None
        self.record = record

    @property
    def logits(self) -> Tensor:
        """`[rows, length, vocab]`, in float32 or better. Ask before the weights change."""
        if self._made is None or (current() is not None and not self._made.requires_grad):
            self._made = self._logits()  # those that were made off the tape would carry no gradient on it
        return self._made

    @property
    def tickets(self) -> tuple[Ticket, ...]:
        """One for each dropout site, in the order of drawing; none if dropout was not active."""
        return () if self.record is None else self.record.tickets()
