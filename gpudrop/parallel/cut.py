"""The two sides of a cut. The residual stream crosses as a pair of ops on each side's own tape.

`send` returns a zero that stands for what left: its backward receives the gradient. `receive` is its mirror.
"""

from dataclasses import dataclass
from functools import partial

from gpudrop.autograd.recompute import in_forward
from gpudrop.autograd.recording import current, record
from gpudrop.autograd.slot import Slot
from gpudrop.autograd.tensor import Tensor
from gpudrop.autograd.tokens import Tokens
from gpudrop.backend.dtypes import DType, wide
from gpudrop.backend.watch import region, setting
from gpudrop.base.errors import InputError
from gpudrop.model.layers import Residual
from gpudrop.model.network import Network
from gpudrop.parallel.links import Link
from gpudrop.training.spec import Cut, JobSpec, stack_of

NEAR, FAR = 0, 1


def near_side(spec: JobSpec, cut: Cut, link: Link) -> Network:
    """All but the cut's blocks, in whose place the stream goes to the far side and back."""
    held, blocks = spec.model.weights.keys() - cut.names(spec.model), cut.blocks
    network = Network(spec.model, link.backend, link.backend.dtype(spec.dtype), held, spec.offload)
    crossing = _Crossing(link, FAR, spec.config.width, network.dtype)
    stack_of(network.outline).steps[blocks.start : blocks.stop] = [partial(_there_and_back, crossing)]
    return network


class FarSide(Network):
    """Its loss is the zero that `send` returns, so a trainer runs it as it runs any decoder."""

    def __init__(self, spec: JobSpec, cut: Cut, link: Link) -> None:
        held, blocks = set(cut.names(spec.model)), cut.blocks
        super().__init__(spec.model, link.backend, link.backend.dtype(spec.dtype), held, spec.offload)
        self._crossing = _Crossing(link, NEAR, spec.config.width, self.dtype)
        self._steps = stack_of(self.outline).steps[blocks.start : blocks.stop]

    def forward(self, tokens: Tokens) -> tuple[Tensor, Tensor]:
        x = self._crossing.receive(self._crossing.tracked_zero(), tokens)
        with self.backend.as_default(), setting(in_forward, tokens):
            for step in self._steps:
                x = step(x, tokens)
        sent = self._crossing.send(x)
        return sent, sent


@dataclass
class _Crossing:
    link: Link
    peer: int
    width: int
    dtype: DType

    def tracked_zero(self) -> Tensor:
        """Both sides must meet in backward, even where all that came before is frozen."""
        zero = self.link.backend.zeros((), wide(self.dtype))
        recording = current()
        return Tensor(zero, None if recording is None else Slot(zero, recording.token))

    def send(self, x: Residual) -> Tensor:
        if x.shape[2:] != (self.width,):
            raise InputError(
                f"a cut takes a stream of the config's width, {self.width}, not of shape {x.shape}"
            )
        with region("cut"):
            self.link.exchange(sends=[(x.value.data, self.peer)])
            zero = self.tracked_zero()
            return record(_Sent(self.link, self.peer), [x.value, zero], zero.data)

    def receive(self, after: Tensor, tokens: Tokens) -> Residual:
        """It is tracked if `after` is, whose gradient is zero."""
        with region("cut"):
            total = self.link.backend.empty((*tokens.shape, self.width), wide(self.dtype))
            self.link.exchange(receives=[(total, self.peer)])
            return Residual(tokens, record(_Received(self.link, self.peer), [after], total))


def _there_and_back(crossing: _Crossing, x: Residual, tokens: Tokens) -> Residual:
    return crossing.receive(crossing.send(x), tokens)


@dataclass
class _Sent:
    link: Link
    peer: int

    def backward(self, dsent: Slot, dx: Slot, dzero: Slot) -> None:
        gradient = self.link.backend.empty(dx.shape, dx.dtype)
        self.link.exchange(receives=[(gradient, self.peer)])
        dx.add(gradient)


@dataclass
class _Received:
    link: Link
    peer: int

    def backward(self, dx: Slot, dafter: Slot) -> None:
        self.link.exchange(sends=[(dx.take(), self.peer)])
        dafter.add(self.link.backend.zeros(dafter.shape, dafter.dtype))
