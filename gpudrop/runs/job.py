"""From settings to a job that is ready to train, or to a refusal. Nothing here writes a file."""

from collections.abc import Iterator
from pathlib import Path

import psutil
from msgspec.structs import replace

from gpudrop import checks
from gpudrop.backend.base import Backend
from gpudrop.backend.cuda.backend import CudaBackend
from gpudrop.backend.dtypes import DType, wide
from gpudrop.backend.select import select
from gpudrop.data.corpus import Corpus
from gpudrop.data.order import Shuffled, in_order
from gpudrop.data.text import python_manual
from gpudrop.data.tokenizer import ByteTokenizer
from gpudrop.dropout.stream import Dropout
from gpudrop.errors import InputError
from gpudrop.model.batch import Batch
from gpudrop.model.config import PRESETS, DecoderConfig
from gpudrop.model.decoder import Decoder
from gpudrop.runs.settings import (
    DEFAULT_STEPS,
    DEFAULT_VAL_FRACTION,
    DEFAULT_VAL_TOKENS,
    DEFAULT_WARMUP,
    Settings,
)
from gpudrop.training.group import DEFAULT_LANES
from gpudrop.training.optimizers import AdamW
from gpudrop.training.schedule import CosineSchedule
from gpudrop.training.trainer import Trainer

_PRESET_ROWS = {"reference": 16, "bridge": 8, "tiny": 12}  # larger presets take one row at a time


class Job:
    """`settings` has every choice filled in, so that it makes the same job whatever the defaults become."""

    def __init__(self, asked: Settings) -> None:
        self.tokenizer = ByteTokenizer()
        self.config = _config(asked, self.tokenizer)
        self.backend = select(asked.device)
        dtype = self.backend.dtype(asked.dtype)
        _check_room(self.config, self.backend, dtype)

        self.training, self.validation, val_fraction = _splits(asked, self.tokenizer, self.config.context)
        self.batches = Shuffled(
            self.training,
            rows=asked.batch or _PRESET_ROWS.get(asked.model, 1),
            context=self.config.context,
            every=asked.every,
            seed=asked.seed,
        )
        steps = asked.epochs * self.batches.updates_an_epoch if asked.epochs else asked.steps or DEFAULT_STEPS
        warmup = min(DEFAULT_WARMUP, steps // 10) if asked.warmup is None else asked.warmup
        min_lr = asked.lr / 10 if asked.min_lr is None else asked.min_lr
        self.settings = replace(
            asked,
            data=tuple(map(_absolute, asked.data)),
            val=None if asked.val is None else _absolute(asked.val),
            val_fraction=val_fraction,
            context=self.config.context,
            batch=self.batches.shape[0],
            lanes=asked.lanes or min(asked.every, DEFAULT_LANES),
            steps=steps,
            epochs=None,
            min_lr=min_lr,
            warmup=warmup,
            device=self.backend.name,
            dtype=dtype.name,
        )
        self.schedule = CosineSchedule(warmup, steps, asked.lr, min_lr)

    def start(self) -> tuple[Decoder, Trainer]:
        """The model and its trainer, as they are before update 1."""
        settings = self.settings
        model = Decoder(self.config, seed=settings.seed, device=self.backend, dtype=settings.dtype)
        optimizer = AdamW(
            model.parameters(),
            settings.lr,
            betas=(settings.beta1, settings.beta2),
            weight_decay=settings.weight_decay,
            no_decay=[name for name in model.parameters() if name.endswith("_gain")],
        )
        return model, Trainer(
            model,
            optimizer,
            dropout=Dropout(settings.dropout, seed=settings.seed),
            schedule=self.schedule,
            clip=settings.clip or None,
            every=settings.every,
            lanes=settings.lanes,
            data=self.training.identity,
        )

    def group(self, step: int) -> Iterator[Batch]:
        """The microbatches of an update."""
        return map(self.batches.microbatch, self.batches.group(step))

    def validation_after(self, step: int) -> Iterator[Batch] | None:
        """The batches to evaluate after an update, if an evaluation is due."""
        every = self.settings.eval_every
        if self.validation is None or not every or (step % every and step != self.schedule.total):
            return None
        rows, context = self.batches.shape
        return in_order(self.validation, rows=rows, context=context)


def _config(settings: Settings, tokenizer: ByteTokenizer) -> DecoderConfig:
    changes = {} if settings.context is None else {"context": settings.context}
    preset = checks.one_of("--model", settings.model, PRESETS)
    return DecoderConfig.preset(preset, vocab_size=tokenizer.vocab_size, **changes)


def _check_room(config: DecoderConfig, backend: Backend, dtype: DType) -> None:
    """A lower bound: the master weights, their gradients, two moments, and any 16-bit copy."""
    narrow = 0 if dtype == wide(dtype) else dtype.itemsize
    needed = config.parameter_count * (4 * wide(dtype).itemsize + narrow)
    if isinstance(backend, CudaBackend):
        holder, room = f"the {backend.card.name}", backend.card.memory
    else:
        holder, room = "this machine", psutil.virtual_memory().total
    if needed > room:
        raise InputError(
            f"a model of {config.parameter_count:,} parameters needs {needed / 2**30:,.1f} GB for its weights, "
            f"gradients and moments alone, and {holder} has {room / 2**30:,.1f} GB; choose a smaller --model"
        )


def _splits(
    settings: Settings, tokenizer: ByteTokenizer, context: int
) -> tuple[Corpus, Corpus | None, float | None]:
    """The training tokens, the validation tokens, and the fraction that was held out."""
    whole = (
        Corpus.read(settings.data, tokenizer) if settings.data else Corpus.of([python_manual()], tokenizer)
    )
    training, validation, fraction = whole, None, settings.val_fraction
    if settings.val is not None:
        validation = Corpus.read([settings.val], tokenizer)
    elif fraction != 0:
        fraction = fraction or min(DEFAULT_VAL_FRACTION, DEFAULT_VAL_TOKENS / len(whole))
        training, validation = whole.split(int(len(whole) * (1 - fraction)))

    if training.targets < context:
        held_out = f" after {len(whole) - len(training):,} are held out" if fraction else ""
        raise InputError(
            f"the data is too short: it has {len(training):,} tokens to train on{held_out}, and one row takes "
            f"{context + 1:,}; give more text, or a smaller --context"
        )
    if validation is not None and validation.targets < 1:
        fix = "a larger --val-fraction, or 0 for none" if fraction else "a longer --val file"
        raise InputError(f"the validation split is too short to hold a target; give {fix}")
    return training, validation, fraction


def _absolute(path: str) -> str:
    return str(Path(path).absolute())
