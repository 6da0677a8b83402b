"""The softmax and its logarithm: of whole rows, at one target in each, and block by block."""

from dataclasses import dataclass

from numpy.typing import ArrayLike

from gpudrop.autograd.arithmetic import alike, astype, axes_of, binary, combine
from gpudrop.autograd.layout import transpose
from gpudrop.autograd.losses import targets_of
from gpudrop.autograd.recording import record, record_several
from gpudrop.autograd.slot import Slot
from gpudrop.autograd.tensor import Operand, Tensor
from gpudrop.autograd.tokens import Tokens
from gpudrop.backend import ops
from gpudrop.backend.array import Array
from gpudrop.backend.dtypes import wide
from gpudrop.base import checks
from gpudrop.base.errors import InputError, StateError


def softmax(x: Tensor, axis: int = -1) -> Tensor:
    """`exp(x) / sum(exp(x))` along an axis. A cell of `-inf` gives 0, even in a row that has no others."""
    return _softmax("softmax", x, axis, logarithm=False)


def log_softmax(x: Tensor, axis: int = -1) -> Tensor:
    """The logarithm of `softmax`, which stays finite where that underflows."""
    return _softmax("log_softmax", x, axis, logarithm=True)


def _softmax(name: str, x: Tensor, axis: int, *, logarithm: bool) -> Tensor:
    (axis,) = axes_of(name, x, (axis,))
    if axis != x.ndim - 1:
        swap = [*range(axis), -1, *range(axis + 1, x.ndim - 1), axis]
        return transpose(_softmax(name, transpose(x, swap), -1, logarithm=logarithm), swap)
    y = x.backend.empty(x.shape, x.element)
    if y.size:
        ops.softmax(x.data.matrix(), y.matrix(), logarithm)
    return record(_Softmax(y, logarithm), [x], y)


@dataclass
class _Softmax:
    y: Array
    logarithm: bool

    def backward(self, dy: Slot, dx: Slot) -> None:
        through = self.y.like()
        ops.softmax_backward(dy.take().matrix(), self.y.matrix(), through.matrix(), self.logarithm)
        dx.add(through)


def log_probabilities(logits: Tensor, targets: Tokens | ArrayLike) -> Tensor:
    """The log-softmax of `logits` `[..., classes]` at each target, in float32 or better; 0 where that is -100."""
    ids, _ = targets_of("log_probabilities", logits, targets)
    rows = logits.data.matrix()
    out, lse = (rows.like(rows.shape[:1], wide(rows.dtype)) for _ in range(2))
    ops.log_probabilities(rows, ids, out, lse)
    return record(_LogProbabilities(rows, ids, lse), [logits], out.reshape(*logits.shape[:-1]))


@dataclass
class _LogProbabilities:
    logits: Array
    targets: Array
    lse: Array

    def backward(self, dout: Slot, dlogits: Slot) -> None:
        through = self.logits.like()
        ops.log_probabilities_backward(_flat(dout.take()), self.logits, self.targets, self.lse, through)
        dlogits.add(through)


