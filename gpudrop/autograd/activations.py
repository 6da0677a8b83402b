"""Functions of one element at a time."""

from dataclasses import dataclass

from gpudrop.autograd.arithmetic import alike
from gpudrop.autograd.recompute import offering
from gpudrop.autograd.recording import record
from gpudrop.autograd.slot import Slot, accumulating
from gpudrop.autograd.tensor import Tensor, wide_data_of
from gpudrop.backend import ops
from gpudrop.backend.array import Array
from gpudrop.backend.ops import Unary
from gpudrop.base.errors import InputError


def relu(x: Tensor) -> Tensor:
    """`max(x, 0)`, with slope 0 at 0."""
    return _unary("relu", x)


def gelu(x: Tensor) -> Tensor:
    """GELU, in its tanh form."""
    return _unary("gelu", x)


def silu(x: Tensor) -> Tensor:
    """`x * sigmoid(x)`."""
    return _unary("silu", x)


def tanh(x: Tensor) -> Tensor:
    return _unary("tanh", x)


def sqrt(x: Tensor) -> Tensor:
    return _unary("sqrt", x)


def exp(x: Tensor) -> Tensor:
    return _unary("exp", x)


def log(x: Tensor) -> Tensor:
    """The natural logarithm."""
    return _unary("log", x)


def sigmoid(x: Tensor) -> Tensor:
    """`1 / (1 + exp(-x))`."""
    return _unary("sigmoid", x)


def softplus(x: Tensor) -> Tensor:
    """`log(1 + exp(x))`, which does not overflow."""
    return _unary("softplus", x)


def log_sigmoid(x: Tensor) -> Tensor:
    """The logarithm of `sigmoid`, which stays finite where that underflows."""
    alike("log_sigmoid", x)
    return -softplus(-x)


def _unary(kind: Unary, x: Tensor) -> Tensor:
    alike(kind, x)
    node = _Unary(kind, x.data)
    return offering(node, record(node, [x], node.output()))


@dataclass
class _Unary:
    kind: Unary
    x: Array

    def output(self) -> Array:
        y = self.x.like()
        ops.unary(self.x, y, self.kind)
        return y

    def backward(self, dy: Slot, dx: Slot) -> None:
        through = self.x.like()
        ops.unary_backward(dy.take(), self.x, through, self.kind)
        dx.add(through)


def swiglu(gate_up: Tensor) -> Tensor:
    """`silu(gate) * up`, where the last axis holds the gate and then the up projection."""
    alike("swiglu", gate_up)
    if gate_up.ndim == 0 or gate_up.shape[-1] % 2:
        raise InputError(f"swiglu: needs a last axis of two equal halves, not shape {gate_up.shape}")
    return activate(gate_up)


def activate(x: Tensor, bias: Tensor | None = None, *, gelu: bool = False, gated: bool = True) -> Tensor:
    """A feed-forward's bias and activation, in one pass."""
    node = _Activation(x.data, wide_data_of(bias), gelu, gated)
    return offering(node, record(node, [x, bias], node.output()))


@dataclass
class _Activation:
    x: Array
    bias: Array | None
    gelu: bool
    gated: bool

    def output(self) -> Array:
        *rows, width = self.x.shape
        out = self.x.like((*rows, width // 2 if self.gated else width))
        ops.swiglu(self.x.matrix(), out.matrix(), self.gelu, self.bias)
        return out

    def backward(self, dout: Slot, dx: Slot, dbias: Slot) -> None:
        through = self.x.like()
        with accumulating(dbias) as ((total,), add):
            ops.swiglu_backward(
                dout.take().matrix(), self.x.matrix(), through.matrix(), self.gelu, self.bias, total, add
            )
        dx.add(through)
