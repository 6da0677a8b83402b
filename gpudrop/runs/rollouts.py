"""GRPO's feed: the model answers an update's prompts, and rewards score the answers. The run keeps both."""

import itertools
import os
import statistics
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import msgspec
import numpy as np

from gpudrop.backend.dtypes import HostArray
from gpudrop.base import disk
from gpudrop.base.errors import InputError
from gpudrop.base.phases import counting
from gpudrop.base.records import digest
from gpudrop.checkpoints.folder import SAMPLES
from gpudrop.data.corpus import Corpus
from gpudrop.data.order import Shuffled
from gpudrop.data.questions import Question, read_questions
from gpudrop.data.read.files import DataFile, Progress
from gpudrop.data.splits import Splits
from gpudrop.data.tokenize.tokenizer import Tokenizer
from gpudrop.flags import MOST_VALIDATION_PROMPTS
from gpudrop.inference.sampling import Turns
from gpudrop.model.batch import Batch
from gpudrop.model.code import Function, read_code
from gpudrop.model.decoding import Sampling
from gpudrop.model.generation import Answer, Prompt, TextGenerator
from gpudrop.model.network import Network
from gpudrop.training.feed import Feed, FeedError, Judge
from gpudrop.training.grpo import GRPO, Sample, advantages, microbatches
from gpudrop.training.passes import Evaluation
from gpudrop.training.rewards import EXACT, GivenReward, Rewards, Scores, total


