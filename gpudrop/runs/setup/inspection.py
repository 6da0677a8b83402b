"""What a run would learn from, told without training."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from logging.handlers import BufferingHandler
from typing import Any

from msgspec.structs import asdict

from gpudrop.backend.dry import DryBackend
from gpudrop.base import checks
from gpudrop.base.checks import AnyPath, Paths
from gpudrop.data.order import Shuffled
from gpudrop.data.read.files import Progress, unwatched
from gpudrop.data.summary import DataSummary, Preview, previews, summarize
from gpudrop.flags import DEFAULT_PREVIEWS
from gpudrop.model.code import as_code
from gpudrop.runs.setup.config_file import with_config
from gpudrop.runs.setup.fork import requested
from gpudrop.runs.setup.job import update_count
from gpudrop.runs.setup.source import ModelSource
from gpudrop.runs.setup.spec import job_spec
from gpudrop.runs.setup.splits import find_data, read_splits
from gpudrop.runs.setup.traps import warn_if_little_is_seen


class Inspection(DataSummary, frozen=True, kw_only=True):
    """`problem` is why `train` would refuse this data, if it would."""

    examples: list[Preview]
    warnings: list[str]
    problem: str | None


def inspect_data(
    data: Paths = (),
    *,
    config: AnyPath | None = None,
    examples: int = DEFAULT_PREVIEWS,
    reading: Progress | None = None,
    **settings: Any,
) -> Inspection:
    """The data of `train(data, **settings)`, with its first few `examples`. It needs no GPU and no model's weights.

    Warnings are returned and not logged. `reading` is told the bytes done and their total, if they have to be encoded.
    """
    count, progress = checks.whole("--examples", examples, least=0), reading or unwatched
    given = with_config(config, data=data, **settings)
    with _collected_warnings() as warnings:
        asked, fork = requested(given)
        files = find_data(asked, None, branch=bool(fork))
        source = ModelSource(
            asked, as_code(given.get("code")), files, fork.model(asked, files) if fork else None, progress
        )
        spec, tokenizer = job_spec(asked, source.architecture, DryBackend(None)), source.tokenizer
        context = spec.config.context
        splits = read_splits(asked, files, tokenizer, context, None, progress)
        trained = splits.whole.corpus if splits.problem else splits.training
        batches = Shuffled(trained, rows=spec.batch, context=context, every=spec.every, seed=asked.seed)
        warn_if_little_is_seen(asked, files, update_count(asked, batches, source.fine_tunes), batches)
    return Inspection(
        **asdict(summarize(splits.whole, splits.validation, batches.windows)),
        examples=previews(splits.whole, tokenizer, context, count),
        warnings=[record.getMessage() for record in warnings],
        problem=splits.problem,
    )


@contextmanager
def _collected_warnings() -> Iterator[list[logging.LogRecord]]:
    logger, collector = logging.getLogger("gpudrop"), BufferingHandler(capacity=2**31)
    before = logger.handlers, logger.propagate, logger.level
    logger.handlers, logger.propagate = [collector], False
    logger.setLevel(logging.WARNING)
    try:
        yield collector.buffer
    finally:
        logger.handlers, logger.propagate, level = before
        logger.setLevel(level)
