"""Group relative policy optimization, with one update for each batch of samples and no reference.

    advantage = (reward - the group's mean) / (the group's deviation + 1e-4)
    loss      = -sum(advantage * log-probability) / (all the tokens that the update sampled)

That is cross-entropy with a weight on each token, so a sample with no advantage needs no forward.
"""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass

import msgspec
import numpy as np

from gpudrop.autograd.choices import maximum
from gpudrop.autograd.tensor import Tensor
from gpudrop.backend.dtypes import HostArray
from gpudrop.backend.ops import IGNORE
from gpudrop.data.corpus import Corpus
from gpudrop.data.packing import windows_of
from gpudrop.model.batch import Batch, with_columns
from gpudrop.model.decoding import Sampling
from gpudrop.model.generation import Ends, TextGenerator
from gpudrop.model.network import Network
from gpudrop.training.objective import Objective, Targets

_CACHED_TOKENS = 2**13  # that the rows of a decoding step may hold, if there are more than the fewest
_FEWEST_ROWS, _MOST_ROWS = 8, 64


@dataclass(frozen=True)
class GRPO(Objective):
    """The column `sampled` has the log-probability with which each target was drawn."""

    generations: int
    max_tokens: int
    decoding_rows: int
    temperature: float = 1.0
    figures = ("gap",)

    def largest(self, batch: Batch) -> Batch:
        return with_columns(batch, advantage=np.zeros(batch.shape), sampled=np.zeros(batch.shape))

    def loss(self, targets: Targets) -> Tensor:
        return targets.cross_entropy(targets["advantage"])

    def gap(self, targets: Targets) -> Tensor:
        """Between the sampler's log-probabilities and the trainer's."""
        difference = targets.log_probabilities - targets["sampled"]
        return maximum(difference, -difference).sum() / targets.count

    def generator(self, network: Network, ends: Ends) -> TextGenerator:
        sampling, context = Sampling(temperature=self.temperature), network.config.context
        return TextGenerator(
            network, sampling, ends, rows=self.decoding_rows, capacity=context, samples=self.generations
        )

    def _rehearse(self, network: Network) -> object:
        return self.generator(network, lambda ids: False).rehearse(network.config.context)


def decoding_rows(samples: int, context: int) -> int:
    """For an update of so many samples. They decide how products round, so memory has no say in them."""
    return min(samples, max(_CACHED_TOKENS // context, _FEWEST_ROWS), _MOST_ROWS)


class Sample(msgspec.Struct, frozen=True, kw_only=True):
    """An answer to the record on a `line` of a `source`. One that has not `ended` was cut short.

    Its `reward` is the sum of the functions' `rewards`, or None if they all left it out.
    """

    source: str
    line: int
    text: str
    reward: float | None
    advantage: float
    rewards: dict[str, float | None]
    ended: bool
    ids: list[int]
    log_probabilities: list[float]


def advantages(rewards: Sequence[float | None]) -> list[float]:
    """Of the answers to one prompt. One with no reward has none, and does not count."""
    given = [reward for reward in rewards if reward is not None]
    if len(set(given)) < 2:
        return [0.0] * len(rewards)
    mean, deviation = statistics.mean(given), statistics.stdev(given)
    return [0.0 if reward is None else (reward - mean) / (deviation + 1e-4) for reward in rewards]


def microbatches(answered: Sequence[tuple[HostArray, Sample]], rows: int, context: int) -> list[Batch]:
    """The samples that have an advantage, each after its prompt, packed by best fit."""
    useful = [(prompt, sample) for prompt, sample in answered if sample.advantage]
    if not useful:  # an update with no targets is counted, and skipped
        return [Batch([[0]], columns={"advantage": [[0]], "sampled": [[0]]})]
    # The trainer divides by the targets that it sees.
    share = sum(len(one.ids) for _, one in useful) / sum(len(one.ids) for _, one in answered)
    tokens: list[int] = []
    advantage, sampled, starts = [], [], []
    for prompt, sample in useful:
        starts.append(len(tokens))
        tokens += [*prompt, *sample.ids]
        advantage += [0.0] * len(prompt) + [share * sample.advantage] * len(sample.ids)
        sampled += [0.0] * len(prompt) + sample.log_probabilities
    columns = {"advantage": np.array(advantage), "sampled": np.array(sampled)}
    corpus = Corpus(np.array(tokens, np.uint32), np.array(starts, np.int64), columns["advantage"] != 0)

    windows, batches = windows_of(corpus, context), []
    for first in range(0, windows.count, rows):
        places = windows.places(range(windows.count)[first : first + rows], rows)
        batch, following = corpus.batch(places), (places + 1) % len(corpus)
        has_target = batch.targets != IGNORE
        batches.append(
            with_columns(batch, **{name: column[following] * has_target for name, column in columns.items()})
        )
    return batches
