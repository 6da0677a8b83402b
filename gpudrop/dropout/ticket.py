"""A ticket: the whole of one site's draw, from which its mask can be made again anywhere."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass

import msgspec
import numpy as np

from gpudrop.autograd.arithmetic import combine
from gpudrop.autograd.masks import Draw, check_finite, drop, upload_cursor
from gpudrop.autograd.tensor import Tensor
from gpudrop.backend import ops
from gpudrop.backend.dtypes import FLOAT64, HostArray, wide
from gpudrop.base import checks, rng
from gpudrop.base.errors import ReplayError
from gpudrop.base.records import digest
from gpudrop.dropout.policy import RULES, Kind, Policy, words_for
from gpudrop.dropout.probability import Points, Probability, bits, from_bits, value_at

# The checksum leaves these out while they are unset, so that stored tickets keep theirs.
_LATER = ("schedule", "update")


@dataclass(frozen=True, kw_only=True)
class Ticket:
    """The words `start` to `end - 1` of a stream, and what they were drawn for.

    `layer`, `site`, `batch`, `model` and `revision` are None outside a decoder, and so is `run` outside a
    trainer too. If `p` followed a `schedule`, that is given with the `update`. The `checksum` covers
    every other field: it shows an accident, and is no signature.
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
    schedule: str | None = None
    update: int | None = None
    checksum: str = ""

    @property
    def p(self) -> float:
        return from_bits(self.p_bits)

    @property
    def scale(self) -> float:
        return from_bits(self.scale_bits)

    @property
    def kind(self) -> Kind:
        """Of its site."""
        for kind, rules in RULES.items():
            if rules == (self.mapping, self.placement):
                return kind
        raise ReplayError(f"the ticket has an unknown mapping or placement: {self.mapping}, {self.placement}")

    def mask(self) -> HostArray:
        """Which elements were kept, as a boolean NumPy array. It needs no device and moves no cursor."""
        self.verify()
        threshold, words = rng.threshold(self.p), self.end - self.start
        if self.kind != "attention":
            return (rng.words(self.key, self.start, words) >= threshold).reshape(self.shape)
        rows, heads, length, _ = self.shape
        kept, every = np.empty(self.shape, bool), slice(0, length)
        for index, matrix in enumerate(kept.reshape(-1, length, length)):
            first = np.array([self.start + index * (words // (rows * heads))], np.uint64)
            matrix[...] = rng.attention_kept(self.key, first, threshold, length, every, every)[0]
        return kept

    def apply(self, x: Tensor) -> Tensor:
        """Replay this site on `x`, with its gradient."""
        self.verify()
        checks.instance("the input", x, Tensor)
        if x.shape != self.shape:
            raise ReplayError(f"the ticket is for shape {self.shape}, not {x.shape}")
        flag = x.backend.zeros((1,), FLOAT64)
        if self.kind == "attention":  # whose kernels never hold the probabilities, so they cannot take these
            multipliers = np.multiply(self.mask(), self.scale, dtype=wide(x.element))
            y = combine("mul", x, Tensor(x.backend.upload(multipliers)), x.element)
            ops.flag_nonfinite(y.data, flag)
        else:
            y = drop(x, Draw(upload_cursor(x.backend, self.start, self.p), ops.Mask(self.key, 0), flag))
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
        _ = self.kind

    def _digest(self) -> str:
        fields = {f.name: getattr(self, f.name) for f in dataclasses.fields(self) if f.name != "checksum"}
        return digest([value for name, value in fields.items() if value is not None or name not in _LATER])


def issue(
    policy: Policy,
    kind: Kind,
    probability: Probability,
    update: int,
    start: int,
    shape: tuple[int, ...],
    **identities: str | int | None,
) -> Ticket:
    p = value_at(probability, update)
    fields = {
        **RULES[kind]._asdict(),
        "purpose": int(rng.Purpose.DROPOUT),
        "seed": policy.seed,
        "key": policy.key,
        "start": start,
        "end": start + words_for(kind, shape),
        "p_bits": bits(p),
        "scale_bits": bits(1 / (1 - p)),
        "shape": shape,
    }
    if isinstance(probability, Points):
        fields |= {"schedule": str(probability), "update": update}
    ticket = msgspec.convert(fields | identities, Ticket)
    return dataclasses.replace(ticket, checksum=ticket._digest())
