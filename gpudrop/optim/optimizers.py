"""SGD, Adam and AdamW, and clipping the gradients before they step. Each has the same bits on both backends."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

import numpy as np

from gpudrop.backend import ops
from gpudrop.backend.array import Array, Shape
from gpudrop.backend.dtypes import FLOAT64, HostArray
from gpudrop.backend.offload.pager import in_pieces
from gpudrop.base import checks
from gpudrop.base.errors import InputError, NonFiniteError
from gpudrop.base.interrupts import uninterrupted
from gpudrop.model.tensors import Tensors
from gpudrop.optim.spans import Parameters, Span, named, spans_of, squares_of


@dataclass(frozen=True)
class OptimizerState:
    """`buffers` maps a buffer's name, then a parameter's, to its values."""

    settings: Mapping[str, Any]
    steps: int
    powers: tuple[float, ...]
    buffers: Mapping[str, Mapping[str, HostArray]]


def names_among(keyword: str, given: Iterable[str], parameters: Mapping[str, object]) -> frozenset[str]:
    if isinstance(given, str):
        given = [given]
    names = frozenset(given)
    unknown = sorted(map(repr, names - parameters.keys()))
    if unknown:
        raise InputError(f"{keyword} takes names of these parameters, and {unknown[0]} is not one")
    return names


class Optimizer(ABC):
    """What the optimizers share. It counts its own steps, and knows nothing of groups."""

    _BUFFERS: ClassVar[tuple[str, ...]]
    _SETTINGS: ClassVar[tuple[str, ...]]  # the attributes that may be changed between steps
    _op: ClassVar[Callable[..., None]]

    def __init__(
        self, parameters: Parameters, lr: float, betas: tuple[float, ...] = (), no_decay: Iterable[str] = ()
    ) -> None:
        self.lr = checks.real("lr", lr, least=0)
        self.parameters = named(parameters)
        self._no_decay = names_among("no_decay", no_decay, self.parameters)
        self.betas = betas
        self.steps = 0
        # Running products, since `pow` rounds differently from one libm to another.
        self._powers = (1.0,) * len(betas)
        self.spans = spans_of(self.parameters, self._no_decay)
        self.backend = self.spans[0].store.backend
        self._buffers = {
            span: [span.buffer("moments") for _ in self._BUFFERS] for span in self._elementwise_spans()
        }
        # By a buffer's name, then a parameter's: the array that has its values, and where they start.
        self._homes: dict[str, dict[str, tuple[Array, int]]] = {}
        for span, buffers in self._buffers.items():
            for kind, buffer in zip(self._BUFFERS, buffers, strict=True):
                starts = {name: (buffer, one.offset - span.part.start) for name, one in span.members.items()}
                self._homes.setdefault(kind, {}).update(starts)
        for span in self.spans:
            span.store.gradient.reserve()

    def step(self) -> None:
        """Move the parameters by their gradients, at the rate `lr`."""
        settings = self.backend.upload(self.prepare(self.lr))
        with uninterrupted():
            self.launch(settings)
            self.advance()

    def zero_grad(self) -> None:
        for span in self.spans:
            span.zero_gradient()

    def prepare(self, lr: float) -> HostArray:
        """The next step's settings, for its kernel to read from device memory."""
        lr = checks.real("the learning rate", lr, least=0)
        return np.array(self._step_settings(lr), FLOAT64)

    def launch(
        self,
        settings: Array,
        verdict: Array | None = None,
        flag: Array | None = None,
        sums: Mapping[Span, Array] | None = None,
    ) -> None:
        """Start the step. See `ops.adamw` for what a verdict, a flag and each span's sums do."""
        for span, buffers in self._buffers.items():
            flat = span.weights, span.gradient, *buffers
            for piece in span.pieces:
                arrays = [array[piece.elements] for array in flat]
                narrow = span.narrow(piece.elements)
                share = sums[span][piece.rows] if sums else None
                type(self)._op(*arrays, piece.chunks, settings, narrow, verdict, flag, share)

    def advance(self) -> None:
        """Count a launched step that was not skipped."""
        self.steps += 1
        self._powers = self._next_powers()
        for span in self.spans:
            span.store.touch()

    def settings(self) -> dict[str, Any]:
        """In the types that JSON has."""
        values = {name: getattr(self, name) for name in self._SETTINGS}
        listed = {name: list(value) if isinstance(value, tuple) else value for name, value in values.items()}
        return {"kind": type(self).__name__, **listed, "parameters": list(self.parameters)}

    def state(self) -> OptimizerState:
        """Its buffers are read from the device when they are asked for."""
        buffers = {kind: Tensors(shapes, partial(self.read, kind)) for kind, shapes in self._shapes().items()}
        return OptimizerState(self.settings(), self.steps, self._powers, buffers)

    def fits(self, state: OptimizerState) -> bool:
        """Whether `state` has all that `load` needs, in the right shapes."""
        found = {kind: Tensors.of(tensors).shapes for kind, tensors in state.buffers.items()}
        complete = state.settings.keys() >= {*self._SETTINGS} and len(state.powers) == len(self.betas)
        return complete and found == self._shapes()

    def load(self, state: OptimizerState) -> None:
        for kind, tensors in state.buffers.items():
            for name, values in tensors.items():
                self.write(kind, name, values)
        for name in self._SETTINGS:
            value = state.settings[name]
            if isinstance(value, list):
                value = tuple(value)
            setattr(self, name, value)
        self.steps, self._powers = state.steps, tuple(state.powers)

    def read(self, kind: str, name: str) -> HostArray:
        """One parameter's part of a buffer, such as the "mean"."""
        return self.parameters[name].read(*self._homes[kind][name])

    def write(self, kind: str, name: str, values: HostArray) -> None:
        self.parameters[name].write(*self._homes[kind][name], values)

    def _shapes(self) -> dict[str, dict[str, Shape]]:
        return {
            kind: {name: self.parameters[name].shape for name in homes} for kind, homes in self._homes.items()
        }

    def _elementwise_spans(self) -> list[Span]:
        """Those that `_op` steps."""
        return self.spans

    def _next_powers(self) -> tuple[float, ...]:
        return tuple(power * beta for power, beta in zip(self._powers, self.betas, strict=True))

    @abstractmethod
    def _step_settings(self, lr: float) -> list[float]: ...


