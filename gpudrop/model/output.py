"""What a forward returns."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

from gpudrop import checks
from gpudrop.autograd.tensor import Tensor
from gpudrop.dropout.ticket import Ticket
from gpudrop.model.replay import ForwardRecord


@dataclass
class Output:
    """The mean `loss` of a batch, and the `count` of targets behind it, which weighs it within a group."""

    loss: Tensor
    count: int = 1

    def __post_init__(self) -> None:
        self.count = checks.whole("count", self.count, least=0)


class DecoderOutput(Output):
    """Logits and tickets cost nothing until they are asked for."""

    def __init__(
        self, loss: Tensor, count: int, logits: Callable[[], Tensor], record: ForwardRecord | None
    ) -> None:
        super().__init__(loss, count)
        self._logits = logits
        self.record = record

    @cached_property
    def logits(self) -> Tensor:
        """`[rows, length, vocab]`, in float32 or better. Ask before the weights change."""
        return self._logits()

    @property
    def tickets(self) -> tuple[Ticket, ...]:
        """One for each dropout site, in the order of drawing; none if dropout was not active."""
        return () if self.record is None else self.record.tickets()
