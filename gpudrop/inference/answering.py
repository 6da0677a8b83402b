"""A stored model's answers to a file of prompts, and their rewards."""

import json
import statistics
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import msgspec

from gpudrop.backend.offload.parts import NO_PART, GivenOffload
from gpudrop.backend.select import select
from gpudrop.base import checks, disk
from gpudrop.base.checks import AnyPath, Paths, TemplateOptions, as_paths
from gpudrop.base.errors import InputError
from gpudrop.base.records import digest
from gpudrop.base.rng import check_word
from gpudrop.checkpoints.models import open_model
from gpudrop.checkpoints.stored import StoredModel
from gpudrop.data.questions import Question, read_questions
from gpudrop.data.read.files import Progress, unwatched
from gpudrop.data.read.records import ASKING
from gpudrop.data.read.sets import VALIDATION
from gpudrop.data.tokenize.vocabulary import templated
from gpudrop.flags import DEFAULT_ANSWER_TOKENS
from gpudrop.inference.answer_file import AnswerFile, Made
from gpudrop.inference.evaluation import finder_for
from gpudrop.inference.loading import Use, decoder_for, generating
from gpudrop.inference.sampling import Turns
from gpudrop.memory.budget import GB, Budget
from gpudrop.memory.footprint import of_inference
from gpudrop.model.architecture import Architecture
from gpudrop.model.code import GivenCode
from gpudrop.model.decoding import Sampling
from gpudrop.model.generation import Prompt, TextGenerator
from gpudrop.training.rewards import GivenReward, Rewards, Scores, total
from gpudrop.version import __version__

_MOST_ROWS, _OFFLOADED_ROWS = 64, 8
_CPU_ROOM = 2 * GB  # for the rows beyond the first
# The answers of each row in a batch. At a batch's end rows stand idle, which costs a CPU little.
_CPU_ROUNDS, _CARD_ROUNDS = 4, 32


@dataclass(frozen=True)
class Answers:
    """The `records`, each with its `generated` text and any `reward`. `cut_short` counts those that did not end.

    `rewards` has each function's mean over the answers that it scored, and `reward` the mean of their sums.
    """

    records: list[dict[str, Any]]
    tokens: int
    cut_short: int
    reward: float | None
    rewards: Scores


