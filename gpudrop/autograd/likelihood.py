"""Each target's log-probability under a head, a chunk of rows at a time, so that the logits never exist at once.

A row's gradient is `upstream * (one-hot - softmax)`, and only the first factor has to wait for backward. So the logits
are made twice only where the head trains, the loss reads the values, and there is more than one chunk.
"""

from dataclasses import dataclass

import numpy as np

from gpudrop.autograd.arithmetic import binary
from gpudrop.autograd.embedding import NewRows
from gpudrop.autograd.losses import add_to_head, chunks_of, in_backward
from gpudrop.autograd.recording import current, record
from gpudrop.autograd.slot import Slot, accumulating
from gpudrop.autograd.tensor import Tensor
from gpudrop.autograd.tokens import Tokens
from gpudrop.backend import ops, watch
from gpudrop.backend.array import Array
from gpudrop.backend.dtypes import INT32, wide
from gpudrop.backend.offload.pager import together

_LIFT = 64  # stands in for the upstream gradient, so that small probabilities last in float16


def head_log_probabilities(
    x: Tensor, head: Tensor, tokens: Tokens, vocab: int, cap: float | None = None, new: NewRows | None = None
) -> Tensor:
    """As `head_loss`, but `[rows, length]`, with 0 where there is no target. `x` has only the tokens for the head."""
    out = x.data.like(tokens.shape, wide(x.element))
    node = _LogProbabilities(x.data.matrix(), head.data, tokens.with_targets or tokens, vocab, cap, new, out)
    result = record(node, [x, head, new.values if new else None], out)
    node.is_tracked, node.head_trains = result.requires_grad, head.requires_grad or new is not None
    return in_backward(node.evaluate, result)


@dataclass
class _LogProbabilities:
    x: Array
    head: Array
    tokens: Tokens
    vocab: int
    cap: float | None
    new: NewRows | None
    out: Array
    is_tracked: bool = False
    head_trains: bool = False
    evaluated: bool = False
    # What a forward leaves for backward: the gradient of `x` but for its upstream, or else the first chunk's logits'.
    through: Array | None = None
    first_chunk: Array | None = None

    @together()
    def evaluate(self) -> None:
        if self.evaluated:
            return
        prepares = self.is_tracked and current() is not None
        if prepares and not self.head_trains:
            self.through = self.x.like()
        buffer, losses = self._buffer(), self.out.like(self.x.shape[:1])
        for rows in reversed(chunks_of(self.x, self.head)):
            to_gradient = self.through is not None or (prepares and rows.start == 0)
            dlogits = self._chunk(rows, buffer, losses, to_gradient=to_gradient)
            if self.through is not None:
                ops.matmul(dlogits, self.head, self.through[rows])
        if prepares and self.head_trains:
            self.first_chunk = buffer
        self._write(losses)

    def backward(self, dout: Slot, dx: Slot, dhead: Slot, dnew: Slot) -> None:
        upstream = dout.take().reshape(self.out.size, 1)
        if self.tokens.is_selection:
            whole, upstream = upstream, upstream.like((self.x.shape[0], 1))
            ops.embedding(whole, self.tokens.inputs, upstream)
        scales = binary("mul", upstream, self._constant(-1 / _LIFT))
        through = self.through or self._multiply_out(scales, dhead, dnew)
        self.through = self.first_chunk = None
        ops.binary(through, scales, through, "mul")
        dx.add(through)

    def _multiply_out(self, scales: Array, dhead: Slot, dnew: Slot) -> Array:
        through, losses = self.x.like(), self.out.like(self.x.shape[:1])
        buffer = self.first_chunk or self._buffer()
        with accumulating(dhead, dnew) as (totals, add):
            for rows in chunks_of(self.x, self.head):
                dlogits = buffer
                if rows.start or self.first_chunk is None:
                    dlogits = self._chunk(rows, buffer, losses, to_gradient=True)
                ops.matmul(dlogits, self.head, through[rows])
                if self.head_trains:
                    scaled = binary("mul", self.x[rows], scales[rows])
                    add_to_head(dlogits, scaled, totals, self.new, add=add or rows.start > 0)
        if not self.evaluated:
            self._write(losses)
        return through

    def _buffer(self) -> Array:
        return self.x.like((chunks_of(self.x, self.head)[0].stop, self.head.shape[0]))

    def _chunk(self, rows: slice, buffer: Array, losses: Array, *, to_gradient: bool) -> Array:
        logits, targets = buffer[: rows.stop - rows.start], self.tokens.targets.reshape(losses.size)
        one, lift = buffer.backend.upload(np.ones(1, INT32)), self._constant(_LIFT)
        ops.matmul(self.x[rows], self.head, logits, transpose_b=True)
        ops.cross_entropy(
            logits, targets[rows], one, losses[rows], self.vocab, lift if to_gradient else None, self.cap
        )
        return logits

    def _write(self, losses: Array) -> None:
        tokens, places = self.tokens, None
        column = self.out.reshape(self.out.size, 1)
        negated = binary("sub", self._constant(0), losses, losses.shape).reshape(losses.size, 1)
        if tokens.is_selection:
            places = tokens.inputs
            column.clear()
            ops.embedding_backward(negated, places, tokens.order, tokens.bucket_ends, column)
        else:
            column.backend.copy(negated, column)
        listener = watch.listener.get()
        if listener and losses.backend.computing:
            listener.token_losses(losses, places)
        self.evaluated = True

    def _constant(self, value: float) -> Array:
        return self.out.backend.upload(np.array(value, self.out.dtype))


def weighted_sum(x: Tensor, weights: Tensor) -> Tensor:
    """`sum(x * weights)` for constant weights. Its gradient needs no `x`, which may so be left to backward too."""
    node = _WeightedSum(x, weights.wide_data, weights.backend.empty((), x.element))
    return in_backward(node.evaluate, record(node, [x], node.total))


@dataclass
class _WeightedSum:
    x: Tensor
    weights: Array
    total: Array

    def evaluate(self) -> None:
        terms = binary("mul", self.x.data, self.weights)
        ops.sum_middle(terms.reshape(1, terms.size, 1), self.total.reshape(1, 1))

    def backward(self, dtotal: Slot, dx: Slot) -> None:
        dx.add(binary("mul", self.weights, dtotal.take(), dx.shape))
