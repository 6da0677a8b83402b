"""Running a decoder's layers on one batch. It depends on shapes alone, so it runs in the arena, as a graph."""

from collections.abc import Callable
from typing import Any

import numpy as np

from gpudrop.autograd.masks import Draw
from gpudrop.autograd.recording import Recompute
from gpudrop.autograd.tape import Tape
from gpudrop.autograd.tensor import Tensor
from gpudrop.backend import ops
from gpudrop.backend.array import Array
from gpudrop.backend.dtypes import FLOAT64, UINT64, wide
from gpudrop.backend.watch import region
from gpudrop.dropout.stream import Dropout, Transaction
from gpudrop.model.batch import Batch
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

        def work(packed: Array, cursor: Array, weight: Array, count: Array) -> Array:
            whole = Draw(cursor, dropout.policy.mask(0), updater.flag, explicit)
            draws = network.architecture.draws(whole, dropout.policy, batch.inputs.size)
            with region("forward"), Tape(recompute=recompute) as tape:
                tape.recording.backward_follows = True
                tape.recording.offloads_inputs = "inputs" in network.offload
                loss = network.forward(network.tokens(packed, shape, draws))[1]
            updater.accumulate(tape, loss, weight, count)
            updater.end_step()
            return loss.data

        with dropout.transaction(run=run) as words:
            cursor, record = np.array([words.position], UINT64), self._take_words(batch, words)
            if not updater.step_is_ours:  # every rank passes over every step's dropout words
                return lambda: StepResult(Tensor(updater.groups[0].loss_total), batch.count, (), record)
            with region("data"):
                inputs = [
                    network.pack(batch, training=True),
                    cursor,
                    *updater.step_inputs(batch.count, wide(network.dtype)),
                ]
            kind = "step", shape, explicit, recompute, updater.phase
            launch = self.programs.prepare(kind, work, inputs, updater.gradients)
        return lambda: StepResult(Tensor(launch()), batch.count, (), record)

    def _take_words(self, batch: Batch, words: Transaction) -> ForwardRecord | None:
        if not self.model.network.architecture.dropped_width(self.dropout.policy):
            return None
        record = ForwardRecord.of(self.model.network, batch, self.dropout.policy, words.position, words.run)
        words.take(record.words, self.model.network.dtype)
        return record

    def _count_in(self, batch: Any) -> int:
        network, shape = self.model.network, self.model.network.check(batch).shape

        def work(packed: Array, count: Array) -> None:
            ops.tally(network.forward(network.tokens(packed, shape))[1].data, count, self._total, self._flag)

        self.programs.prepare(
            ("evaluation", shape), work, [network.pack(batch), np.array([batch.count], FLOAT64)]
        )()
        return int(batch.count)
