"""The gated delta rule in chunks, some rows and heads at a time. `kernels/delta.cu` has the formulas and the names.

Arrays are `[chunk, row, key head, value head of that, token, element]`, with 1 along any axis that they lack. Only
what needs a chunk's incoming state is done a chunk at a time.
"""

from collections.abc import Iterator
from itertools import product
from typing import NamedTuple

import numpy as np

from gpudrop.backend.cpu.elementwise import sigmoid
from gpudrop.backend.cpu.precision import widen
from gpudrop.backend.cpu.threads import cut, spread
from gpudrop.backend.dtypes import HostArray
from gpudrop.backend.ops import DELTA_CHUNK, DELTA_EPS, LEAST_LOG_DECAY, DeltaHeads

_STATE_ELEMENTS = 2**16  # of a piece: its states stay in cache


class _Piece(NamedTuple):
    heads: DeltaHeads
    rows: slice
    key_heads: slice

    def of_heads(self, x: HostArray, size: int) -> HostArray:
        """A view of `[rows, length, heads * size]` as `[row, token, key head, value head, element]`."""
        return x.reshape(*x.shape[:2], self.heads.key, -1, size)[self.rows, :, self.key_heads]

    def of_qkv(self, qkv: HostArray) -> list[HostArray]:
        size, keys = self.heads.key_size, self.heads.key * self.heads.key_size
        parts = zip(np.split(qkv, [keys, 2 * keys], axis=2), (size, size, self.heads.value_size), strict=True)
        return [self.of_heads(*part) for part in parts]


