"""A ticket: the whole of one site's draw, from which its mask can be made again anywhere."""

from __future__ import annotations

import dataclasses
import math
from dataclasses import dataclass

import msgspec

from gpudrop import checks, rng
from gpudrop.autograd.masks import Draw, check_finite, drop, upload_cursor
from gpudrop.autograd.tensor import Tensor
from gpudrop.backend.dtypes import FLOAT64, HostArray
from gpudrop.dropout.identity import bits, digest, from_bits
from gpudrop.dropout.policy import MAPPING, PLACEMENT, Policy
from gpudrop.errors import ReplayError


@dataclass(frozen=True, kw_only=True)
class Ticket:
    """The words `start` to `end - 1` of a stream, and what they were drawn for.

    `layer`, `site`, `batch`, `model` and `revision` are None outside a decoder, and so is `run` outside a
    trainer too. The `checksum` covers every other field: it shows an accident, and is no signature.
    """

    mapping: str
    placement: str
    purpose: int
    seed: int
    key: int
    start: int
    end: int
    p_bits: str
    scale_bits: str
    shape: tuple[int, ...]
    layer: int | None = None
    site: str | None = None
    run: str | None = None
    batch: str | None = None
    model: int | None = None
    revision: int | None = None
    checksum: str = ""

    @property
    def p(self) -> float:
        return from_bits(self.p_bits)

    @property
    def scale(self) -> float:
        return from_bits(self.scale_bits)

    def mask(self) -> HostArray:
        """Which elements were kept, as a boolean NumPy array. It needs no device and moves no cursor."""
        self.verify()
        return (rng.words(self.key, self.start, self.end - self.start) >= rng.threshold(self.p)).reshape(
            self.shape
        )

    def apply(self, x: Tensor) -> Tensor:
        """Replay this site on `x`, with its gradient."""
        self.verify()
        checks.instance("the input", x, Tensor)
        if x.shape != self.shape:
            raise ReplayError(f"the ticket is for shape {self.shape}, not {x.shape}")
        mask, flag = Policy(self.p, self.seed).mask(0), x.backend.zeros((1,), FLOAT64)
        y = drop(x, Draw(upload_cursor(x.backend, self.start), mask, flag))
        check_finite(flag)
        return y

    def to_json(self) -> str:
        return msgspec.json.encode(self).decode()

    @classmethod
    def from_json(cls, text: str | bytes) -> Ticket:
        try:
            ticket = msgspec.json.decode(text, type=cls)
        except msgspec.DecodeError as error:
            raise ReplayError(f"this is not a ticket: {error}") from None
        ticket.verify()
        return ticket

    def verify(self) -> None:
        """Refuse a ticket that was altered, or that another version of the mapping issued."""
        if self.checksum != self._digest():
            raise ReplayError("the ticket was altered: its checksum does not match its fields")
        if (self.mapping, self.placement) != (MAPPING, PLACEMENT):
            raise ReplayError(
                f"the ticket has an unknown mapping or placement: {self.mapping}, {self.placement}"
            )

    def _digest(self) -> str:
        return digest([getattr(self, f.name) for f in dataclasses.fields(self) if f.name != "checksum"])


def issue(policy: Policy, start: int, shape: tuple[int, ...], **identities: str | int | None) -> Ticket:
    fields = (
        policy.record() | identities | {"key": policy.key, "scale_bits": bits(policy.scale), "shape": shape}
    )
    ticket = msgspec.convert(fields | {"start": start, "end": start + math.prod(shape)}, Ticket)
    return dataclasses.replace(ticket, checksum=ticket._digest())
