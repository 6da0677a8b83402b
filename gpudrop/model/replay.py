"""The record of one forward's dropout: the tickets come from it, and a replay is checked against it."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from gpudrop.dropout.identity import digest
from gpudrop.dropout.policy import Policy
from gpudrop.dropout.ticket import Ticket, issue
from gpudrop.errors import ReplayError
from gpudrop.model.batch import Batch
from gpudrop.model.config import DecoderConfig
from gpudrop.model.network import Network

SITES = ("attention", "feed_forward")  # of a block, in the order of drawing

_REFUSALS = {
    "model": "the tickets come from another model object",
    "revision": "the weights changed after the tickets were issued",
    "batch": "the tickets were issued for another batch",
    "run": "the tickets belong to another run; those from a trainer replay through its `replay`",
}


class ForwardRecord(NamedTuple):
    config: DecoderConfig
    dtype: str
    device: str
    model: int
    revision: int
    run: str | None  # a trainer's identity, if one ran the forward
    batch: Batch
    policy: Policy
    start: int

    @classmethod
    def of(
        cls, network: Network, batch: Batch, policy: Policy, start: int, run: str | None
    ) -> "ForwardRecord":
        store, dtype, device = network.weights.store, network.dtype.name, network.backend.name
        return cls(network.config, dtype, device, store.serial, store.revision, run, batch, policy, start)

    @property
    def words(self) -> int:
        return len(SITES) * self.config.layers * self.batch.inputs.size * self.config.width

    def tickets(self) -> tuple[Ticket, ...]:
        shape = (*self.batch.shape, self.config.width)
        run = self.run or digest([self.config.record(), self.policy.record(), self.dtype, self.device])
        return tuple(
            issue(
                self.policy,
                self.start + index * math.prod(shape),
                shape,
                layer=index // len(SITES),
                site=SITES[index % len(SITES)],
                run=run,
                batch=self.batch.identity,
                model=self.model,
                revision=self.revision,
            )
            for index in range(len(SITES) * self.config.layers)
        )

    def check(self, tickets: Sequence[Ticket]) -> None:
        """Refuse any tickets but the very ones that this forward would issue."""
        expected = self.tickets()
        for field, refusal in _REFUSALS.items():
            if any(getattr(ticket, field) != getattr(expected[0], field) for ticket in tickets):
                raise ReplayError(refusal)
        if tuple(tickets) != expected:
            raise ReplayError(f"a replay takes all {len(expected)} tickets of one forward, in their order")


def first_of(tickets: Sequence[Ticket]) -> Ticket:
    """The first ticket, once all of them are known to be whole."""
    if not isinstance(tickets, Sequence) or not tickets or not all(isinstance(t, Ticket) for t in tickets):
        raise ReplayError("a replay takes the tickets of a forward with active dropout")
    for ticket in tickets:
        ticket.verify()
    return tickets[0]
