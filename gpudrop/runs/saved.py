"""Using a model on disk: loading it, scoring text with it, and sampling from it."""

import logging
import math
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from gpudrop.data.corpus import Corpus
from gpudrop.data.order import in_order
from gpudrop.data.tokenizer import ByteTokenizer
from gpudrop.errors import InputError
from gpudrop.model.batch import Batch
from gpudrop.model.decoder import Decoder
from gpudrop.runs.folder import SNAPSHOTS, Run, find_run, read_validation
from gpudrop.runs.settings import AnyPath, Paths, as_paths
from gpudrop.runs.shell import command_line
from gpudrop.runs.snapshot_files import damage
from gpudrop.runs.snapshots import Snapshots
from gpudrop.training.passes import evaluate

_log = logging.getLogger(__name__)


class Score(NamedTuple):
    """`loss` is the mean over `targets` tokens, in nats."""

    loss: float
    perplexity: float
    bits_per_byte: float
    targets: int


def load(model: AnyPath, *, device: str = "auto", dtype: str | None = None) -> Decoder:
    """The decoder of a run's newest whole snapshot, of one snapshot, or of a folder that `Decoder.save` wrote."""
    return Decoder.load(_locate(Path(model))[0], device=device, dtype=dtype)


def score(
    model: AnyPath,
    data: Paths = (),
    *,
    device: str = "auto",
    dtype: str | None = None,
    progress: Callable[[int, int], None] = lambda done, total: None,
) -> Score:
    """The loss over every target of some text files, or with none of the run's validation split.

    `progress` is told the targets done and their total, before each batch.
    """
    decoder, tokenizer, run = _open(model, device, dtype)
    if paths := as_paths(data):
        corpus = Corpus.read(paths, tokenizer)
    elif run is not None and (validation := read_validation(run)) is not None:
        corpus = validation
    else:
        raise InputError(f"{Path(model)} has no validation split; name the text files to evaluate")
    if not corpus.targets:
        raise InputError("the data is too short to hold a target, which takes two tokens")
    # The run's own batch is known to fit, and gives the bits of its journal.
    rows = (run and run.record.settings.batch) or 1

    def batches() -> Iterator[Batch]:
        done = 0
        for batch in in_order(corpus, rows=rows, context=decoder.config.context):
            progress(done, corpus.targets)
            yield batch
            done += batch.count

    result = evaluate(decoder, batches())
    predicted = tokenizer.byte_count(corpus.tokens) - tokenizer.byte_count(corpus.tokens[corpus.starts])
    bits = result.loss * result.targets / math.log(2)
    return Score(result.loss, result.perplexity, bits / predicted, result.targets)


def sample(
    model: AnyPath,
    prompt: str = "",
    *,
    max_tokens: int,
    temperature: float = 1.0,
    top_k: int | None = None,
    top_p: float | None = None,
    seed: int = 0,
    device: str = "auto",
    dtype: str | None = None,
) -> Iterator[str]:
    """The text that follows a prompt, in pieces as it is made. An empty prompt stands for a new line."""
    decoder, tokenizer, _ = _open(model, device, dtype)
    ids = decoder.generate(
        tokenizer.encode(prompt or "\n"),
        max_tokens=max_tokens,
        temperature=temperature,
        top_k=top_k,
        top_p=top_p,
        seed=seed,
    )
    return tokenizer.decode(ids)


def _locate(model: Path) -> tuple[Path, Run | None]:
    """The folder that holds a model's weights, and its run if it has one."""
    if not os.path.isdir(model):
        raise InputError(f"{model} is not a folder; give the folder of a run or of a saved model")
    if (run := find_run(model)) is not None:
        return _newest(run), run
    above = model.resolve().parent
    run = find_run(above.parent) if above.name == SNAPSHOTS else None
    if run is not None and model.resolve().name.isdigit() and (cause := damage(model)):
        raise InputError(f"the snapshot {model} is damaged: {cause}")
    return model, run


def _newest(run: Run) -> Path:
    snapshots, steps = Snapshots(run), run.record.settings.steps or 0
    step = snapshots.newest()
    if step is None:
        raise InputError(
            f"{run.folder} has no whole snapshot; `{command_line('resume', run.folder)}` trains it anew"
        )
    if step < steps:
        _log.warning("%s is not finished: this is its model after update %d of %d", run.folder, step, steps)
    return snapshots.path(step)


def _open(model: AnyPath, device: str, dtype: str | None) -> tuple[Decoder, ByteTokenizer, Run | None]:
    folder, run = _locate(Path(model))
    decoder = Decoder.load(folder, device=device, dtype=dtype)
    tokenizer = ByteTokenizer() if run is None else run.record.tokenizer
    if decoder.config.vocab_size != tokenizer.vocab_size:
        raise InputError(
            f"{Path(model)} has no tokenizer for its {decoder.config.vocab_size:,} ids, so it cannot read text; "
            "use gpudrop.load and give it token ids"
        )
    return decoder, tokenizer, run
