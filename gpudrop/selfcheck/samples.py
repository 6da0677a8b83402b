"""Seeded sample calls for each family of ops, at any size."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, get_args

import numpy as np

from gpudrop.autograd.tokens import buckets, visibility
from gpudrop.backend.array import Shape
from gpudrop.backend.dtypes import FLOAT32, FLOAT64, INT8, INT32, INT64, UINT64, DType, HostArray, wide
from gpudrop.backend.ops import (
    CHUNK,
    IGNORE,
    INT8_BLOCK,
    INT8_MOST,
    NF4_BLOCK,
    NF4_NESTED,
    NF4_TABLES,
    WIDEST_NORMED_HEAD,
    Binary,
    Choice,
    DeltaHeads,
    Halves,
    Heads,
    Mask,
    Scoring,
    Slices,
    Unary,
)
from gpudrop.backend.select import select
from gpudrop.base import rng
from gpudrop.selfcheck.case import Case

_MASK = Mask(key=rng.key(7, rng.Purpose.DROPOUT), offset=11)
_CURSOR = rng.cursor_at(2**32 - 40, 0.3)  # so that the draws cross 32 bits
_DRAW: dict[str, Any] = {"cursor": _CURSOR, "mask": _MASK}
_CAUSAL, _AS_STORED = Scoring(), Halves()
_PERIOD = 1_000_003  # noise repeats after this prime, so that a benchmark's large arrays are quick to make


class Samples:
    """Each method yields the cases of one family in `dtype`. A backward's inputs come from NumPy's forward."""

    def __init__(self, dtype: DType, seed: int = 0) -> None:
        self.dtype, self.wide = dtype, wide(dtype)
        self._generator = rng.Generator(seed)

    def matmul(self, rows: int, depth: int, columns: int, stack: Shape = ()) -> Iterator[Case]:
        """The three products of a layer: its output, its input's gradient and its weight's."""
        x, weight = self._noise((*stack, rows, depth)), self._noise((*stack, columns, depth))
        y = self._noise((*stack, rows, columns))
        yield self._case("matmul", a=x, b=weight, out=y, transpose_b=True)
        yield self._case("matmul", a=y, b=weight, out=x)
        dweight = self._noise(weight.shape, self.wide)
        for add in (True, False):
            yield self._case("matmul", a=y, b=x, out=dweight, transpose_a=True, add=add)

    def dropped_matmul(self, tokens: int, width: int, rank: int, adapters: int) -> Iterator[Case]:
        """The second has an infinity in its last row. A backward may want either gradient, or both."""
        x, a = self._noise((tokens, width)), self._noise((adapters * rank, width))
        low, da = self._noise((len(a), tokens)), self._noise(a.shape, self.wide)
        spoiled = x.copy()
        spoiled[-1, -1] = np.inf
        given: dict[str, Any] = _DRAW | {"a": a, "adapters": adapters}
        yield self._case("dropped_matmul", x=x, **given, low=low, flag=np.zeros(1))
        yield self._case("dropped_matmul", x=spoiled, **given, low=low, flag=np.zeros(1))
        # Where the terms of `dx` cancel, one rounding of theirs is more than is allowed. Small whole numbers need none.
        whole = given | {"dlow": np.rint(low), "a": np.rint(a)}
        yield self._case("dropped_matmul_backward", x=x, **whole, da=da, dx=x, add=True)
        yield self._case("dropped_matmul_backward", x=None, **whole, da=None, dx=x)
        yield self._case("dropped_matmul_backward", dlow=low, x=x, **given, da=da, dx=None)

    def low_rank(self, rows: int, rank: int, widths: Sequence[int]) -> Iterator[Case]:
        """Outputs side by side. Those of a negative width have no adapter."""
        adapted = np.flatnonzero(np.array(widths) > 0)
        each = np.diag(0.5 * np.arange(1, len(widths) + 1))[:, adapted, None]
        scales = np.repeat(each, np.abs(widths), axis=0).astype(self.wide, order="C")
        low, b = self._noise((len(adapted) * rank, rows)), self._noise((len(scales), rank))
        given, out = {"low": low, "b": b, "scales": scales}, self._noise((rows, len(b)))
        yield self._case("low_rank", **given, out=out)
        yield self._case("low_rank_backward", dout=out, **given, dlow=low, db=b.astype(self.wide))
        yield self._case("low_rank_backward", dout=out, **given, dlow=low)

    def embedding(
        self, rows: int, vocab: int, width: int, frozen: bool = True, dropped: bool = False
    ) -> Iterator[Case]:
        table, out = self._noise((vocab, width), self.wide), self._noise((rows, width), self.wide)
        ids = self._below(vocab, rows)
        order, ends = buckets(ids)
        draw, flag = {}, None
        if dropped:
            draw, flag = _DRAW, np.zeros(1)
        given: dict[str, Any] = draw | {"ids": ids, "out": out, "flag": flag}
        yield self._case("embedding", exact=True, table=table, **given)
        if frozen and self.dtype != self.wide:  # a frozen table has 16 bits
            yield self._case("embedding", exact=True, table=table.astype(self.dtype), **given)
        yield self._case(
            "embedding_backward", dout=out, ids=ids, order=order, bucket_ends=ends, dtable=table, **draw
        )

    def dequantize(
        self, rows: int, width: int, halves: Halves = _AS_STORED, tokens: int = 0
    ) -> Iterator[Case]:
        """With double quantization, and without. Given `tokens`, also their products with each."""
        size, out = rows * width, self._noise((rows, width))
        codes, maxima = (self._below(256, -(-size // each)).astype(np.uint8) for each in (2, NF4_BLOCK))
        nested = self._noise((-(-len(maxima) // NF4_NESTED),), FLOAT32)
        tables = self._noise((NF4_TABLES,), FLOAT32)
        forms: list[dict[str, Any]] = [
            {"maxima": maxima, "nested": nested},
            {"maxima": self._noise(maxima.shape, FLOAT32), "nested": None},
        ]
        for form in forms:
            given: dict[str, Any] = {"codes": codes, "tables": tables, "halves": halves, **form}
            yield self._case("dequantize", exact=True, **given, out=out)
            if tokens:
                given |= {"x": self._noise((tokens, width)), "out": self._noise((tokens, rows + 5))}
                yield self._case("nf4_matmul", **given, columns=range(3, rows + 3), add=form is forms[0])

    def int8(self, rows: int, inputs: int, outputs: int, rank: int = 3) -> Iterator[Case]:
        """Without adapters, the products are exact. The last has an infinity in its last row."""
        shape = tuple(-(-side // INT8_BLOCK) * INT8_BLOCK for side in (outputs, inputs))
        codes = (self._below(2 * INT8_MOST + 1, math.prod(shape)) - INT8_MOST).astype(INT8).reshape(shape)
        matrix: dict[str, Any] = {"codes": codes, "factors": self._noise(shape[:1], FLOAT32, 1e-3)}
        x, y = self._noise((rows, inputs)), self._noise((rows, outputs))
        yield self._case("int8_matmul", exact=True, x=x, **matrix, out=y)
        for add in (False, True):
            yield self._case("int8_matmul_backward", exact=True, dy=y, **matrix, dx=x, add=add)
        up = dict(next(self.low_rank(rows, rank, (outputs - outputs // 2, outputs // 2))).arguments)
        yield self._case("int8_matmul", x=x, **matrix, **up)
        a = self._noise((len(up["low"]), inputs))
        yield self._case("int8_matmul_backward", dy=y, **matrix, dx=x, dlow=up["low"], a=a)
        spoiled = x.copy()
        spoiled[-1, -1] = np.inf
        yield self._case("int8_matmul", x=spoiled, **matrix, out=y)

    def dropout(self, size: int) -> Iterator[Case]:
        x, flag = self._noise((size,)), np.zeros(1)
        yield self._case("dropout_mask", exact=True, out=x.astype(self.wide), cursor=_CURSOR, mask=_MASK)
        yield self._case("dropout", exact=True, x=x, y=x, cursor=_CURSOR, mask=_MASK, flag=flag)
        yield self._case("flag_nonfinite", exact=True, x=x, flag=flag)
        spoiled = np.append(x[:-1], np.inf).astype(self.dtype)
        yield self._case("flag_nonfinite", exact=True, x=spoiled, flag=flag)

    def rmsnorm(self, rows: int, width: int, varied: bool = False) -> Iterator[Case]:
        """The `varied` ones have biases, are layer norms, or read 16 bits."""
        x, carried = (self._noise((rows, width), self.wide) for _ in range(2))
        branch, dy = (self._noise((rows, width)) for _ in range(2))
        gain, dgain = (self._noise((width,), self.wide) for _ in range(2))
        column = np.zeros(rows, self.wide)
        plain: dict[str, Any] = {"x": x, "gain": gain, "y": dy, "rstd": column, "eps": 0.1}
        fused: dict[str, Any] = plain | _DRAW | {"branch": branch, "total": x, "flag": np.zeros(1)}
        if varied:
            fused |= {"x": x + 1, "mean": column, "bias": dgain, "branch_bias": gain[::-1].copy()}
        forward = self._case("rmsnorm", **fused)
        yield forward
        kept = forward.run(select("cpu"))
        back = {"dy": dy, "total": kept["total"], "gain": gain, "rstd": kept["rstd"], "dx": x, "dgain": dgain}
        joined: dict[str, Any] = back | _DRAW | {"dtotal": carried, "dbranch": dy, "add": True}
        if not varied:
            yield self._case("rmsnorm", **plain)
            yield self._case("rmsnorm", **plain, branch=branch, total=x)
            yield self._case("rmsnorm_backward", **joined)
            yield self._case("rmsnorm_backward", **back)
            return
        yield self._case("rmsnorm", **plain, branch=branch, total=x, branch_bias=dgain)
        yield self._case("rmsnorm", **plain | {"x": branch})
        yield self._case("rmsnorm_backward", **back | {"total": branch, "dx": branch})
        yield self._case("rmsnorm_backward", **back | {"dgain": None}, mean=kept["mean"], dbias=gain)
        yield replace(self._case("rmsnorm_backward", **joined, dbranch_bias=gain), rounded=("dbranch_bias",))
        yield self._case("bias_backward", dy=dy, dbias=gain, add=True)

    def qkv(self, rows: int, heads: Heads) -> Iterator[Case]:
        """With every step, and then with each alone."""
        x, dout = self._qkv((rows,), heads), self._qkv((rows,), heads)
        rope = {"positions": self._below(9, rows), "cos_sin": self._noise((9, heads.size), self.wide)}
        bias = {"bias": self._noise(x.shape[1:], self.wide)}
        gains = {name: self._noise((heads.size,), self.wide) for name in ("query_gain", "key_gain")}
        if not heads.kv:
            del gains["key_gain"]
        forms = [bias | rope, bias]
        if heads.size <= WIDEST_NORMED_HEAD:
            forms = [bias | gains | rope, gains, *forms]
        for steps in forms:
            given: dict[str, Any] = steps | {"heads": heads, "eps": 0.1, "value_norm": steps is gains}
            yield self._case("qkv", x=x, out=x, **given)
            given |= {f"d{name}": values for name, values in steps.items() if name not in rope}
            kept = x if "query_gain" in steps else None
            yield self._case("qkv_backward", dout=dout, dx=x, x=kept, add="bias" in steps, **given)

    def rope(self, rows: int, heads: Heads) -> Iterator[Case]:
        x, cos_sin = self._qkv((rows,), heads), self._noise((9, heads.size), self.wide)
        common = {"x": x, "cos_sin": cos_sin, "out": x, "rotated": (heads.query + heads.kv) * heads.size}
        for inverse in (False, True):
            yield self._case("rope", **common, positions=self._below(len(cos_sin), rows), inverse=inverse)

    def attention(
        self, documents: HostArray, heads: Heads, scoring: Scoring = _CAUSAL, dropped: bool = False
    ) -> Iterator[Case]:
        """`documents` labels the tokens `[batch, length]`, as in a `Batch`."""
        batch, length = documents.shape
        _, starts, ends = (part.astype(INT32) for part in visibility(documents))
        qkv, dout = self._qkv(documents.shape, heads), self._noise((batch, length, heads.query * heads.size))
        lse = np.zeros((batch, heads.query, length), self.wide)
        common: dict[str, Any] = {"starts": starts, "ends": ends, "heads": heads, "scoring": scoring}
        if dropped:
            common |= _DRAW
        forward = self._case("attention", qkv=qkv, **common, out=dout, lse=lse)
        yield forward
        kept = forward.run(select("cpu"))
        yield self._case("attention_backward", dout=dout, qkv=qkv, **kept, **common, dqkv=qkv)

    def decode(
        self, batch: int, length: int, before: int, capacity: int, heads: Heads, scoring: Scoring = _CAUSAL
    ) -> Iterator[Case]:
        qkv, out = self._qkv((batch, length), heads), self._noise((batch, length, heads.query * heads.size))
        cache = self._noise((batch, capacity, 2 * heads.kv * heads.size))
        positions = np.tile(np.arange(before, before + length, dtype=INT32), (batch, 1))
        given = {"qkv": qkv, "positions": positions, "cache": cache, "heads": heads}
        yield self._case("cache_store", exact=True, **given)
        yield self._case("decode", **given, out=out, scoring=scoring)

    def choose(self, rows: int, vocab: int) -> Iterator[Case]:
        """With many ties. In the last case the first row is not finite."""
        logits = (self._noise((rows, vocab), self.wide, 5) * 8).round() / 8
        spoiled, seen = logits.copy(), (self._below(3, rows * vocab) == 0).astype(np.uint8)
        spoiled[0, -1] = -np.inf
        given = {"words": self._generator.words(rows), "tokens": np.zeros(rows, INT32)}
        given["log_probabilities"] = np.zeros(rows, FLOAT32)
        every = Choice(0.9, top_k=2 * vocab // 3, top_p=7 * 2**61, least_odds=2**37, penalty=1.3)
        for choice in (Choice(0.0), Choice(1.4), Choice(1.4, top_p=2**63)):
            yield Case("choose", FLOAT32, given | {"logits": logits, "choice": choice})
        yield Case(
            "choose", FLOAT32, given | {"logits": spoiled, "choice": every, "seen": seen.reshape(rows, -1)}
        )

    def convolution(
        self, documents: HostArray, channels: int, taps: int, gated: bool = False
    ) -> Iterator[Case]:
        """With SiLU, which beside gates is also left out. `documents` is as for `attention`."""
        rows, length = documents.shape
        x, out = (
            self._noise((rows, length, channels * (3 if gated else 1))),
            self._noise((rows, length, channels)),
        )
        weight = self._noise((channels, taps), self.wide, spread=0.8)
        places, going_on, state = self._places(documents, (taps - 1, channels))
        given: dict[str, Any] = {"x": x, "weight": weight, "silu": True}
        back: dict[str, Any] = given | {"dout": out, "starts": places["starts"], "dx": x}
        yield self._case("convolution", **given | places, out=out)
        yield self._case("convolution_backward", **back, dweight=weight, add=gated)
        yield self._case("convolution", **given | going_on | {"silu": not gated}, out=out, state=state)
        yield self._case("convolution_backward", **back | {"silu": not gated})
        yield self._case(
            "document_marks", exact=True, **going_on, marks=np.zeros((3, rows, length), self.wide)
        )

    def delta(self, documents: HostArray, heads: DeltaHeads) -> Iterator[Case]:
        """Most decays are slow, and a few forget all. The last case is a step of decoding."""
        rows, length = documents.shape
        out = self._noise((rows, length, heads.value * heads.value_size))
        qkv = self._noise((rows, length, 2 * heads.key * heads.key_size + out.shape[2]))
        beta_logit, slow = (self._noise((rows, length, heads.value), self.wide) for _ in range(2))
        log_decay = np.where(slow > 1.68, -np.inf, -0.03 * slow**2).astype(self.wide)
        places, going_on, state = self._places(documents, (heads.value, heads.value_size, heads.key_size))
        given: dict[str, Any] = {"qkv": qkv, "beta_logit": beta_logit, "log_decay": log_decay}
        back: dict[str, Any] = given | places | {f"d{name}": values for name, values in given.items()}
        decoding = given | going_on | {"out": out}
        step = {name: values[:, :1].copy() for name, values in decoding.items()}
        for case in (
            self._case("delta_rule", **given | places, out=out, heads=heads),
            self._case("delta_rule_backward", dout=out, **back, heads=heads),
            self._case("delta_rule", **decoding, heads=heads, state=state),
            self._case("delta_rule", **step, heads=heads, state=state),
        ):
            yield replace(case, rounded=("state", "dbeta_logit", "dlog_decay"), slack=4)

    def gated_norm(self, rows: int, size: int) -> Iterator[Case]:
        x, gate, dy = (self._noise((rows, size), spread=spread) for spread in (1.7, 4, 1.7))
        gain = self._noise((size,), self.wide)
        given: dict[str, Any] = {"x": x, "gate": gate, "gain": gain, "eps": 0.1}
        yield self._case("gated_norm", **given, y=x)
        yield self._case("gated_norm_backward", dy=dy, **given, dx=x, dgate=x, dgain=gain, add=True)
        yield self._case("gated_norm_backward", dy=dy, **given, dx=x, dgate=x)
        if size > 1:  # with no eps, a kernel's spare rows have no finite norm
            yield self._case("gated_norm_backward", dy=dy, **given | {"eps": 0.0}, dx=x, dgate=x, dgain=gain)

    def swiglu(self, rows: int, width: int, varied: bool = False) -> Iterator[Case]:
        gate_up, out = self._noise((rows, 2 * width), spread=4), self._noise((rows, width))
        forms = [(False, 2, False)]
        if varied:
            forms = [(True, 2, False), (False, 2, True), (True, 1, True)]
        for gelu, halves, biased in forms:
            inputs = gate_up[:, : halves * width].copy()
            bias = self._noise(inputs.shape[1:], self.wide) if biased else None
            given: dict[str, Any] = {"gate_up": inputs, "gelu": gelu, "bias": bias}
            yield self._case("swiglu", **given, out=out)
            yield self._case("swiglu_backward", dout=out, **given, dgate_up=inputs, dbias=bias, add=gelu)

    def cross_entropy(self, rows: int, vocab: int, padding: int, cap: float | None = None) -> Iterator[Case]:
        targets = self._below(vocab, rows)
        targets[0], targets[1::3] = vocab - 1, IGNORE
        losses, count = self._noise((rows,), self.wide), np.array([np.sum(targets != IGNORE)], INT32)
        logits = self._noise((rows, vocab + padding), spread=4)
        given = {"logits": logits, "targets": targets, "count": count, "losses": losses, "cap": cap}
        yield self._case("cross_entropy", **given, vocab=vocab, upstream=np.array(64, self.wide))
        yield self._case("cross_entropy", **given, vocab=vocab)
        yield self._case("mean_loss", losses=np.abs(losses), count=count, out=np.zeros((), self.wide))

    def softmax(self, rows: int, width: int) -> Iterator[Case]:
        x, dy = self._noise((rows, width), spread=4), self._noise((rows, width))
        for logarithm in (False, True):
            forward = self._case("softmax", x=x, y=x, logarithm=logarithm)
            yield forward
            kept = forward.run(select("cpu"))
            yield self._case("softmax_backward", dy=dy, **kept, dx=x, logarithm=logarithm)
        targets, column = self._below(width, rows), self._noise((rows,), self.wide)
        targets[0], targets[1::3] = width - 1, IGNORE
        forward = self._case("log_probabilities", logits=x, targets=targets, out=column, lse=column)
        yield forward
        lse = forward.run(select("cpu"))["lse"]
        yield self._case(
            "log_probabilities_backward", dout=column, logits=x, targets=targets, lse=lse, dlogits=x
        )

        # Rows that are empty so far, masked in this block, or both.
        total, later, masked = np.abs(column) + 1, np.abs(lse), x.copy()
        total[1::2], masked[1::3] = 0, -np.inf
        state: dict[str, Any] = {"maximum": 3 * column, "total": total}
        yield self._case("softmax_step", scores=masked, **state, weights=x, correction=column)
        yield self._case(
            "softmax_merge", **state, later_maximum=-column, later_total=later, ours=column, theirs=column
        )
        yield self._case("softmax_read", **state, reciprocal=column, lse=column)

    def clip(self, sizes: Sequence[int]) -> Iterator[Case]:
        chunks, flag = _chunks(sizes), np.zeros(1)
        loss, squares = np.array(2.5, self.wide), np.abs(self._noise((len(chunks),), FLOAT64))
        yield self._case("tally", exact=True, loss=loss, count=np.array([3.0]), total=np.ones(1), flag=flag)
        gradient = self._noise((sum(sizes),), self.wide)
        yield self._case("sum_squares", gradient=gradient, chunks=chunks, squares=squares)
        for ceiling in (0.01, np.inf):
            limits = np.array([3, ceiling])
            yield self._case("clip_factor", squares=squares, limits=limits, verdict=np.zeros(3), flag=flag)

    def optimizer(self, sizes: Sequence[int]) -> Iterator[Case]:
        weights, gradient, mean, square = (self._noise((sum(sizes),), self.wide) for _ in range(4))
        gradient[-1], mean[-1] = -0.0, -0.0  # their sum shows whether the gradient's zero was made positive
        chunks, narrow = _chunks(sizes), self._narrow(weights)
        common = {"weights": weights, "gradient": gradient, "chunks": chunks, "narrow": narrow, "exact": True}
        verdict, adam = np.array([9, 3, 0.7]), np.array([0.03, 0.01, 0.9, 0.1, 0.99, 0.01, 1.3, 1e-8])
        sums = np.zeros(len(chunks), UINT64)
        for grouped in (
            {"verdict": verdict, "flag": np.zeros(1), "sums": sums},
            {"verdict": verdict, "flag": np.ones(1), "sums": sums},
            {},
        ):
            yield self._case("adamw", **common, mean=mean, square=np.abs(square), settings=adam, **grouped)
            yield self._case("sgd", **common, velocity=mean, settings=np.array([0.1, 0.9]), **grouped)
        # With no eps, the unused end of a ragged pack is 0 / 0, which no checksum may take in.
        no_eps = np.append(adam[:-1], 0)
        yield self._case("adamw", **common, mean=mean, square=np.abs(square), settings=no_eps, sums=sums)
        yield self._case("fold", exact=True, source=gradient, target=mean)

    def muon(self, count: int, rows: int, columns: int) -> Iterator[Case]:
        """The matrices lie apart in the flat buffers, the last at their end, and every other one decays."""
        stack, size = (count, rows, columns), rows * columns
        chunks = -(-size // CHUNK)
        weights, gradient = (self._noise((count * (size + 8) - 4,), self.wide) for _ in range(2))
        momentum, update = self._noise(stack, self.wide), self._noise(stack)
        gradient[4], momentum.flat[0] = -0.0, -0.0  # as for AdamW
        common: dict[str, Any] = {
            "places": np.array([(i * (size + 8) + 4, i * (chunks + 1), i % 2) for i in range(count)], INT64),
            "settings": np.array([0.03, 0.01, 0.9, 0.1]),
            "exact": True,
        }
        first = {"gradient": gradient, "momentum": momentum, "direction": momentum, **common}
        last = {"weights": weights, "update": update, "scale": 1.3, "narrow": self._narrow(weights), **common}
        for flag in (np.zeros(1), np.ones(1)):
            yield self._case("muon_momentum", **first, verdict=np.array([9, 3, 0.7]), flag=flag)
            yield self._case("muon_step", **last, flag=flag, sums=np.zeros(count * (chunks + 1), UINT64))
        yield self._case("muon_momentum", **first)
        yield self._case("muon_step", **last)
        # Of unequal norms, the last too small to be divided by its own. Each step magnifies rounding, so there are few.
        norms = np.arange(1, count + 1, dtype=self.wide)
        if count > 1:
            norms[-1] = 1e-8 / size**0.5
        x = momentum * norms[:, None, None]
        for steps in (2, 1):
            yield self._case("orthogonalize", x=x, out=update, steps=steps)

    def fingerprint(self, sizes: Sequence[int]) -> Iterator[Case]:
        weights, chunks = self._noise((sum(sizes),), self.wide), _chunks(sizes)
        yield self._case("fingerprint", weights=weights, chunks=chunks, sums=np.zeros(len(chunks), UINT64))

    def elementwise(self, left: Shape, right: Shape) -> Iterator[Case]:
        x, dy, other = self._noise(left, spread=4), self._noise(left), self._noise(right, self.wide)
        for kind in get_args(Unary):
            values = np.asarray(np.abs(x)) if kind in ("sqrt", "log") else x
            yield self._case("unary", x=values, y=x, kind=kind)
            yield self._case("unary_backward", dy=dy, x=values, dx=x, kind=kind)
        yield self._case("unary", exact=True, x=other, y=other.astype(self.dtype), kind="copy")
        yield self._case("unary", exact=True, x=x, y=x.astype(self.wide), kind="copy")
        shape = np.broadcast_shapes(left, right)
        for kind in get_args(Binary):
            b = other
            if kind in ("keep", "drop"):
                b = np.where(other > 0, other, 0)
            yield self._case("binary", exact=True, a=x, b=b, out=np.zeros(shape, self.dtype), kind=kind)
        yield self._case("binary", exact=True, a=other, b=x, out=np.zeros(shape, self.wide), kind="sub")

    def reduce(self, outer: int, n: int, inner: int) -> Iterator[Case]:
        x = np.abs(self._noise((outer, n, inner)))
        yield self._case("sum_middle", x=x, out=np.zeros((outer, inner), self.wide))
        if inner == 1:
            labels = runs([7, 130, -13], [1, -2, 147])
            _, starts, ends = (part.astype(INT32) for part in visibility(labels))
            values = np.abs(self._noise(labels.shape, self.wide))
            yield self._case("document_sums", x=values, starts=starts, ends=ends, out=values)

    def transpose(self, rows: int, columns: int) -> Iterator[Case]:
        x = self._noise((rows, columns))
        yield self._case("transpose", exact=True, x=x, out=np.zeros((columns, rows), self.dtype))

    def strided(self, shape: Shape, slices: Slices, axes: Shape) -> Iterator[Case]:
        """A part that is taken out and put back, a transposition, and a broadcast along the last axis."""
        x, other = self._noise(shape), self._noise(shape)
        part, turned = other[slices].copy(), other.transpose(axes).copy()
        yield self._case("strided_copy", exact=True, x=x, out=turned, axes=axes)
        yield self._case("strided_copy", exact=True, x=x, out=part, source=slices)
        yield self._case("strided_copy", exact=True, x=part, out=x, target=slices)
        yield self._case("strided_copy", exact=True, x=other[..., :1].copy(), out=x)

    def _case(self, op: str, /, exact: Any = False, **arguments: Any) -> Case:
        return Case(op, self.dtype, arguments, exact)

    def _noise(self, shape: Shape, dtype: DType | None = None, spread: float = 1.7) -> HostArray:
        values = (2 * self._generator.uniform(min(math.prod(shape), _PERIOD)) - 1) * spread
        return np.resize(values.astype(self.dtype if dtype is None else dtype), shape)

    def _places(self, documents: HostArray, kept: Shape) -> tuple[dict[str, Any], dict[str, Any], HostArray]:
        """Positions and starts; the same where two rows in three go on from a state; and that, NaN in the third."""
        positions, starts, _ = (part.astype(INT32) for part in visibility(documents))
        earlier = np.resize(np.array([9, 0, 1], INT32), len(documents))
        is_first = (documents >= 0) & (np.cumsum(starts == np.arange(starts.shape[1]), axis=1) == 1)
        state = self._noise((len(documents), *kept), self.wide)
        state[earlier == 0] = np.nan
        later = positions + earlier[:, None] * is_first
        return {"positions": positions, "starts": starts}, {"positions": later, "starts": starts}, state

    def _narrow(self, weights: HostArray) -> HostArray | None:
        if self.dtype == self.wide:
            return None
        return weights.astype(self.dtype)

    def _below(self, limit: int, count: int) -> HostArray:
        return (self._generator.words(count) % limit).astype(INT32)

    def _qkv(self, rows: Shape, heads: Heads) -> HostArray:
        return self._noise((*rows, (heads.query + 2 * heads.kv) * heads.size))


def runs(*rows: Sequence[int]) -> HostArray:
    """Document labels from each row's run lengths. A negative length is padding."""
    return np.array([np.repeat([i if n > 0 else -1 for i, n in enumerate(row)], np.abs(row)) for row in rows])


def _chunks(sizes: Sequence[int]) -> HostArray:
    """Parameters of these sizes, end to end. Every other one decays."""
    starts = np.cumsum([0, *sizes])
    rows = [
        (starts[i] + at, min(CHUNK, n - at), i % 2) for i, n in enumerate(sizes) for at in range(0, n, CHUNK)
    ]
    return np.array(rows, INT64)
