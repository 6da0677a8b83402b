"""Losses. Each is a mean, in float32 or better."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from gpudrop.autograd.arithmetic import alike, combine, mean
from gpudrop.autograd.embedding import NewRows
from gpudrop.autograd.recording import current, record
from gpudrop.autograd.slot import Slot, accumulating
from gpudrop.autograd.tensor import Operand, Tensor
from gpudrop.autograd.tokens import Tokens, as_ids, check_ids
from gpudrop.backend import ops, watch
from gpudrop.backend.array import Array
from gpudrop.backend.dtypes import INT32, wide
from gpudrop.backend.offload.pager import together
from gpudrop.base.errors import InputError

LOGIT_BYTES = 2**26  # of a chunk of the head's logits, unless that is too few rows
# Each chunk reads the whole head and rewrites its gradient, so it needs this many rows to pay for that.
FEWEST_ROWS = 1024


def mse(a: Operand, b: Operand) -> Tensor:
    """The mean squared error over all cells."""
    dtype, (a, b) = alike("mse", a, b)
    if a.shape != b.shape:
        raise InputError(f"mse: the shapes differ: {a.shape} and {b.shape}")
    error = combine("sub", a, b, wide(dtype))
    return mean(error * error)


def cross_entropy(logits: Tensor, targets: Tokens | ArrayLike) -> Tensor:
    """The mean loss of `logits` `[..., classes]` over the targets that are not -100; 0 if there are none."""
    node = _CrossEntropy(*targets_of("cross_entropy", logits, targets), logits.data.matrix())
    loss = node.logits.like((), wide(logits.element))
    ops.mean_loss(node.losses(node.logits), node.count, loss)
    return record(node, [logits], loss)


def targets_of(name: str, logits: Tensor, targets: Tokens | ArrayLike) -> tuple[Array, Array]:
    """The checked targets of some logits, flat and on the device, and the count of those that are not ignored."""
    alike(name, logits)
    ids = targets if isinstance(targets, Tokens) else as_ids("targets", targets)
    if logits.ndim == 0 or 0 in logits.shape or ids.shape != logits.shape[:-1]:
        raise InputError(f"{name}: logits of shape {logits.shape} do not go with targets of {ids.shape}")
    if isinstance(ids, Tokens):
        ids.fits(name, logits.shape[-1])
        return ids.targets.reshape(ids.targets.size), ids.target_count
    check_ids("targets", ids, logits.shape[-1], may_ignore=True)
    count = np.array([np.count_nonzero(ids != ops.IGNORE)], INT32)
    return logits.backend.upload(ids.reshape(-1)), logits.backend.upload(count)


@dataclass
class _CrossEntropy:
    targets: Array
    count: Array
    logits: Array

    def losses(self, logits: Array, upstream: Array | None = None) -> Array:
        losses = logits.like(self.targets.shape, wide(logits.dtype))
        ops.cross_entropy(logits, self.targets, self.count, losses, logits.shape[1], upstream)
        return losses

    def backward(self, dloss: Slot, dlogits: Slot) -> None:
        overwritten = self.logits.copy()
        self.losses(overwritten, dloss.take())
        dlogits.add(overwritten)


def head_loss(
    x: Tensor, head: Tensor, tokens: Tokens, vocab: int, cap: float | None = None, new: NewRows | None = None
) -> Tensor:
    """The cross-entropy of `x @ head.T`, a chunk of rows at a time, so that the logits never exist at once.

    Backward has to make the logits again. So when it is sure to follow, the loss is left to it, and the
    head is multiplied out once instead of twice. The `head` may have rows of padding after the `vocab`, and its
    `new` rows get a gradient even if it is frozen.
    """
    rows, targets = x.data.matrix(), tokens.targets.reshape(tokens.targets.size)
    places = tokens.inputs if tokens.is_selection else None
    given = rows, head.data, targets, tokens.target_count, vocab, cap, places, new
    node = _HeadLoss(*given, rows.like((), wide(rows.dtype)))
    return in_backward(node.evaluate, record(node, [x, head, new.values if new else None], node.loss))


def in_backward(evaluate: Callable[[], None], result: Tensor) -> Tensor:
    """If a backward is sure to follow, the result is left to it, unless something reads it first."""
    recording = current()
    if recording is not None and recording.backward_follows:
        result.deferred = evaluate
    else:
        evaluate()
    return result


def chunks_of(x: Array, head: Array) -> list[slice]:
    """The rows of `x` whose logits are made together."""
    tokens, fitting = x.shape[0], LOGIT_BYTES // (head.shape[0] * x.dtype.itemsize) // 128 * 128
    most = max(fitting, FEWEST_ROWS)
    return [slice(start, min(start + most, tokens)) for start in range(0, tokens, most)]


def add_to_head(
    dlogits: Array, x: Array, totals: Sequence[Array | None], new: NewRows | None, *, add: bool
) -> None:
    """One chunk's part of the gradients of the head and of its new rows, where those are wanted."""
    to_head, to_new = totals
    if to_head is not None:
        ops.matmul(dlogits, x, to_head, transpose_a=True, add=add)
    if to_new is not None and new is not None:
        columns = dlogits.like((dlogits.shape[0], to_new.shape[0]))
        for own, in_head in new.places:
            ops.strided_copy(dlogits, columns, (slice(None), in_head), (slice(None), own))
        ops.matmul(columns, x, to_new, transpose_a=True, add=add)


@dataclass
class _HeadLoss:
    x: Array
    head: Array
    targets: Array
    count: Array
    vocab: int
    cap: float | None
    places: Array | None  # in the batch, if these are only some of its tokens
    new: NewRows | None
    loss: Array
    evaluated: bool = False

    @together()
    def evaluate(self) -> None:
        if not self.evaluated:
            for _ in self._chunks(upstream=None):
                pass

    def backward(self, dloss: Slot, dx: Slot, dhead: Slot, dnew: Slot) -> None:
        through = self.x.like()
        with accumulating(dhead, dnew) as (totals, add):
            for rows, dlogits in self._chunks(dloss.take()):
                if dx.wanted:
                    ops.matmul(dlogits, self.head, through[rows])
                add_to_head(dlogits, self.x[rows], totals, self.new, add=add or rows.start > 0)
        dx.add(through)

    def _chunks(self, upstream: Array | None) -> Iterator[tuple[slice, Array]]:
        """Each chunk's logits, or given `upstream` their gradient; the loss is written after the last."""
        chunks = chunks_of(self.x, self.head)
        buffer = self.x.like((chunks[0].stop, self.head.shape[0]))
        losses = self.loss.like(self.x.shape[:1])
        for rows in chunks:
            logits = buffer[: rows.stop - rows.start]
            ops.matmul(self.x[rows], self.head, logits, transpose_b=True)
            ops.cross_entropy(
                logits, self.targets[rows], self.count, losses[rows], self.vocab, upstream, self.cap
            )
            yield rows, logits
        ops.mean_loss(losses, self.count, self.loss)
        if (listener := watch.listener.get()) and losses.backend.computing:
            listener.token_losses(losses, self.places)
        self.evaluated = True
