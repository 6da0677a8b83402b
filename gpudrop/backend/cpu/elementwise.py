"""Functions of one or two elements, and the gated activation of the feed-forward block."""

import math
from collections.abc import Callable

import numpy as np

from gpudrop.backend.cpu.sums import add_up
from gpudrop.backend.cpu.threads import row_pieces, spread
from gpudrop.backend.dtypes import HostArray, wide, widen, workspace
from gpudrop.backend.ops import Binary, Unary

_GELU_SCALE = math.sqrt(2 / math.pi)
_GELU_CUBE = 0.044715


def sigmoid(x: HostArray) -> HostArray:
    out: HostArray = np.negative(x)
    np.exp(out, out=out)
    out += 1
    np.divide(1, out, out=out)
    return out


def gelu_logit(x: HostArray) -> HostArray:
    """GELU's gate, `(1 + tanh(u / 2)) / 2`, is the sigmoid of this `u`, and so keeps its precision far below zero."""
    return 2 * _GELU_SCALE * (x + _GELU_CUBE * x * x * x)


def gelu_logit_slope(x: HostArray) -> HostArray:
    return 2 * _GELU_SCALE * (1 + 3 * _GELU_CUBE * x * x)


def _gelu_slope(x: HostArray) -> HostArray:
    gate = sigmoid(gelu_logit(x))
    slope: HostArray = gate + x * gate * (1 - gate) * (2 * _GELU_SCALE) * (1 + 3 * _GELU_CUBE * x * x)
    return slope


def _silu_slope(x: HostArray) -> HostArray:
    gate = sigmoid(x)
    slope: HostArray = gate * (1 + x * (1 - gate))
    return slope


_Function = Callable[[HostArray], HostArray]
_VALUE_AND_SLOPE: dict[Unary, tuple[_Function, _Function]] = {
    "copy": (lambda x: x, np.ones_like),
    "relu": (lambda x: np.where(x <= 0, 0, x), lambda x: x > 0),
    "gelu": (lambda x: x * sigmoid(gelu_logit(x)), _gelu_slope),
    "silu": (lambda x: x * sigmoid(x), _silu_slope),
    "tanh": (np.tanh, lambda x: 1 - np.tanh(x) ** 2),
    "sqrt": (np.sqrt, lambda x: 0.5 / np.sqrt(x)),
    "exp": (np.exp, np.exp),
    "log": (np.log, np.reciprocal),
    "sigmoid": (sigmoid, lambda x: sigmoid(x) * sigmoid(-x)),  # `1 - sigmoid` would be lost far above zero
    "softplus": (lambda x: np.logaddexp(x, 0), sigmoid),
}
_BINARY: dict[Binary, Callable[[HostArray, HostArray], HostArray]] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "keep": lambda a, b: np.where(b != 0, a, 0),
    "drop": lambda a, b: np.where(b != 0, 0, a),
    "min": np.minimum,
    "max": np.maximum,
    "less": np.less,
    "at_most": np.less_equal,
}


def unary(x: HostArray, y: HostArray, kind: Unary) -> None:
    _map(_VALUE_AND_SLOPE[kind][0], y.reshape(-1), x.reshape(-1))


def unary_backward(dy: HostArray, x: HostArray, dx: HostArray, kind: Unary) -> None:
    slope = _VALUE_AND_SLOPE[kind][1]
    _map(lambda upstream, at: upstream * slope(at), dx.reshape(-1), dy.reshape(-1), x.reshape(-1))


def binary(a: HostArray, b: HostArray, out: HostArray, kind: Binary) -> None:
    out = np.atleast_1d(out)
    _map(_BINARY[kind], out, np.broadcast_to(a, out.shape), np.broadcast_to(b, out.shape))


def _map(function: Callable[..., HostArray], out: HostArray, *operands: HostArray) -> None:
    def work(rows: slice) -> None:
        out[rows] = function(*(widen(operand[rows]) for operand in operands))

    spread(work, row_pieces((len(out), math.prod(out.shape[1:]))))


def swiglu(gate_up: HostArray, out: HostArray, gelu: bool, bias: HostArray | None) -> None:
    """The activation is `x * sigmoid(u)`, where `u` is `x` itself for SiLU.

    NumPy copies a half of `gate_up` for each operation that takes it, so it is copied once beforehand instead.
    """
    width = out.shape[1]

    def work(rows: slice) -> None:
        inputs, result = _biased(gate_up[rows], bias), workspace(out[rows])
        result[...] = inputs[:, :width]
        result /= (spare := _denominator(result, gelu))
        if gate_up.shape != out.shape:
            spare[...] = inputs[:, width:]
            result *= spare
        out[rows] = result

    spread(work, row_pieces(out.shape))


def swiglu_backward(
    dout: HostArray,
    gate_up: HostArray,
    dgate_up: HostArray,
    gelu: bool,
    bias: HostArray | None,
    dbias: HostArray | None,
    add: bool,
) -> None:
    width, pieces = dout.shape[1], row_pieces(dout.shape)
    dbiases = np.empty((len(pieces), gate_up.shape[1]), wide(dout.dtype))

    def work(index: int) -> None:
        def leave(columns: slice, gradient: HostArray) -> None:
            dgate_up[rows, columns] = gradient
            if dbias is not None:
                gradient.sum(axis=0, out=dbiases[index, columns])

        upstream, inputs = widen(dout[rows := pieces[index]]), _biased(gate_up[rows], bias)
        gate = inputs[:, :width].astype(upstream.dtype)
        value = gate / (spare := _denominator(gate, gelu))
        # f' = sigmoid * (1 + (gate - f) * u')
        slope = (gate - value) * gelu_logit_slope(gate) if gelu else np.subtract(gate, value, out=gate)
        slope += 1
        slope /= spare
        slope *= upstream
        if gate_up.shape != dout.shape:
            spare[...] = inputs[:, width:]
            slope *= spare
            leave(slice(width, None), np.multiply(value, upstream, out=value))
        leave(slice(width), slope)

    spread(work, range(len(pieces)))
    add_up(dbiases, dbias, add)


def _biased(inputs: HostArray, bias: HostArray | None) -> HostArray:
    return inputs if bias is None else widen(inputs) + bias


def _denominator(gate: HostArray, gelu: bool) -> HostArray:
    """Of the sigmoid."""
    values: HostArray = np.negative(gelu_logit(gate) if gelu else gate)
    np.exp(values, out=values)
    values += 1
    return values