class SGD(Optimizer):
    """`v = momentum * v + g`, then `w -= lr * v`."""

    _BUFFERS = ("velocity",)
    _SETTINGS = ("lr", "momentum")
    _op = ops.sgd

    def __init__(self, parameters: Parameters, lr: float = 1e-3, *, momentum: float = 0.0) -> None:
        self.momentum = checks.real("momentum", momentum, least=0)
        super().__init__(parameters, lr)

    def _step_settings(self, lr: float) -> list[float]:
        return [lr, self.momentum]


class AdamW(Optimizer):
    """Bias-corrected Adam with decoupled weight decay, which spares the parameters named in `no_decay`."""

    _BUFFERS = ("mean", "square")
    _SETTINGS: ClassVar[tuple[str, ...]] = ("lr", "betas", "eps", "weight_decay")
    _op = ops.adamw

    def __init__(
        self,
        parameters: Parameters,
        lr: float = 1e-3,
        *,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.01,
        no_decay: Iterable[str] = (),
    ) -> None:
        if not isinstance(betas, tuple | list) or len(betas) != 2:
            raise InputError(f"betas must be two numbers, not {betas!r}")
        checked = tuple(checks.real(f"beta{i}", beta, least=0, below=1) for i, beta in enumerate(betas, 1))
        self.eps = checks.real("eps", eps, above=0)
        self.weight_decay = checks.real("weight_decay", weight_decay, least=0)
        super().__init__(parameters, lr, checked, no_decay)

    def settings(self) -> dict[str, Any]:
        return super().settings() | {"no_decay": sorted(self._no_decay)}

    def _step_settings(self, lr: float) -> list[float]:
        (beta1, beta2), (power1, power2) = self.betas, self._next_powers()
        rate, unbias = lr / (1 - power1), 1 / math.sqrt(1 - power2)
        return [rate, lr * self.weight_decay, beta1, 1 - beta1, beta2, 1 - beta2, unbias, self.eps]


class Adam(AdamW):
    """AdamW with no decay."""

    def __init__(
        self,
        parameters: Parameters,
        lr: float = 1e-3,
        *,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
    ) -> None:
        super().__init__(parameters, lr, betas=betas, eps=eps, weight_decay=0.0)


def clip_grad_norm(parameters: Parameters, max_norm: float) -> float:
    """Scale the gradients by `min(1, max_norm / norm)`, and return their norm before that."""
    max_norm = checks.real("max_norm", max_norm, above=0)
    spans = spans_of(named(parameters))
    backend = spans[0].store.backend
    report = backend.zeros((4,), FLOAT64)
    limits = backend.upload(np.array([1, max_norm], FLOAT64))
    ops.clip_factor(squares_of(spans), limits, report[:3], report[3:])
    norm, _, factor, failed = report.read().tolist()
    if failed:
        raise NonFiniteError(f"the gradient norm is {norm}; the gradients are as they were")
    if factor != 1:
        for span in spans:
            scale = backend.upload(np.array(factor, span.weights.dtype))
            for (gradient,) in in_pieces(span.gradient):
                ops.binary(gradient, scale, gradient, "mul")
    return float(norm)
