"""The layers that have a state: the short causal convolution, and the gated delta rule in chunks.

The first is taken some channels at a time, and the second some rows and heads. `kernels/delta.cu` has its formulas
and its names.
"""

from collections.abc import Iterator, Sequence
from itertools import product
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from gpudrop.backend.cpu.elementwise import sigmoid
from gpudrop.backend.cpu.threads import cut, piece_size, spread
from gpudrop.backend.dtypes import HostArray, widen
from gpudrop.backend.ops import DELTA_CHUNK, DELTA_EPS, LEAST_LOG_DECAY, DeltaHeads

_FEWEST_CHANNELS = 128  # of a piece. With fewer, NumPy's inner loops are too short.

_STATE_ELEMENTS = 2**16  # of a piece: its states stay in cache


class _Spaced:
    """Where the tokens that are not padding lie, once the documents are laid end to end with a gap before each.

    A gap holds zeros or the state, so no tap of a convolution needs a mask.
    """

    def __init__(self, starts: HostArray, taps: int) -> None:
        self.gap = taps - 1
        index = np.arange(starts.shape[1])
        self.padding = starts > index
        self.rows, self.columns = np.nonzero(~self.padding)
        self.first = (starts == index)[self.rows, self.columns]
        self.places = np.arange(len(self.rows)) + self.gap * np.cumsum(self.first)
        self.size = len(self.rows) + self.gap * int(self.first.sum())

    def pieces(self, channels: int) -> Sequence[slice]:
        tokens = self.padding.size
        return cut(channels, max(piece_size(tokens * channels) // tokens, _FEWEST_CHANNELS))

    def take(self, x: HostArray, part: slice) -> HostArray:
        return widen(x[self.rows, self.columns, part])

    def put(self, x: HostArray, part: slice, values: HostArray) -> None:
        x[self.rows, self.columns, part] = values
        x[self.padding, part] = 0

    def spaced(self, values: HostArray) -> HostArray:
        """With a gap at the end too."""
        spaced = np.zeros((self.size + self.gap + 1, values.shape[1]), values.dtype)
        spaced[self.places] = values
        return spaced

    def windows(self, spaced: HostArray) -> HostArray:
        """`[place, channel, tap]`, from each place on."""
        return sliding_window_view(spaced, self.gap + 1, axis=0)

    def sums(self, spaced: HostArray, weight: HostArray, lead: int) -> HostArray:
        """For each token, that over the window which begins `lead` places before it."""
        sums = np.einsum("pct,tc->pc", self.windows(spaced), weight.T.copy())
        return np.asarray(sums[self.places - lead])


def _thirds(part: slice, channels: int) -> list[slice]:
    return [slice(part.start + n * channels, part.stop + n * channels) for n in range(3)]


def convolution(
    x: HostArray,
    weight: HostArray,
    positions: HostArray,
    starts: HostArray,
    out: HostArray,
    silu: bool,
    state: HostArray | None,
) -> None:
    (channels, taps), gated = weight.shape, x.shape != out.shape
    at = _Spaced(starts, taps)
    behind = np.arange(-at.gap, 0)
    first_rows, last = at.rows[at.first], np.diff(at.rows, append=-1) != 0
    known = (positions[first_rows, at.columns[at.first], None] + behind >= 0)[..., None]

    def work(part: slice) -> None:
        before, after, values = _thirds(part, channels)
        inputs = at.take(x, before)
        if gated:
            inputs *= at.take(x, values)
        spaced = at.spaced(inputs)
        if state is not None:
            spaced[at.places[at.first, None] + behind] = np.where(known, state[first_rows, :, part], 0)
            state[at.rows[last], :, part] = spaced[at.places[last, None] + behind + 1]
        result = at.sums(spaced, weight[part], at.gap)
        if silu:
            result *= sigmoid(result)
        if gated:
            result *= at.take(x, after)
        at.put(out, part, result)

    spread(work, at.pieces(channels))


def convolution_backward(
    dout: HostArray,
    x: HostArray,
    weight: HostArray,
    starts: HostArray,
    dx: HostArray,
    silu: bool,
    dweight: HostArray | None,
    add: bool,
) -> None:
    (channels, taps), gated = weight.shape, x.shape != dout.shape
    at = _Spaced(starts, taps)

    def work(part: slice) -> None:
        before, after, values = _thirds(part, channels)
        inputs, upstream = at.take(x, before), at.take(dout, part)
        others = at.take(x, values) if gated else None
        spaced = at.spaced(inputs if others is None else inputs * others)
        result = at.sums(spaced, weight[part], at.gap)
        if silu:
            slope = sigmoid(result)
            activated = result * slope
            result -= activated
            result += 1
            slope *= result
            result = activated
        if gated:
            at.put(dx, after, upstream * result)
            upstream *= at.take(x, after)
        if silu:
            upstream *= slope
        dsums = at.spaced(upstream)
        if dweight is not None:
            sums = np.einsum("pct,pc->tc", at.windows(spaced), dsums[at.gap :]).T
            dweight[part] = dweight[part] + sums if add else sums
        through = at.sums(dsums, weight[part, ::-1], 0)
        if others is not None:
            at.put(dx, values, through * inputs)
            through *= others
        at.put(dx, before, through)

    spread(work, at.pieces(channels))


def document_marks(positions: HostArray, starts: HostArray, marks: HostArray) -> None:
    present = starts <= np.arange(starts.shape[1])
    marks[...] = np.stack([positions, positions > 0, present]) * present


class _Piece(NamedTuple):
    """What one thread takes of the delta rule."""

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
    """All of a piece that needs no state. Only what needs a chunk's incoming state is done a chunk at a time.

    Arrays are `[chunk, row, key head, value head of that, token, element]`, with 1 along any axis that they lack.
    """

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
        _delta_step(qkv, beta_logit, log_decay, positions, starts, out, heads, state)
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


def _delta_step(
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
