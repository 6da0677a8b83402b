"""Running a decoder's layers on one batch. It depends on shapes alone, so it runs in the arena, as a graph."""

from collections.abc import Callable
from typing import Any

import numpy as np

from gpudrop.autograd.tape import Tape
from gpudrop.autograd.tensor import Tensor
from gpudrop.backend import ops
from gpudrop.backend.array import Array
from gpudrop.backend.dtypes import FLOAT64, wide
from gpudrop.backend.watch import region
from gpudrop.base.checks import Recompute
from gpudrop.dropout.stream import Dropout, Mode
from gpudrop.model.decoder import Decoder
from gpudrop.model.replay import ForwardRecord
from gpudrop.training.passes.eager import Passes, StepResult
from gpudrop.training.updater import Updater


class DecoderPasses(Passes):
    model: Decoder

    def __init__(self, model: Decoder, dropout: Dropout, *, capture: bool) -> None:
        super().__init__(model, dropout, capture=capture, network=model.network)

    def begin_step(
        self, batch: Any, updater: Updater, run: str, recompute: Recompute
    ) -> Callable[[], StepResult]:
        """The returned call uploads the inputs and runs `work`, or the graph that was made of it."""
        network, dropout = self.model.network, self.dropout
        shape, explicit = network.check(batch).shape, dropout.form == "explicit"
        demand = network.architecture.demand(dropout.policy, shape)
        # Within the step, each phase of the lanes would need a whole graph of its own. So they come after it,
        # but for gradients on the host, which only a program sends ahead.
        ends_within = any(gradient.on_host for gradient in updater.gradients)

        def work(packed: Array, cursors: Array, weight: Array, count: Array) -> Array:
            draws = demand.draws(cursors, updater.flag, explicit=explicit)
            with region("forward"), Tape(recompute=recompute) as tape:
                tape.recording.backward_follows = True
                tape.recording.offloads_inputs = "inputs" in network.offload
                loss = network.forward(network.tokens(packed, shape, draws))[1]
            updater.accumulate(tape, loss, weight, count)
            if ends_within:
                updater.end_step()
            return loss.data

        with dropout.transaction(run=run) as words:
            start = words.position
            record = ForwardRecord.of(network, batch, dropout, start, run) if demand.words else None
            words.take(demand.words, demand.storable, network.dtype)
            if not updater.step_is_ours:  # every rank passes over every step's dropout words
                return lambda: StepResult(Tensor(updater.groups[0].loss_total), batch.count, (), record)
            with region("data"):
                inputs = [
                    network.pack(batch, training=True),
                    demand.cursors(start, dropout.update),
                    *updater.step_inputs(batch.count, wide(network.dtype)),
                ]
            kind = "step", shape, explicit, recompute, updater.phase if ends_within else None
            launch = self.programs.prepare(kind, work, inputs, updater.gradients)

        def finish() -> StepResult:
            loss = launch()
            if not ends_within:
                updater.end_step()
            return StepResult(Tensor(loss), batch.count, (), record)

        return finish

    def _count_in(self, batch: Any, mode: Mode) -> int:
        if mode == "train":
            return super()._count_in(batch, mode)
        network, shape = self.model.network, self.model.network.check(batch).shape

        def work(packed: Array, count: Array) -> None:
            ops.tally(network.forward(network.tokens(packed, shape))[1].data, count, self._total, self._flag)

        self.programs.prepare(
            ("evaluation", shape), work, [network.pack(batch), np.array([batch.count], FLOAT64)]
        )()
        return int(batch.count)
