"""Attention, over queries, keys and values that lie side by side in one tensor."""

from dataclasses import dataclass
from functools import partial
from typing import Protocol, runtime_checkable

import numpy as np
from numpy.typing import ArrayLike

from gpudrop.autograd.arithmetic import alike
from gpudrop.autograd.documents import extents
from gpudrop.autograd.masks import Draw, arguments_of
from gpudrop.autograd.recompute import in_forward
from gpudrop.autograd.recording import record
from gpudrop.autograd.slot import Slot
from gpudrop.autograd.tensor import Tensor
from gpudrop.autograd.tokens import Kept, States, Tokens
from gpudrop.backend import ops
from gpudrop.backend.array import Array, Shape
from gpudrop.backend.dtypes import wide
from gpudrop.backend.ops import Heads, Mask, Scoring
from gpudrop.base import checks
from gpudrop.base.errors import InputError

# The kernels scale a masked score with the rest, and in float32 it must stay far below them.
_LEAST_SCALE, _MOST_SCALE = 1e-12, 1e12


@runtime_checkable
class Site(Protocol):
    """A `DropoutSite`, which comes later."""

    def claim(self, shape: Shape, tokens: Tokens) -> Draw | None: ...


def attention(
    qkv: Tensor,
    documents: Tokens | ArrayLike | None = None,
    *,
    heads: int,
    kv_heads: int | None = None,
    causal: bool = True,
    window: int | None = None,
    scale: float | None = None,
    dropout: Site | None = None,
    state: object = None,
    shares: object = None,
) -> Tensor:
    """Attention within each document: `[rows, length, heads * head size]`.

    The last axis of `qkv` holds the query heads, then the key heads, then the value heads. With a `window`, a query
    sees itself and the `window - 1` keys before it and, unless `causal`, as many after it. Scores are multiplied by
    `scale`, by default `1 / sqrt(head size)`. Only each query's log-sum-exp is kept, and backward rebuilds the
    probabilities from it, and the mask of any `dropout`: a `DropoutSite(heads, kind="attention")` of the model.

    In decoding, each call keeps its keys and values in a state of its own, which a `State()` may name. A later call
    that has the same keys and values in its `qkv` keeps none, if it `shares` that state.
    """
    layout = _layout(qkv, heads, heads if kv_heads is None else kv_heads)
    scoring = _scoring(causal, window, scale)
    rows, length, _ = qkv.shape
    starts, ends = extents("attention", qkv, documents)
    cursor, mask, flag = arguments_of(_draw(dropout, (rows, layout.query, length, length)))
    values = qkv.data
    out = values.like((rows, length, layout.query * layout.size))
    if isinstance(documents, Tokens) and documents.states is not None:
        states, positions = documents.states, documents.positions
        kept = Kept((2 * layout.kv * layout.size,), out.dtype, each_token=True, window=scoring.window)
        cache = _cache(states, kept, scoring, state, shares)
        if states.are_new:
            lse = out.like((rows, layout.query, length), wide(out.dtype))
            ops.attention(values, starts, ends, out, lse, layout, scoring)
        else:
            ops.decode(values, positions, cache, out, layout, scoring)
        if state is not None:  # those that share it need the keys that the new ones replace
            states.stores.append(partial(ops.cache_store, values, positions, cache, layout))
        elif shares is None:
            ops.cache_store(values, positions, cache, layout)
        return Tensor(out)
    lse = out.like((rows, layout.query, length), wide(out.dtype))
    ops.attention(values, starts, ends, out, lse, layout, scoring, cursor, mask)
    if flag is not None:
        ops.flag_nonfinite(out, flag)
    return record(_Attention(values, out, lse, starts, ends, layout, scoring, cursor, mask), [qkv], out)


@dataclass
class _Attention:
    qkv: Array
    out: Array
    lse: Array
    starts: Array
    ends: Array
    heads: Heads
    scoring: Scoring
    cursor: Array | None
    mask: Mask | None

    def backward(self, dout: Slot, dqkv: Slot) -> None:
        through = self.qkv.like()
        ops.attention_backward(
            dout.take(),
            self.qkv,
            self.out,
            self.lse,
            self.starts,
            self.ends,
            through,
            self.heads,
            self.scoring,
            self.cursor,
            self.mask,
        )
        dqkv.add(through)


def _cache(states: States, kept: Kept, scoring: Scoring, state: object, shares: object) -> Array:
    if not scoring.causal:
        raise InputError(
            "attention: a KV cache cannot serve causal=False, since a new token changes the earlier ones; "
            "set `cacheable = False` on the layer"
        )
    if shares is None:
        return states.take(state, kept)
    if state is not None or shares not in states.latest or states.latest[shares][0] != kept:
        raise InputError(
            "attention: `shares` goes in place of `state`, and takes the state of an earlier call "
            "with the same keys, values and window"
        )
    return states.latest[shares][1]


def _draw(site: Site | None, shape: Shape) -> Draw | None:
    if site is None:
        return None
    if not isinstance(site, Site):
        raise InputError(
            f"attention: dropout must be a gpudrop.DropoutSite(heads, kind='attention'), not {site!r}"
        )
    tokens = in_forward.get()
    return None if tokens is None else site.claim(shape, tokens)


def _layout(qkv: Tensor, heads: int, kv_heads: int) -> Heads:
    alike("attention", qkv)
    if checks.whole("heads", heads) % checks.whole("kv_heads", kv_heads):
        raise InputError(f"attention: heads ({heads}) must be a multiple of kv_heads ({kv_heads})")
    if qkv.ndim != 3 or not qkv.size or qkv.shape[-1] % (heads + 2 * kv_heads):
        raise InputError(
            f"attention: needs [rows, length, ({heads} + 2 * {kv_heads}) * head size], not shape {qkv.shape}"
        )
    return Heads(int(heads), int(kv_heads), qkv.shape[-1] // int(heads + 2 * kv_heads))


def _scoring(causal: bool, window: int | None, scale: float | None) -> Scoring:
    if not isinstance(causal, bool | np.bool_):
        raise InputError(f"causal must be True or False, not {causal!r}")
    return Scoring(
        bool(causal),
        None if window is None else checks.whole("window", window),
        None if scale is None else checks.real("scale", scale, least=_LEAST_SCALE, most=_MOST_SCALE),
    )
