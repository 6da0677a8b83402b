"""The loss of a stored model on some data."""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from statistics import fmean

from gpudrop.backend.offload.parts import GivenOffload
from gpudrop.backend.ops import IGNORE
from gpudrop.base import checks
from gpudrop.base.checks import AnyPath, Paths, TemplateOptions, as_paths
from gpudrop.base.errors import InputError
from gpudrop.checkpoints.models import open_model
from gpudrop.checkpoints.stored import StoredModel
from gpudrop.data.corpus import Corpus
from gpudrop.data.order import in_order
from gpudrop.data.read.files import Progress, unwatched
from gpudrop.data.read.finding import Finder
from gpudrop.data.read.records import Fields
from gpudrop.data.read.sets import VALIDATION
from gpudrop.data.splits import context_for, in_sources, shares_of, within
from gpudrop.data.store import prepare
from gpudrop.data.tokenize.vocabulary import templated
from gpudrop.flags import check_setting
from gpudrop.inference.loading import decoder_for, evaluating
from gpudrop.model.batch import Batch
from gpudrop.model.code import GivenCode
from gpudrop.training.objective import CROSS_ENTROPY
from gpudrop.training.passes import Evaluation, evaluate


@dataclasses.dataclass(frozen=True)
class Score:
    """`loss` is the mean over `targets` tokens, in nats. There is no `bits_per_byte` without a tokenizer.

    Of a mix's own validation split, it is the mean of the losses `by_source`, weighted by their shares.
    """

    loss: float
    perplexity: float
    bits_per_byte: float | None
    targets: int
    by_source: tuple[float | None, ...] = ()


def score(
    model: AnyPath,
    data: Paths = (),
    *,
    text_field: str | None = None,
    prompt_field: str | None = None,
    completion_field: str | None = None,
    ignore: str | Sequence[str] | None = None,
    objective: str | None = None,
    encoding: str | None = None,
    chat_template: AnyPath | None = None,
    template_option: TemplateOptions | None = None,
    context: int | None = None,
    device: str = "auto",
    dtype: str | None = None,
    progress: Progress | None = None,
    reading: Progress | None = None,
    code: GivenCode | None = None,
    base: AnyPath | None = None,
    quantize: str | None = None,
    offload: GivenOffload = "auto",
    host_memory: str | int | None = None,
) -> Score:
    """The cross-entropy over every target of some data, or with none of the run's validation split.

    `progress` is told the targets done and their total, before each batch. Before that, `reading` is told the same
    of the data's bytes, if it has to be encoded.
    """
    stored = open_model(model, base)
    architecture, tokenizer, length = (
        stored.architecture(code, quantize),
        templated(stored.tokenizer(), chat_template, template_option),
        stored.usual_context,
    )
    if objective is not None:
        checks.one_of("--objective", objective, ["sft"])
    elif stored.run is None or stored.run.record.recipe.objective.kind != "dpo":
        objective = "sft"
    if context is not None:
        length = checks.whole("--context", context, most=2**20)
    finder = finder_for(stored, text_field, prompt_field, completion_field, ignore, encoding, objective)
    files = finder.find(as_paths(data), VALIDATION)
    finder.check_used(files)
    corpus: Corpus | None
    if files and context is None:
        corpus = prepare(files, tokenizer, None, reading or unwatched).corpus
        length = context_for([corpus], length, stored.most_context)
        corpus = within(corpus, length)
    elif files:
        corpus = prepare(files, tokenizer, length, reading or unwatched).corpus
    elif chat_template or template_option:
        raise InputError(
            "a run's validation split is stored as tokens; name the DATA to render with another template"
        )
    elif stored.holds_out_prompts:
        raise InputError(
            f"{Path(model)} was trained by GRPO, which holds out only prompts, so it has no validation loss; "
            "name the DATA to evaluate, or score its answers with `gpudrop generate --reward`"
        )
    else:
        corpus = stored.validation()
    if corpus is None:
        raise InputError(f"{Path(model)} has no validation split; name the text files to evaluate")
    corpus = corpus.without_rejected()
    if not corpus.targets:
        raise InputError("the data is too short to evaluate, which takes at least two tokens")
    # The run's own microbatch is known to fit, and gives the bits of its journal.
    if stored.run is not None and context is None and length == stored.config.context:
        rows = stored.run.record.recipe.batching.batch
    else:
        rows, length = 1, min(length, len(corpus))
    decoder = decoder_for(
        evaluating(rows, length),
        stored,
        architecture.for_inference(length),
        device,
        dtype,
        offload,
        host_memory,
    )
    parts, shares = [corpus], [1.0]
    if stored.run is not None and not files:
        recipe = stored.run.record.recipe.data
        parts = in_sources(corpus, [held for _, held in recipe.by_source or ()])
        if recipe.mix and len(parts) > 1:
            shares = list(map(float, shares_of(recipe.mix)))
    scored = {number: part for number, part in enumerate(parts) if part.targets}
    done, total, predicted = 0, sum(part.targets for part in parts), dict.fromkeys(scored, 0)

    def batches(number: int) -> Iterator[Batch]:
        nonlocal done
        for batch in in_order(parts[number], rows=rows, context=length):
            (progress or unwatched)(done, total)
            yield batch
            done += batch.count
            predicted[number] += int(tokenizer.byte_counts[batch.targets[batch.targets != IGNORE]].sum())

    losses = {number: evaluate(decoder, batches(number), objective=CROSS_ENTROPY).loss for number in scored}
    weights = [shares[number] for number in scored]
    result = Evaluation(fmean(losses.values(), weights), done)
    # The size of a target.
    size = fmean([predicted[number] / part.targets for number, part in scored.items()], weights)
    by_source = tuple(map(losses.get, range(len(parts)))) if len(parts) > 1 else ()
    return Score(
        result.loss, result.perplexity, result.loss / math.log(2) / size if size else None, done, by_source
    )


def finder_for(
    stored: StoredModel,
    text: str | None,
    prompt: str | None,
    completion: str | None,
    ignore: str | Sequence[str] | None,
    encoding: str | None,
    objective: str | None,
) -> Finder:
    """Data is read as the model's run read its own, but for what is given."""
    is_named, fields = bool(text or prompt or completion), Fields()
    if stored.run is not None:
        fields = stored.run.record.recipe.fields
    if is_named:
        fields = fields._replace(text=text, prompt=prompt, completion=completion)
    if ignore is not None:
        fields = fields._replace(ignore=tuple(check_setting("ignore", ignore) or ()))
    if objective is not None:
        fields = fields._replace(objective=objective)
    return Finder(fields, encoding, insist=is_named)
