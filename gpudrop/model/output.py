"""What a forward returns, with the record of its dropout: the tickets come from that, and a replay must match it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, Self

from gpudrop.autograd.recording import current
from gpudrop.autograd.tensor import Tensor
from gpudrop.base import checks
from gpudrop.base.errors import InputError, ReplayError
from gpudrop.base.records import digest
from gpudrop.dropout.policy import RULES, Kind, Policy
from gpudrop.dropout.stream import Dropout
from gpudrop.dropout.ticket import Ticket, issue
from gpudrop.model.architecture import Architecture
from gpudrop.model.batch import Batch
from gpudrop.model.network import Network
from gpudrop.model.sites import Demand

_REFUSALS = {  # by the field in which a ticket differs
    "model": "the tickets come from another model object",
    "revision": "the weights changed after the tickets were issued",
    "batch": "the tickets were issued for another batch",
    "run": "the tickets belong to another run; those from a trainer replay through its `replay`",
}


@dataclass
class Output:
    """The mean `loss` of a batch, and the `count` of targets behind it, which weighs it within an update."""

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
        if self.record is None:
            return ()
        return self.record.tickets()


class ForwardRecord(NamedTuple):
    architecture: Architecture
    dtype: str
    device: str
    model: int
    revision: int
    run: str | None  # a trainer's identity, if one ran the forward
    batch: Batch
    policy: Policy
    start: int
    update: int

    @classmethod
    def of(cls, network: Network, batch: Batch, dropout: Dropout, start: int, run: str | None) -> Self:
        identities = network.dtype.name, network.backend.name, network.serial, network.revision
        return cls(network.architecture, *identities, run, batch, dropout.policy, start, dropout.update)

    @property
    def demand(self) -> Demand:
        return self.architecture.demand(self.policy, self.batch.shape)

    def tickets(self) -> tuple[Ticket, ...]:
        run = self.run or digest([self.architecture.facts, self.policy.facts, self.dtype, self.device])
        issued = partial(issue, run=run, batch=self.batch.identity, model=self.model, revision=self.revision)
        tickets = []
        for site, p, shape, offset in filter(None, self.demand.portions):
            start = self.start + offset
            tickets.append(
                issued(self.policy, site.kind, p, self.update, start, shape, layer=site.layer, site=site.name)
            )
        return tuple(tickets)


def dropout_of(tickets: Sequence[Ticket], network: Network, batch: Batch, run: str | None) -> Dropout:
    """The dropout that repeats a forward. Any tickets but the very ones that it would issue are refused."""
    network.check(batch)
    if not isinstance(tickets, Sequence) or not tickets or not all(isinstance(t, Ticket) for t in tickets):
        raise ReplayError("a replay takes the tickets of a forward with active dropout")
    for ticket in tickets:
        ticket.verify()
    shared = {(site.layer, site.name) for site in network.architecture.sites if site.p is None}
    p: dict[Kind, float | str] = dict.fromkeys(RULES, 0.0)
    p |= {t.kind: t.schedule or t.p for t in tickets if (t.layer, t.site) in shared}
    policy = Policy.of(p["residual"], tickets[0].seed, p["attention"], p["embedding"])
    update = next((ticket.update for ticket in tickets if ticket.update is not None), 1)
    again = Dropout.of(policy, cursor=tickets[0].start, update=update)
    expected = ForwardRecord.of(network, batch, again, again.cursor, run).tickets()
    for field, refusal in _REFUSALS.items():
        if expected and any(getattr(ticket, field) != getattr(expected[0], field) for ticket in tickets):
            raise ReplayError(refusal)
    if tuple(tickets) != expected:
        raise ReplayError(f"a replay takes all {len(expected)} tickets of one forward, in their order")
    return again
