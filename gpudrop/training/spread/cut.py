"""The two sides of a cut. The residual stream crosses as a pair of ops on each side's own tape.

`send` returns a zero that stands for what left: its backward receives the gradients. `receive` is its mirror.
"""

from dataclasses import dataclass

from gpudrop.autograd.masks import Draw
from gpudrop.autograd.recording import record, record_several
from gpudrop.autograd.slot import Slot
from gpudrop.autograd.tensor import Tensor
from gpudrop.backend.array import Array
from gpudrop.backend.dtypes import DType, wide
from gpudrop.backend.watch import region
from gpudrop.model.batch import BatchRecord
from gpudrop.model.config import DecoderConfig
from gpudrop.model.network import Network, Stream
from gpudrop.ranks.base import Link
from gpudrop.training.spread.shares import Share

NEAR, FAR = 0, 1


class Side(Network):
    def __init__(self, config: DecoderConfig, dtype: DType, share: Share, blocks: range, link: Link) -> None:
        super().__init__(config, link.backend, dtype, share.pieces)
        self._far_blocks, self._link = blocks, link

    def _send(self, stream: Stream, to: int) -> Tensor:
        with region("cut"):
            self._link.exchange(sends=[(part.data, to) for part in stream])
            return record(_Sent(self._link, to), stream, self.backend.zeros((), wide(self.dtype)))

    def _receive(self, after: Tensor, tokens: BatchRecord, layer: int, source: int) -> Stream:
        """The stream as it enters a layer. It is tracked if `after` is, whose gradient is zero."""
        shape = (*tokens.inputs.shape, self.config.width)
        with region("cut"):
            parts = [
                self.backend.empty(shape, dtype)
                for dtype in (wide(self.dtype), self.dtype)[: 1 + (layer > 0)]
            ]
            self._link.exchange(receives=[(part, source) for part in parts])
            return tuple(record_several(_Received(self._link, source), [after], parts))


class NearSide(Side):
    """The embedding, the head, and the blocks before and after the cut."""

    def through(
        self, layers: range, stream: Stream, tokens: BatchRecord, draw: Draw | None, cache: list[Array] | None
    ) -> Stream:
        first, end = self._far_blocks.start, self._far_blocks.stop
        sent = self._send(super().through(layers[:first], stream, tokens, draw, cache), FAR)
        return super().through(layers[end:], self._receive(sent, tokens, end, FAR), tokens, draw, cache)


class FarSide(Side):
    """Its loss is the zero that `send` returns, so a trainer runs it as it runs any decoder."""

    def hidden(
        self, tokens: BatchRecord, draw: Draw | None = None, cache: list[Array] | None = None
    ) -> Tensor:
        first = self._far_blocks.start
        stream = self._receive(self.weights.blocks[first].attention_gain, tokens, first, NEAR)
        return self._send(self.through(self._far_blocks, stream, tokens, draw, cache), NEAR)

    def loss(self, hidden: Tensor, tokens: BatchRecord) -> Tensor:
        return hidden


@dataclass
class _Sent:
    link: Link
    peer: int

    def backward(self, dsent: Slot, *dstream: Slot) -> None:
        gradients = [self.link.backend.empty(slot.shape, slot.dtype) for slot in dstream]
        self.link.exchange(receives=[(gradient, self.peer) for gradient in gradients])
        for slot, gradient in zip(dstream, gradients, strict=True):
            slot.add(gradient)


@dataclass
class _Received:
    link: Link
    peer: int

    def backward(self, *slots: Slot) -> None:
        *dstream, dafter = slots
        self.link.exchange(sends=[(slot.take(), self.peer) for slot in dstream])
        dafter.add(self.link.backend.zeros(dafter.shape, dafter.dtype))
