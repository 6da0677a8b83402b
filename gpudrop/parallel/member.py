"""One rank's part in training. All ranks make the same calls of theirs, in the same order."""

import itertools
from collections.abc import Callable, Sequence
from typing import TypeVar

from gpudrop.autograd.recording import recording_to
from gpudrop.backend.base import Backend
from gpudrop.backend.dtypes import HostArray
from gpudrop.dropout.stream import Dropout
from gpudrop.model.batch import Batch
from gpudrop.model.decoder import Decoder
from gpudrop.model.network import Network
from gpudrop.model.output import DecoderOutput
from gpudrop.parallel.cut import FAR, FarSide, near_side
from gpudrop.parallel.links import Ranks
from gpudrop.parallel.sharding import Exchange, Pool
from gpudrop.parallel.shares import joined, shares
from gpudrop.training.fingerprint import digest_of
from gpudrop.training.lanes import lane_starts
from gpudrop.training.objective import Objective
from gpudrop.training.passes import DecoderPasses, StepResult
from gpudrop.training.snapshot import Snapshot
from gpudrop.training.spec import JobSpec
from gpudrop.training.trainer import Trainer
from gpudrop.training.updater import Update, Updater, scheduled

Result = TypeVar("Result")


class Member:
    """Its trainer trains this rank's share alone, as flat pieces. Its weights start as zeros."""

    def __init__(self, ranks: Ranks, spec: JobSpec, backend: Backend, dropout: Dropout) -> None:
        self.ranks, self.spec = ranks, spec
        self.link = ranks.link(backend)
        self.shares = shares(spec.model, ranks.size, spec.cut, spec.kept_whole)
        dtype = backend.dtype(spec.dtype)
        cut = spec.cut
        if cut is None:
            network = Network(spec.model, backend, dtype, offload=spec.offload)
        elif ranks.rank == FAR:
            network = FarSide(spec, cut, self.link)
        else:
            network = near_side(spec, cut, self.link)
        self.model = Decoder.around(network)
        self._pieces = self.shares[ranks.rank].parameters(network.weights, dtype)
        part = spec.part(self._pieces, cut if ranks.rank == FAR else None)
        self._optimizer = part.optimizer
        exchange = None
        if cut is None:
            regions = [share.region(network.weights) for share in self.shares]
            starts = lane_starts(spec.microbatches, spec.lane_count)
            exchange = Exchange(ranks, self.link, part.optimizer.spans[0], regions, starts)
        team = Pool(ranks, spec, backend, exchange)
        parts = scheduled([part], spec.schedule)
        updater = Updater(
            self._pieces, parts, spec.microbatches, spec.lanes, spec.clip, team, spec.objective.figures
        )
        # With a cut, a microbatch meets the other side on its way, which a graph cannot do.
        self._passes = DecoderPasses(self.model, dropout, capture=cut is None, objective=spec.objective)
        self.trainer = Trainer.of(self._passes, updater, spec.recompute, spec.run, spec.data)

    def step(self, batch: Batch) -> StepResult:
        return self.trainer.step(batch)

    def epoch(self, batches: Sequence[Batch]) -> list[Update]:
        return self.trainer.epoch(batches)

    def close_pending(self) -> tuple[Update, ...]:
        return self.trainer.close_pending()

    def fingerprint(self) -> str:
        sums = self.ranks.meet("the fingerprint", self.trainer.updater.checksums.by_name())
        return digest_of(joined(self.spec.model.trained, sums).values())

    def summed_losses(
        self, batches: Sequence[Batch], objective: Objective | None = None
    ) -> list[tuple[list[float], int]]:
        """Of each batch in eval mode, as `Passes.summed_loss` gives them."""
        return self._in_turns(lambda batch: self._passes.summed_loss([batch], objective=objective), batches)

    def log_probabilities(self, batches: Sequence[Batch]) -> list[HostArray]:
        return self._in_turns(self._passes.log_probabilities, batches)

    def _in_turns(self, work: Callable[[Batch], Result], batches: Sequence[Batch]) -> list[Result]:
        """Ranks that have the whole model take turns. Of a cut's two sides, the near one has the results."""
        rank, turns = self.ranks.rank, self.ranks.size
        if self.spec.cut:
            rank, turns = 0, 1
        said = self.ranks.meet("an evaluation", [work(batch) for batch in batches[rank::turns]])
        return [
            result for turn in itertools.zip_longest(*said[:turns]) for result in turn if result is not None
        ]

    def forward_again(self, batch: Batch, dropout: Dropout) -> DecoderOutput:
        with recording_to(None):
            return self.model.forward_in(self.trainer.run, batch, dropout)

    # State moves a tensor at a time. `kind` names one of the optimizer's buffers, or with None the weights.

    def progress(self) -> Snapshot:
        """Its state with no tensors."""
        return self.trainer.state().with_tensors(lambda tensors: {})

    def take_progress(self, progress: Snapshot) -> None:
        self.trainer.load(progress)

    def piece(self, kind: str | None, name: str) -> HostArray | None:
        """This rank's part of a tensor, if it has one. A frozen weight is whole, and comes from one rank."""
        if name in self._pieces:
            if kind is None:
                return self._pieces[name].numpy()
            return self._optimizer.read(kind, name)
        weight = self.model.network.weights.get(name)
        if weight is not None and not weight.requires_grad and (self.spec.cut or self.ranks.rank == 0):
            return weight.numpy()
        return None

    def take_piece(self, kind: str | None, name: str, values: HostArray | None) -> None:
        if values is None:
            return
        if kind is not None:
            self._optimizer.write(kind, name, values)
        elif name in self._pieces:
            self._pieces[name].assign(values)
        elif name in self.model.network.weights:
            self.model.network.weights[name].assign(values)

    def share_weights(self) -> None:
        self.trainer.updater.team.share_weights()