def _pieces(rows: int, heads: DeltaHeads) -> list[_Piece]:
    most = _STATE_ELEMENTS // (heads.value // heads.key * heads.key_size * heads.value_size)
    return [_Piece(heads, *both) for both in product(cut(rows, most // heads.key), cut(heads.key, most))]


def _dots(a: HostArray, b: HostArray) -> HostArray:
    return np.asarray(np.einsum("...i,...i->...", a, b))[..., None]


def _fade(exponent: HostArray, wanted: HostArray) -> HostArray:
    """0 where it is not wanted, or would be too small to matter: subnormal numbers make products slow."""
    return np.asarray(np.exp(np.where(wanted & ~(exponent <= LEAST_LOG_DECAY), exponent, -np.inf)))


def _inverse(lower: HostArray) -> HostArray:
    """Of the identity plus the strictly lower part. Each turn joins the inverses of pairs of diagonal blocks."""
    index = np.arange(size := lower.shape[-1])
    inverse = np.eye(size, dtype=lower.dtype)
    for level in range((size - 1).bit_length()):
        block = index >> level
        between = lower * ((block[:, None] == block + 1) & (block % 2 == 0))
        inverse = inverse - (inverse @ between @ inverse if level else between)
    return inverse


class _Chunks:
    """All of a piece that needs no state."""

    def __init__(
        self,
        piece: _Piece,
        qkv: HostArray,
        beta_logit: HostArray,
        log_decay: HostArray,
        positions: HostArray,
        starts: HostArray,
    ) -> None:
        self.length, self.dtype = qkv.shape[1], log_decay.dtype
        self.size = min(self.length, DELTA_CHUNK)
        self.present = (starts <= np.arange(self.length))[piece.rows, :, None, None, None]
        q, k, self.v = map(self.split, piece.of_qkv(qkv))
        present = self.split(self.present) > 0
        first = present & (self.split(positions[piece.rows, :, None, None, None]) == 0)
        self.q_scale = piece.heads.key_size**-0.5
        self.q_factor = self.q_scale / np.sqrt(_dots(q, q) + DELTA_EPS)
        self.k_factor = 1 / np.sqrt(_dots(k, k) + DELTA_EPS)
        self.q, self.k = np.multiply(q, self.q_factor, out=q), np.multiply(k, self.k_factor, out=k)
        self.beta = sigmoid(self.split(piece.of_heads(beta_logit, 1))) * present

        g = self.split(piece.of_heads(log_decay, 1))
        self.decays = present & ~first & ~(g < LEAST_LOG_DECAY)
        total = np.cumsum(np.where(first, 0, np.maximum(g, LEAST_LOG_DECAY)), axis=-2)
        document = np.cumsum(first, axis=-2)
        together = (document == document.mT) & np.tri(self.size, dtype=bool)
        self.d = _fade(total - total.mT, together)
        self.c, self.e = _fade(total, document == 0), self.d[..., -1, :, None]
        self.through = self.c[..., -1:, :]
        self.t = _inverse(self.beta * (k @ k.mT)) * self.d
        self.p = (q @ k.mT) * self.d

    def split(self, x: HostArray) -> HostArray:
        """A wide copy in chunks, with zeros for padding."""
        whole, rest = divmod(self.length, self.size)
        chunks = np.empty((whole + bool(rest), x.shape[0], *x.shape[2:4], self.size, x.shape[4]), self.dtype)
        chunks[whole:] = 0
        if not self.present.all():
            x = np.where(self.present, x, np.zeros((), x.dtype))
        for ours, theirs in self._pairs(chunks, x):
            ours[...] = theirs
        return chunks

    def join(self, chunks: HostArray, x: HostArray) -> None:
        for ours, theirs in self._pairs(chunks, x):
            theirs[...] = ours
        x[~self.present[..., 0, 0, 0]] = 0

    def _pairs(self, chunks: HostArray, x: HostArray) -> Iterator[tuple[HostArray, HostArray]]:
        """Views of the same elements: those of the whole chunks, and those of any last, short one."""
        whole, rest = divmod(self.length, self.size)
        by_row = chunks.transpose(1, 0, 4, 2, 3, 5)
        yield by_row[:, :whole], x[:, : whole * self.size].reshape(by_row[:, :whole].shape)
        if rest:
            yield by_row[:, whole, :rest], x[:, whole * self.size :]

    def zero_state(self) -> HostArray:
        return np.zeros((*self.v.shape[1:4], self.k.shape[-1], self.v.shape[-1]), self.dtype)

    def scan(self, s: HostArray) -> Iterator[int]:
        """Take `s` through the chunks, and turn `v` into `u`. It stops at each, with `s` as it comes in."""
        solve = self.t * self.beta.mT
        for n, v in enumerate(self.v):
            np.matmul(solve[n], v - (self.c[n] * self.k[n]) @ s, out=v)
            yield n
            s *= self.through[n]
            s += (self.e[n] * self.k[n]).mT @ v


def delta_rule(
    qkv: HostArray,
    beta_logit: HostArray,
    log_decay: HostArray,
    positions: HostArray,
    starts: HostArray,
    out: HostArray,
    heads: DeltaHeads,
    state: HostArray | None,
) -> None:
    if state is not None and qkv.shape[1] == 1:
        _step(qkv, beta_logit, log_decay, positions, starts, out, heads, state)
        return

    def work(piece: _Piece) -> None:
        at = _Chunks(piece, qkv, beta_logit, log_decay, positions, starts)
        s, o = at.zero_state(), np.empty_like(at.v)
        if state is not None:
            ours = state.reshape(len(state), heads.key, -1, *state.shape[2:])[piece.rows, piece.key_heads].mT
            present = at.present[..., 0, 0, 0]
            goes_on = positions[piece.rows][np.arange(len(s)), present.argmax(axis=1)] > 0
            s[goes_on] = ours[goes_on]
        for n in at.scan(s):
            np.add((at.c[n] * at.q[n]) @ s, at.p[n] @ at.v[n], out=o[n])
        at.join(o, piece.of_heads(out, heads.value_size))
        if state is not None:
            np.copyto(ours, s, where=np.reshape(present.any(axis=1), (-1, 1, 1, 1, 1)))

    spread(work, _pieces(len(qkv), heads))


def _step(
    qkv: HostArray,
    beta_logit: HostArray,
    log_decay: HostArray,
    positions: HostArray,
    starts: HostArray,
    out: HostArray,
    heads: DeltaHeads,
    state: HostArray,
) -> None:
    """Rows of one token, each in place in its state."""

    def work(row: int) -> None:
        piece = _Piece(heads, slice(row, row + 1), slice(None))
        q, k, v = (widen(x[0, 0, ..., None]) for x in piece.of_qkv(qkv))
        q, k = (x / np.sqrt(x.mT @ x + DELTA_EPS) for x in (q, k))
        s = state[row].reshape(heads.key, -1, *state.shape[2:])
        if positions[row, 0]:
            s *= np.exp(log_decay[row]).reshape(heads.key, -1, 1, 1)
        else:
            s[...] = 0
        u = sigmoid(beta_logit[row]).reshape(heads.key, -1, 1, 1) * (v - s @ k)
        s += np.einsum("hgv,hk->hgvk", u[..., 0], k[:, 0, :, 0])
        out[row] = (s @ q).reshape(1, -1) * heads.key_size**-0.5

    out[...] = 0
    spread(work, np.flatnonzero(starts == 0).tolist())


def delta_rule_backward(
    dout: HostArray,
    qkv: HostArray,
    beta_logit: HostArray,
    log_decay: HostArray,
    positions: HostArray,
    starts: HostArray,
    dqkv: HostArray,
    dbeta_logit: HostArray,
    dlog_decay: HostArray,
    heads: DeltaHeads,
) -> None:
    def work(piece: _Piece) -> None:
        at = _Chunks(piece, qkv, beta_logit, log_decay, positions, starts)
        q, k, u, s, ds = at.q, at.k, at.v, at.zero_state(), at.zero_state()
        states = [s.copy() for _ in at.scan(s)]
        do = at.split(piece.of_heads(dout, heads.value_size))
        dq, dk, dg, dbeta = np.empty_like(q), np.empty_like(k), np.empty_like(at.c), np.empty_like(at.c)
        lower = np.tri(at.size, k=-1, dtype=at.dtype)
        for n in reversed(range(len(u))):
            s, c, e = states.pop(), at.c[n], at.e[n]
            x = at.t[n].mT @ (at.p[n].mT @ do[n] + (e * k[n]) @ ds)
            dv = at.beta[n] * x
            dbeta[n] = _dots(x, u[n])
            # Queries and keys read the state in the same way, so one product serves both.
            reading, readers = np.concatenate([do[n], -dv], axis=-2), np.concatenate([q[n], k[n]], axis=-2)
            within = (reading @ u[n].mT) * np.concatenate([at.d[n], at.d[n] * lower], axis=-2)
            reading *= np.concatenate([c, c], axis=-2)
            to_q, read = np.split(reading @ s.mT + within @ k[n], 2, axis=-2)
            written, far = within.mT @ readers, (e * u[n]) @ ds.mT
            own = _dots(q[n], to_q) + _dots(k[n], read - written)
            overlap = np.einsum("...ij,...ij->...", s, ds)[..., None, None]
            dg[n] = own + lower.T @ own + lower @ _dots(k[n], far) + at.through[n] * overlap
            to_q.sum(axis=2, keepdims=True, out=dq[n])
            (read + written + far).sum(axis=2, keepdims=True, out=dk[n])
            ds *= at.through[n]
            ds += readers.mT @ reading
            u[n] = dv
        dq -= q * (_dots(q, dq) / at.q_scale**2)
        dk -= k * _dots(k, dk)
        for ours, theirs in zip((dq * at.q_factor, dk * at.k_factor, u), piece.of_qkv(dqkv), strict=True):
            at.join(ours, theirs)
        at.join(dbeta * (1 - at.beta), piece.of_heads(dbeta_logit, 1))
        at.join(np.where(at.decays, dg, 0), piece.of_heads(dlog_decay, 1))

    spread(work, _pieces(len(qkv), heads))
