"""The dropout stream: a policy and a cursor that moves all at once or not at all."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal

from gpudrop.autograd.arithmetic import alike
from gpudrop.autograd.masks import Draw, check_finite, drop, upload_cursor
from gpudrop.autograd.recompute import once
from gpudrop.autograd.tensor import Tensor
from gpudrop.backend.array import Array
from gpudrop.backend.base import Backend
from gpudrop.backend.dtypes import FLOAT64, DType, wide
from gpudrop.base import checks, rng
from gpudrop.base.errors import InputError, StateError
from gpudrop.dropout.policy import Policy
from gpudrop.dropout.probability import Given, value_at
from gpudrop.dropout.ticket import Ticket, issue

Mode = Literal["train", "eval"]
Form = Literal["fused", "explicit"]


def is_training(mode: object) -> bool:
    return checks.one_of("mode", mode, ("train", "eval")) == "train"


class Dropout:
    """Drops each element with probability `p`, by the words of the stream `seed` from `cursor` on.

    A model also drops its `attention` probabilities and its `embedding`'s output. Each of the three may be a schedule,
    `{update: p, ...}`, which is read at `update`; a trainer sets that before each microbatch.
    The "fused" form stores no mask; the "explicit" one multiplies by a stored mask, with identical results.
    `max_entries` and `max_bytes` limit the words that one forward draws and the mask bytes that it stores.
    """

    def __init__(
        self,
        p: Given,
        *,
        seed: int,
        attention: Given = 0.0,
        embedding: Given = 0.0,
        cursor: int = 0,
        update: int = 1,
        form: Form = "fused",
        max_entries: int | None = None,
        max_bytes: int | None = None,
    ) -> None:
        self._policy = Policy.of(p, seed, attention, embedding)
        self._open: Transaction | None = None
        self.cursor, self.update = cursor, update
        self.form = checks.one_of("form", form, ("fused", "explicit"))
        self.max_entries = None if max_entries is None else checks.whole("max_entries", max_entries, least=0)
        self.max_bytes = None if max_bytes is None else checks.whole("max_bytes", max_bytes, least=0)

    @classmethod
    def of(cls, policy: Policy, *, cursor: int = 0, update: int = 1) -> Dropout:
        """For the rest of the package, and not public."""
        p, attention, embedding = policy.p, policy.attention, policy.embedding
        return cls(
            p, seed=policy.seed, attention=attention, embedding=embedding, cursor=cursor, update=update
        )

    @property
    def policy(self) -> Policy:
        return self._policy

    @property
    def p(self) -> float:
        """At this update, as are the figures below."""
        return value_at(self._policy.p, self.update)

    @property
    def attention(self) -> float:
        return value_at(self._policy.attention, self.update)

    @property
    def embedding(self) -> float:
        return value_at(self._policy.embedding, self.update)

    @property
    def keep_probability(self) -> float:
        return 1 - self.p

    @property
    def scale(self) -> float:
        return 1 / (1 - self.p)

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

    @property
    def update(self) -> int:
        """The update whose probabilities are in force. The first is 1."""
        return self._update

    @update.setter
    def update(self, update: int) -> None:
        if self._open is not None:
            raise StateError("the dropout's update cannot be set in the middle of a forward")
        self._update = checks.whole("the dropout's update", update, least=0)

    def apply(self, x: Tensor, *, mode: Mode) -> tuple[Tensor, Ticket | None]:
        """`x` after dropout, and the ticket. In eval mode, at `p = 0` and for no elements: `(x, None)`.

        A schedule that passes through 0 still draws there.
        """
        alike("dropout", x)
        if not is_training(mode) or not self._policy.p or x.size == 0:
            return x, None
        with self.transaction() as words:

            def drawn() -> tuple[Draw, Ticket]:
                policy, start = self._policy, words.position
                draw = words.draw(x.backend, x.size, x.element)
                return draw, issue(policy, "residual", policy.p, self.update, start, x.shape, run=words.run)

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
        parts = []
        for kind, p in self._policy.by_kind.items():
            shown = repr(p if isinstance(p, float) else str(p))
            if kind == "residual":
                parts += [shown, f"seed={self.seed}"]
            elif p:
                parts.append(f"{kind}={shown}")
        return f"Dropout({', '.join(parts)}, cursor={self.cursor}, form={self.form!r})"


class Transaction:
    """The draws of one forward. Its base cursor is uploaded once, and each site adds a constant offset."""

    def __init__(self, dropout: Dropout, run: str | None, flag: Array | None) -> None:
        self.run = run
        self.drawn = 0
        self.mask_bytes = 0
        self._policy, self._start, self._p = dropout.policy, dropout.cursor, dropout.p
        self.explicit = dropout.form == "explicit"
        self._max_entries, self._max_bytes = dropout.max_entries, dropout.max_bytes
        self._flag = flag
        self._cursor: Array | None = None

    @property
    def position(self) -> int:
        """The candidate cursor."""
        return self._start + self.drawn

    def take(self, entries: int, storable: int, dtype: DType) -> int:
        """Take this many words, if the stream and the caller's limits allow it. Return the offset of the first.

        The explicit form holds a mask for the `storable` ones.
        """
        rng.check_range(self.position, entries)
        drawn = self.drawn + entries
        mask_bytes = self.mask_bytes
        if self.explicit:
            mask_bytes += storable * wide(dtype).itemsize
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
        offset, flag = self.take(entries, entries, dtype), self.flag_on(backend)
        if self._cursor is None:
            self._cursor = upload_cursor(backend, self._start, self._p)
        return Draw(self._cursor, self._policy.mask(offset), flag, self.explicit)

    def flag_on(self, backend: Backend) -> Array:
        """What the kernels raise for a value that is not finite."""
        if self._flag is None:
            self._flag = backend.zeros((1,), FLOAT64)
        if self._flag.backend is not backend:
            raise InputError("the dropout sites of one forward must all be on one device")
        return self._flag

    def check_finite(self) -> None:
        if self._flag is not None:
            check_finite(self._flag)