@dataclass(frozen=True)
class Exam:
    """The record of each document that is trained on, those that validate (by source, in a mix), and their rewards.

    `hashes` are of what can change a reward while the tokens stay the same.
    """

    training: list[Question]
    held_out: list[list[Question]]
    rewards: Rewards
    hashes: dict[str, str]

    @classmethod
    def of(
        cls, given: GivenReward, splits: Splits, val: Sequence[DataFile], tokenizer: Tokenizer, context: int
    ) -> "Exam":
        whole, questions = splits.whole, read_questions(splits.whole.files, tokenizer)
        kept = np.searchsorted(whole.corpus.starts, splits.kept.in_whole(splits.training.starts))
        training = [questions[index] for index in kept]
        rest = np.setdiff1d(np.arange(len(questions)), kept)
        bounds = np.searchsorted(whole.corpus.starts[rest], splits.mix.ends[:-1] if splits.mix else [])
        others = [[questions[index] for index in some] for some in np.split(rest, bounds)]
        if val:
            others = [read_questions(val, tokenizer)]
        most = -(-MOST_VALIDATION_PROMPTS // len(others))
        held_out = [[one for one in some if len(one.ids) < context][:most] for some in others]
        files = digest([file.digest for file in (*whole.files, *val)])
        rewards = Rewards(given, [*training, *itertools.chain(*held_out)])
        return cls(training, held_out, rewards, {"reward": _hash_of(given), "records": files})

    def scores(self, question: Question, texts: Sequence[str], answers: Sequence[Answer]) -> list[Scores]:
        try:
            return self.rewards.of(question, texts, [answer.ids for answer in answers])
        except InputError as error:
            raise FeedError(str(error)) from error


def needed_reward(given: GivenReward | None, stored: str | None) -> GivenReward:
    """Of the name that a run has `stored`, only `exact` is ever used."""
    if given is not None:
        return given
    if stored == EXACT:
        return EXACT
    raise InputError(
        "GRPO needs its reward, and gpudrop runs no code unless it is given; give that with --reward"
    )


def _hash_of(given: GivenReward) -> str:
    if isinstance(given, str) and given == EXACT:
        return EXACT
    if isinstance(given, str | os.PathLike):
        return digest(read_code(os.fspath(given)).name_and_hash(())[1])
    functions = given if isinstance(given, Sequence) else [given]
    return digest([Function(function).name_and_hash(())[1] for function in functions if callable(function)])


class Rollouts(Feed):
    """With no `exam` it samples nothing, and gives what the run has kept. On several ranks, the first one samples."""

    judged_by = "reward"

    def __init__(
        self,
        batches: Shuffled,
        splits: Splits,
        trainer: Judge,
        *,
        objective: GRPO,
        network: Network,
        tokenizer: Tokenizer,
        seed: int,
        exam: Exam | None,
    ) -> None:
        super().__init__(batches, splits, trainer)
        self._objective, self._network, self._tokenizer = objective, network, tokenizer
        self._seed, self._exam, self._folder = seed, exam, Path()
        self.answered: list[tuple[HostArray, Sample]] = []  # the last update's, each with its prompt

    def group(self, step: int) -> Iterator[Batch]:
        corpus, path = self.splits.training, self._folder / SAMPLES / f"{step:08}.jsonl"
        rows = [row for index in self.batches.group(step) for row in self.batches.windows_of(index)]
        if self._exam is None:
            samples = self._kept(path, len(rows))
        else:
            samples = list(self._sampled(self._exam, step, rows))
            with disk.failing_to("write", path):
                disk.make_folder(path.parent)
            disk.write_whole(path, msgspec.json.Encoder().encode_lines(samples))
        prompts = [_prompt(corpus, row) for row in rows for _ in range(self._objective.generations)]
        self.answered = list(zip(prompts, samples, strict=True))
        yield from microbatches(self.answered, *self.batches.shape)

    def read_ahead(self, step: int) -> None:
        """Its answers need the weights that are being made."""

    def consumed(self, step: int) -> None:
        """That depends on the answers."""

    def figures(self) -> dict[str, float]:
        samples, size = [sample for _, sample in self.answered], self._objective.generations
        groups = [samples[first : first + size] for first in range(0, len(samples), size)]
        figures = {
            "reward": _mean(one.reward for one in samples),
            "length": _mean(len(one.ids) for one in samples),
            "cut_short": _mean(not one.ended for one in samples),
            "no_signal": _mean(not any(one.advantage for one in group) for group in groups),
        }
        if len(samples[0].rewards) > 1:
            for name in samples[0].rewards:
                figures[f"reward/{name}"] = _mean(one.rewards.get(name) for one in samples)
        return figures

    def _evaluations(self) -> Iterator[Evaluation | None]:
        if self._exam is not None:
            for questions in self._exam.held_out:
                yield self._evaluation(self._exam, questions)

    def _evaluation(self, exam: Exam, questions: Sequence[Question]) -> Evaluation | None:
        """The mean reward of the likeliest answers. Its negative stands as the loss, so that `@best` follows it."""
        rewards = list[float | None]()
        greedy = self.generator.choosing(Sampling(temperature=0.0))
        for question, answers in self._answers(greedy, questions, 0):
            rewards += map(total, exam.scores(question, [self._turns.text(answers[0].ids)], answers))
        if all(reward is None for reward in rewards):
            return None
        return Evaluation(-_mean(rewards), len(rewards), {"reward": _mean(rewards)})

    def recall(self, folder: Path, *, must: bool) -> None:
        self._folder = folder

    def keep_in(self, folder: Path, progress: Progress) -> None:
        self._folder = folder
        with disk.failing_to("clean", folder / SAMPLES):
            disk.sweep(folder / SAMPLES)

    @cached_property
    def _turns(self) -> Turns:
        return Turns(self._tokenizer)

    @cached_property
    def generator(self) -> TextGenerator:
        return self._objective.generator(self._network, self._turns.is_over)

    def _sampled(self, exam: Exam, step: int, rows: Sequence[int]) -> Iterator[Sample]:
        questions = [exam.training[row] for row in rows]
        for question, answers in self._answers(self.generator, questions, step << 32):
            texts = [self._turns.text(answer.ids) for answer in answers]
            scores = exam.scores(question, texts, answers)
            rewards = list(map(total, scores))
            for index, (answer, advantage) in enumerate(zip(answers, advantages(rewards), strict=True)):
                yield Sample(
                    source=question.file.path.name,
                    line=question.line,
                    text=texts[index],
                    reward=rewards[index],
                    advantage=advantage,
                    rewards=scores[index],
                    ended=answer.ended,
                    ids=answer.ids,
                    log_probabilities=answer.log_probabilities,
                )

    def _answers(
        self, generator: TextGenerator, questions: Sequence[Question], first_number: int
    ) -> Iterator[tuple[Question, list[Answer]]]:
        """An answer ends where its row does, as it must be trained on in one."""
        prompts = [
            Prompt(one.ids, min(self._objective.max_tokens, generator.capacity - len(one.ids)), number)
            for number, one in enumerate(questions, first_number)
        ]
        answers = sorted(
            counting("answer", generator.answers(prompts, self._seed)),
            key=lambda one: (one.prompt.number, one.sample),
        )
        for index, question in enumerate(questions):
            yield question, answers[index * generator.samples : (index + 1) * generator.samples]

    def _kept(self, path: Path, prompts: int) -> list[Sample]:
        try:
            with disk.failing_to("read the samples in", path):
                samples = msgspec.json.Decoder(Sample).decode_lines(path.read_bytes())
        except msgspec.DecodeError as error:
            raise InputError(f"{path} is damaged: {error}") from None
        ids = range(self._network.config.vocab_size)
        if len(samples) != prompts * self._objective.generations or not all(
            0 < len(one.ids) == len(one.log_probabilities) and min(one.ids) in ids and max(one.ids) in ids
            for one in samples
        ):
            raise InputError(f"{path} is damaged: it does not have the samples of that update")
        return samples


def _prompt(corpus: Corpus, document: int) -> HostArray:
    """Without the token that holds its answer's place."""
    first, end = corpus.bounds(document, 1)
    return corpus.tokens[first : end - 1]


def _mean(values: Iterable[float | None]) -> float:
    given = [value for value in values if value is not None]
    return statistics.fmean(given or [np.nan])