def generate(
    model: AnyPath,
    data: Paths,
    *,
    out: AnyPath | None = None,
    reward: GivenReward | None = None,
    max_tokens: int = DEFAULT_ANSWER_TOKENS,
    rows: int | None = None,
    temperature: float | None = None,
    top_k: int | None = None,
    top_p: float | None = None,
    min_p: float | None = None,
    repetition_penalty: float | None = None,
    seed: int = 0,
    text_field: str | None = None,
    prompt_field: str | None = None,
    completion_field: str | None = None,
    ignore: str | Sequence[str] | None = None,
    encoding: str | None = None,
    chat_template: AnyPath | None = None,
    template_option: TemplateOptions | None = None,
    device: str = "auto",
    dtype: str | None = None,
    code: GivenCode | None = None,
    base: AnyPath | None = None,
    quantize: str | None = None,
    offload: GivenOffload = "auto",
    host_memory: str | int | None = None,
    progress: Progress | None = None,
) -> Answers:
    """Answer each record of some data, `rows` of them at a time. Each is added to `out` once those before it are.

    After a stop, the same call goes on from the last whole batch.
    A setting for sampling that is None is the model's own, if it has one. `progress` gets the answers done.
    """
    most, seed = checks.whole("max_tokens", max_tokens), check_word("seed", seed)
    if rows is not None:
        rows = checks.whole("rows", rows, most=2**12)
    file = None if out is None else AnswerFile(Path(out))
    stored = open_model(model, base)
    architecture = stored.architecture(code, quantize).for_inference(stored.full_context)
    tokenizer = templated(stored.tokenizer(), chat_template, template_option)
    sampling = (tokenizer.conventions.sampling or Sampling()).under(
        temperature=temperature, top_k=top_k, top_p=top_p, min_p=min_p, repetition_penalty=repetition_penalty
    )
    finder = finder_for(stored, text_field, prompt_field, completion_field, ignore, encoding, ASKING)
    files = finder.find(as_paths(data), VALIDATION)
    finder.check_used(files)
    questions = read_questions(files, tokenizer)
    longest = _longest(questions, architecture.config.context)
    rewards = None if reward is None else Rewards(reward, questions)

    capacity = min(longest + most - 1, architecture.config.context)
    use = partial(generating, sampling, longest, capacity)
    rows = min(rows or _rows_for(use, stored, architecture, device, dtype), len(questions))
    prompts = [Prompt(one.ids, most, number) for number, one in enumerate(questions)]
    turns, backend = Turns(tokenizer), select(device)
    records, scores, tokens, cut_short = [], list[Scores](), 0, 0
    with ExitStack() as stack:
        if file is not None:  # one that cannot be written says so before the model is loaded
            model_is = [stored.reference.identity, architecture.facts, stored.dtype_on(backend, dtype)]
            asked = [digest(one.ids.tolist()) for one in prompts]
            job = [
                __version__,
                backend.description,
                model_is,
                tokenizer.description,
                asked,
                sampling,
                most,
                seed,
                rows,
            ]
            stack.enter_context(file.writing(digest(msgspec.to_builtins(job))))
        network = decoder_for(
            use(rows=rows), stored, architecture, device, dtype, offload, host_memory
        ).network
        generator = partial(
            TextGenerator, network, sampling, turns.is_over, rows=rows, capacity=capacity, narrows=True
        )
        each = rows * (_CPU_ROUNDS if backend.card is None else _CARD_ROUNDS)
        answers = _in_order(generator, prompts, seed, each, file, progress or unwatched)
        for question, (ids, ended) in zip(questions, answers, strict=True):
            text = turns.text(ids)
            record = question.record | {"generated": text}
            if rewards is not None:
                scores += rewards.of(question, [text], [ids])
                record["reward"] = total(scores[-1])
            if file is not None:
                line = json.dumps(record, ensure_ascii=False, default=str)
                disk.append(file.path, line.encode(errors="backslashreplace") + b"\n")
            records.append(record)
            tokens, cut_short = tokens + len(ids), cut_short + (not ended)
    means = {name: _mean(one[name] for one in scores) for name in next(iter(scores), ())}
    return Answers(records, tokens, cut_short, _mean(map(total, scores)), means)


def _longest(questions: Sequence[Question], context: int) -> int:
    if not questions:
        raise InputError("the data has no prompts")
    for question in questions:
        if len(question.ids) > context:
            raise InputError(
                f"{question.place}: the prompt has {len(question.ids):,} tokens, and the model's context is {context:,}"
            )
    return max(len(question.ids) for question in questions)


def _rows_for(
    use: Callable[..., Use], stored: StoredModel, model: Architecture, device: str, dtype: str | None
) -> int:
    """As many as fit. They decide how products round, so they follow from a card's total memory, never its free."""
    backend = select(device)

    def peak(rows: int) -> int:
        return of_inference(
            model, backend.card, stored.dtype_on(backend, dtype), use(rows=rows), NO_PART
        ).peak

    least = peak(1)
    room = least + _CPU_ROOM if backend.card is None else Budget.of(backend.card).total
    if least > room:
        # The weights must cross for each step, so it is best shared, and the cache may follow them.
        return _OFFLOADED_ROWS
    rows = _MOST_ROWS
    while rows > 1 and peak(rows) > room:
        rows //= 2
    return rows


def _in_order(
    generator: Callable[[], TextGenerator],
    prompts: Sequence[Prompt],
    seed: int,
    each: int,
    file: AnswerFile | None,
    progress: Progress,
) -> Iterator[Made]:
    """An answer's rounding may depend on the others. So `each` so many begin anew, and a later call can begin there."""
    progress(0, len(prompts))
    for first in range(0, len(prompts), each):
        if file is not None and first in file.batches:
            yield from file.batches[first]
            progress(first + len(file.batches[first]), len(prompts))
            continue
        made, given = dict[int, Made](), first
        for answer in generator().answers(prompts[first : first + each], seed):
            made[answer.prompt.number] = answer.ids, answer.ended
            while given in made:
                yield made[given]
                given += 1
            progress(first + len(made), len(prompts))
        if file is not None:
            file.note(first, [made[number] for number in sorted(made)])


def _mean(scores: Iterable[float | None]) -> float | None:
    given = [score for score in scores if score is not None]
    return statistics.fmean(given) if given else None
