"""From a run's settings to the description of its job, before any fitting."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial

from gpudrop.autograd.parameter import Parameter
from gpudrop.backend.base import Backend
from gpudrop.base.checks import as_level
from gpudrop.base.errors import InputError
from gpudrop.dropout.policy import Policy
from gpudrop.flags import (
    DEFAULT_LORA_LR,
    DEFAULT_LR,
    DEFAULT_MOMENTUM,
    DEFAULT_MUON_LR,
    DEFAULT_TUNING_LR,
    Settings,
)
from gpudrop.model.architecture import Architecture
from gpudrop.model.config import PRESETS
from gpudrop.optim.muon import Muon
from gpudrop.optim.optimizers import AdamW
from gpudrop.training.spec import JobSpec

_PRESET_ROWS = {"reference": 16, "bridge": 8, "tiny": 12}  # larger presets take one row at a time


def job_spec(settings: Settings, model: Architecture, backend: Backend) -> JobSpec:
    """The schedule is left out, as it depends on the data."""
    batch, every = _shape(settings, model.config.context)
    vectors = frozenset(name for name, weight in model.weights.items() if weight.role == "vector")
    return JobSpec(
        model=model,
        card=backend.card,
        dtype=backend.dtype(settings.dtype).name,
        optimizer=_MakeOptimizer(
            peak_rate(settings, model),
            (settings.beta1, settings.beta2),
            settings.weight_decay,
            vectors,
            muon_momentum(settings),
        ),
        uses_muon=settings.optimizer == "muon",
        dropout=Policy.of(
            settings.dropout, settings.seed, settings.attention_dropout, settings.embedding_dropout
        ),
        clip=settings.clip,
        batch=batch,
        every=every,
        lanes=settings.lanes,
        recompute=as_level("--recompute", settings.recompute or "none"),
    )


def peak_rate(settings: Settings, model: Architecture) -> float:
    tuning = DEFAULT_TUNING_LR if model.adapter is None else DEFAULT_LORA_LR
    # Muon's step has a spectral norm that grows with the root of the width.
    new = (
        DEFAULT_MUON_LR * math.sqrt(128 / model.config.width) if settings.optimizer == "muon" else DEFAULT_LR
    )
    return settings.lr or (new if settings.model in PRESETS else tuning)


def muon_momentum(settings: Settings) -> float | None:
    """None for AdamW."""
    return (
        DEFAULT_MOMENTUM if settings.momentum is None and settings.optimizer == "muon" else settings.momentum
    )


def schedule_name(settings: Settings) -> str:
    return settings.schedule or ("linear" if settings.optimizer == "muon" else "cosine")


@dataclass(frozen=True)
class _MakeOptimizer:
    """Unlike a closure it compares by value, which lets the planner remember its answers."""

    lr: float
    betas: tuple[float, float]
    weight_decay: float
    no_decay: frozenset[str]
    momentum: float | None  # Muon's

    def __call__(self, parameters: Mapping[str, Parameter]) -> AdamW:
        spared = self.no_decay & parameters.keys()
        kind = AdamW if self.momentum is None else partial(Muon, momentum=self.momentum)
        return kind(parameters, self.lr, betas=self.betas, weight_decay=self.weight_decay, no_decay=spared)


def _shape(settings: Settings, context: int) -> tuple[int, int]:
    """The rows of a microbatch and the microbatches of an update, before any fitting."""
    tokens = settings.tokens_per_update
    if tokens is None:
        return settings.batch or _PRESET_ROWS.get(settings.model, 1), settings.every
    microbatch = (settings.batch or 1) * context
    if tokens % microbatch:
        nearest = max(round(tokens / microbatch), 1) * microbatch
        raise InputError(
            f"--tokens-per-update must be a multiple of {microbatch:,}, the tokens of "
            f"{'a microbatch' if settings.batch else 'a row'}; the nearest is {nearest}"
        )
    return settings.batch or 1, tokens // microbatch
