"""Direct preference optimization: `loss = -log sigmoid(beta * (gain of the chosen - gain of the rejected))`.

An answer's gain is the sum of its log-probabilities, less that under the reference: the model as the run began. The
reference's sums are worked out once and kept with the run, so there is one model on the device.

A pair lies in one row, with the chosen answer's document, whose label is even, just before the rejected one's.
"""

import hashlib
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import load, save

from gpudrop.autograd.activations import log_sigmoid
from gpudrop.autograd.documents import document_sums
from gpudrop.autograd.tensor import Tensor
from gpudrop.backend.dtypes import HostArray
from gpudrop.backend.ops import IGNORE
from gpudrop.base.disk import write_whole
from gpudrop.base.errors import InputError
from gpudrop.data.corpus import Corpus
from gpudrop.data.read.files import Progress, unwatched
from gpudrop.model.batch import Batch, with_columns
from gpudrop.training.feed import Feed
from gpudrop.training.objective import Objective, Targets
from gpudrop.training.passes import Evaluation

REFERENCE = "reference.safetensors"


@dataclass(frozen=True)
class DPO(Objective):
    """The column `pair` is 1 at each chosen document's last token, and `reference` has the reference's lead there."""

    beta: float
    sft_weight: float
    figures = ("accuracy", "margin")

    def count(self, batch: Batch) -> int:
        return int(batch.columns["pair"].sum())

    def largest(self, batch: Batch) -> Batch:
        return with_columns(batch, **dict.fromkeys(("pair", "reference", "chosen"), np.ones(batch.shape)))

    def loss(self, targets: Targets) -> Tensor:
        loss = _mean(-log_sigmoid(self._margins(targets)), targets)
        if self.sft_weight:
            loss += self.sft_weight * targets.cross_entropy(targets["chosen"])
        return loss

    def accuracy(self, targets: Targets) -> Tensor:
        return _mean(self._margins(targets) > 0, targets)

    def margin(self, targets: Targets) -> Tensor:
        return _mean(self._margins(targets), targets)

    def _margins(self, targets: Targets) -> Tensor:
        sums = document_sums(targets.log_probabilities, targets.tokens)
        return self.beta * (sums[:, :-1] - sums[:, 1:] - targets["reference"][:, :-1])


def _mean(values: Tensor, targets: Targets) -> Tensor:
    return (values * targets["pair"][:, :-1]).sum() / targets.count


class Pairs(Feed):
    """It has the reference's two sums for each pair: first those to train on, and then those that are held out."""

    _sums: HostArray | None = None

    def group(self, step: int) -> Iterator[Batch]:
        return _with_reference(super().group(step), self._reference())

    def _evaluations(self) -> Iterator[Evaluation | None]:
        first = len(self.splits.training.starts)
        for corpus in self.splits.validations():
            if corpus.targets:
                yield self.trainer.evaluate(
                    _with_reference(self._in_order(corpus), self._reference()[first:])
                )
            else:
                yield None
            first += len(corpus.starts)

    def recall(self, folder: Path, *, must: bool) -> None:
        with suppress(OSError, SafetensorError, KeyError):
            stored = load((folder / REFERENCE).read_bytes())
            if np.array_equal(stored["seal"], self._seal(stored["sums"])):
                self._sums = stored["sums"]
                return
        if must:
            raise InputError(
                f"{folder / REFERENCE} is gone, damaged or for other pairs, and DPO cannot go on without it"
            )

    def keep_in(self, folder: Path, progress: Progress) -> None:
        sums = self._reference(progress)
        write_whole(folder / REFERENCE, save({"sums": sums, "seal": self._seal(sums)}))

    @property
    def _corpora(self) -> list[Corpus]:
        return [corpus for corpus in (self.splits.training, *self.splits.validations()) if len(corpus)]

    def _reference(self, progress: Progress = unwatched) -> HostArray:
        """Unless it was recalled, it is first asked for before any update."""
        if self._sums is None:
            total, done, parts = sum(len(corpus.starts) for corpus in self._corpora), 0, []
            progress(0, total)
            for corpus in self._corpora:
                sums, found = np.zeros((len(corpus.starts), 2)), self.trainer.log_probabilities
                for batch, values in zip(self._in_order(corpus), found(self._in_order(corpus)), strict=True):
                    has_target = batch.targets != IGNORE
                    np.add.at(sums.reshape(-1), batch.documents[has_target], values[has_target])
                    done += int(_ends_chosen(batch).sum())
                    progress(done, total)
                parts.append(sums)
            self._sums = np.concatenate(parts)
        return self._sums

    def _seal(self, sums: HostArray) -> HostArray:
        pairs = "".join(corpus.identity for corpus in self._corpora)
        return np.frombuffer(hashlib.sha256(pairs.encode() + sums.tobytes()).digest(), np.uint8)


def _with_reference(given: Iterable[Batch], sums: HostArray) -> Iterator[Batch]:
    """The column `chosen` makes the mean over pairs of these batches one over their chosen answers' tokens."""
    batches = [(one, _ends_chosen(one), (one.targets != IGNORE) & (one.documents % 2 == 0)) for one in given]
    share = sum(pair.sum() for _, pair, _ in batches) / sum(chosen.sum() for _, _, chosen in batches)
    for batch, pair, chosen in batches:
        theirs = sums[batch.documents // 2]
        yield with_columns(
            batch, pair=pair, reference=pair * (theirs[..., 0] - theirs[..., 1]), chosen=chosen * share
        )


def _ends_chosen(batch: Batch) -> HostArray:
    labels = batch.documents
    return np.asarray((labels % 2 == 0) & (np.diff(labels, append=-1) == 1))
