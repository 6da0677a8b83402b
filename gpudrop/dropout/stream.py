"""The dropout stream: a policy and a cursor that moves all at once or not at all."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal

from gpudrop import checks, rng
from gpudrop.autograd.arithmetic import alike
from gpudrop.autograd.masks import Draw, check_finite, drop, upload_cursor
from gpudrop.autograd.recompute import once
from gpudrop.autograd.tensor import Tensor
from gpudrop.backend.array import Array
from gpudrop.backend.base import Backend
from gpudrop.backend.dtypes import FLOAT64, DType, wide
from gpudrop.dropout.policy import Policy
from gpudrop.dropout.ticket import Ticket, issue
from gpudrop.errors import InputError, StateError

Mode = Literal["train", "eval"]
Form = Literal["fused", "explicit"]


def is_training(mode: object) -> bool:
    return checks.one_of("mode", mode, ("train", "eval")) == "train"


class Dropout:
    """Drops each element with probability `p`, by the words of the stream `seed` from `cursor` on.

    The "fused" form stores no mask; the "explicit" one multiplies by a stored mask, with the same bits.
    `max_entries` and `max_bytes` limit the words that one forward draws and the mask bytes that it stores.
    """

    def __init__(
        self,
        p: float,
        *,
        seed: int,
        cursor: int = 0,
        form: Form = "fused",
        max_entries: int | None = None,
        max_bytes: int | None = None,
    ) -> None:
        self._policy = Policy(p, seed)
        self._open: Transaction | None = None
        self.cursor = cursor
        self.form = checks.one_of("form", form, ("fused", "explicit"))
        self.max_entries = None if max_entries is None else checks.whole("max_entries", max_entries, least=0)
        self.max_bytes = None if max_bytes is None else checks.whole("max_bytes", max_bytes, least=0)

    @property
    def policy(self) -> Policy:
        return self._policy

    @property
    def p(self) -> float:
        return self._policy.p

    @property
    def keep_probability(self) -> float:
        return 1 - self.p

    @property
    def scale(self) -> float:
        return self._policy.scale

    @property
    def effective_p(self) -> float:
        """The exact rate: `p` rounded up to a multiple of 2^-53."""
        return rng.threshold(self.p) / 2**64

    @property
    def seed(self) -> int:
        return self._policy.seed

    @property
    def cursor(self) -> int:
        """The next word. It moves when a whole forward has succeeded."""
        return self._cursor

    @cursor.setter
    def cursor(self, cursor: int) -> None:
        if self._open is not None:
            raise StateError("the dropout cursor cannot be set in the middle of a forward")
        self._cursor = rng.check_word("the dropout cursor", cursor)

    def apply(self, x: Tensor, *, mode: Mode) -> tuple[Tensor, Ticket | None]:
        """`x` after dropout, and the ticket. In eval mode, at `p = 0` and for no elements: `(x, None)`."""
        alike("dropout", x)
        if not is_training(mode) or self.p == 0 or x.size == 0:
            return x, None
        with self.transaction() as words:

            def drawn() -> tuple[Draw, Ticket]:
                start = words.position
                return words.draw(x.backend, x.size, x.element), issue(
                    self._policy, start, x.shape, run=words.run
                )

            draw, ticket = once(drawn)
            return drop(x, draw), ticket

    @contextmanager
    def transaction(self, *, run: str | None = None, flag: Array | None = None) -> Iterator[Transaction]:
        """Make the draws inside one forward: the cursor moves at the end, and only if nothing failed.

        A transaction inside another joins it. `run` and `flag` are for the trainer, which names its run in
        the tickets, and looks for non-finite values later rather than wait for the device here.
        """
        outermost = self._open is None
        words = self._open = self._open or Transaction(self, run, flag)
        before = words.drawn, words.mask_bytes
        try:
            yield words
            if outermost:
                if flag is None:
                    words.check_finite()
                self._cursor = words.position
        except BaseException:
            words.drawn, words.mask_bytes = before
            raise
        finally:
            if outermost:
                self._open = None

    def __repr__(self) -> str:
        return f"Dropout({self.p!r}, seed={self.seed}, cursor={self.cursor}, form={self.form!r})"


class Transaction:
    """The draws of one forward. Its base cursor is uploaded once, and each site adds a constant offset."""

    def __init__(self, dropout: Dropout, run: str | None, flag: Array | None) -> None:
        self.run = run
        self.drawn = 0
        self.mask_bytes = 0
        self._policy, self._start = dropout.policy, dropout.cursor
        self._explicit = dropout.form == "explicit"
        self._max_entries, self._max_bytes = dropout.max_entries, dropout.max_bytes
        self._flag = flag
        self._cursor: Array | None = None

    @property
    def position(self) -> int:
        """The candidate cursor."""
        return self._start + self.drawn

    def take(self, entries: int, dtype: DType) -> int:
        """Take this many words, if the stream and the caller's limits allow it. Return the offset of the first."""
        rng.check_range(self.position, entries)
        drawn = self.drawn + entries
        mask_bytes = self.mask_bytes + (entries * wide(dtype).itemsize if self._explicit else 0)
        for limit, unit, demand, allowed in (
            ("max_entries", "mask entries", drawn, self._max_entries),
            ("max_bytes", "bytes of masks", mask_bytes, self._max_bytes),
        ):
            if allowed is not None and demand > allowed:
                raise InputError(f"this forward needs {demand:,} {unit}, but {limit} is {allowed:,}")
        self.drawn, self.mask_bytes = drawn, mask_bytes
        return drawn - entries

    def draw(self, backend: Backend, entries: int, dtype: DType) -> Draw:
        """Take words, and describe them to the kernels."""
        offset = self.take(entries, dtype)
        if self._cursor is None:
            self._cursor = upload_cursor(backend, self._start)
        if self._flag is None:
            self._flag = backend.zeros((1,), FLOAT64)
        if not self._cursor.backend is self._flag.backend is backend:
            raise InputError("the dropout sites of one forward must all be on one device")
        return Draw(self._cursor, self._policy.mask(offset), self._flag, self._explicit)

    def check_finite(self) -> None:
        if self._flag is not None:
            check_finite(self._flag)