class OnlineSoftmax:
    """The running maximum and sum of rows that come in blocks along the last axis.

    All that it gives for a row is `[..., 1]`, in float32 or better. The maximum, and so each factor, is a constant
    to the tape. That is exact for any result that is divided by the total in the end, and for the log-sum-exp.
    """

    def __init__(self) -> None:
        self._state: tuple[Array, Tensor] | None = None  # the first block settles its shape, dtype and device

    def step(
        self, scores: Tensor, *, scale: float = 1.0, bias: Operand | None = None
    ) -> tuple[Tensor, Tensor]:
        """Take in `s = scores * scale + bias`. Return `exp(s - maximum)`, and the factor for earlier sums."""
        alike("step", scores)
        if scores.ndim == 0 or scores.shape[-1] == 0:
            raise InputError(f"step: needs a last axis with elements, not shape {scores.shape}")
        s, element = scores, wide(scores.element)
        if checks.real("scale", scale) != 1:
            s = combine("mul", s, scale, element)
        if bias is not None and (s := combine("add", s, bias, element)).shape != scores.shape:
            raise InputError(f"step: the bias must broadcast to {scores.shape}, but makes that {s.shape}")
        block = s.data
        correction, weights = block.like((*s.shape[:-1], 1), element), block.like()
        old_maximum, old_total = self._state_like("step", correction)
        maximum, total = old_maximum.copy(), old_total.data.copy()
        ops.softmax_step(block.matrix(), _flat(maximum), _flat(total), weights.matrix(), _flat(correction))
        tracked, new_total = record_several(_Step(weights, correction), [s, old_total], [weights, total])
        result = astype(tracked, scores.dtype)
        self._state = maximum, new_total
        return result, Tensor(correction)

    def merge(self, later: "OnlineSoftmax") -> tuple[Tensor, Tensor]:
        """Take in the state of the rows' next part. Return the factors for this part's sums and for that one's."""
        checks.instance("the later part", later, OnlineSoftmax)
        like, _ = later._state or self._fed()
        old_maximum, old_total = self._state_like("merge", like)
        later_maximum, later_total = later._state_like("merge", like)
        maximum, total, ours, theirs = old_maximum.copy(), old_total.data.copy(), like.like(), like.like()
        ops.softmax_merge(*map(_flat, (maximum, total, later_maximum, later_total.data, ours, theirs)))
        self._state = maximum, record(_Linear((ours, theirs)), [old_total, later_total], total)
        return Tensor(ours), Tensor(theirs)

    @property
    def maximum(self) -> Tensor:
        """For an empty row, the dtype's minimum."""
        return Tensor(self._fed()[0])

    @property
    def total(self) -> Tensor:
        """The sum of `exp(s - maximum)`."""
        return self._fed()[1]

    def reciprocal(self) -> Tensor:
        """`1 / total`, or 0 for an empty row."""
        reciprocal, _ = self._read()
        return record(_Reciprocal(reciprocal), [self.total], reciprocal)

    def log_sum_exp(self) -> Tensor:
        """`maximum + log(total)`, or the dtype's minimum for an empty row."""
        reciprocal, lse = self._read()
        return record(_Linear((reciprocal,)), [self.total], lse)

    def _read(self) -> tuple[Array, Array]:
        maximum, total = self._fed()
        reciprocal, lse = maximum.like(), maximum.like()
        ops.softmax_read(*map(_flat, (maximum, total.data, reciprocal, lse)))
        return reciprocal, lse

    def _fed(self) -> tuple[Array, Tensor]:
        if self._state is None:
            raise StateError("this online softmax has no rows yet; `step` it with a block of scores")
        return self._state

    def _state_like(self, name: str, like: Array) -> tuple[Array, Tensor]:
        if self._state is None:
            zeros = like.backend.zeros(like.shape, like.dtype)
            return zeros, Tensor(zeros)
        have, given = (f"{x.shape[:-1]} in {x.dtype} on {x.backend.name}" for x in (self._state[0], like))
        if have != given:
            raise InputError(f"{name}: this online softmax has rows {have}, not {given}")
        return self._state


@dataclass
class _Step:
    weights: Array
    correction: Array

    def backward(self, dweights: Slot, dtotal: Slot, dscores: Slot, dearlier: Slot) -> None:
        g = dtotal.take()
        if dscores.wanted:
            dscores.add(binary("mul", binary("add", dweights.take(), g, dtype=g.dtype), self.weights))
        if dearlier.wanted:
            dearlier.add(binary("mul", g, self.correction))


@dataclass
class _Linear:
    slopes: tuple[Array, ...]  # one for each input

    def backward(self, dout: Slot, *dinputs: Slot) -> None:
        g = dout.take()
        for slope, dinput in zip(self.slopes, dinputs, strict=True):
            if dinput.wanted:
                dinput.add(binary("mul", g, slope))


@dataclass
class _Reciprocal:
    y: Array

    def backward(self, dy: Slot, dx: Slot) -> None:
        fall = binary("mul", binary("mul", dy.take(), self.y), self.y)
        dx.add(binary("sub", dx.backend.zeros((), dx.dtype), fall, fall.shape))


def _flat(x: Array) -> Array:
    return x.reshape(x.size)
