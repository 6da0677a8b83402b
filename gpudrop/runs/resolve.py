"""From the flags of a new run to its recipe. Each default is chosen here, once."""

import logging
import math
from functools import cached_property
from typing import Any

from gpudrop.backend.base import Backend
from gpudrop.backend.select import select
from gpudrop.base.errors import InputError
from gpudrop.base.records import digest
from gpudrop.checkpoints.models import Bases
from gpudrop.data.corpus import Corpus
from gpudrop.data.order import Shuffled
from gpudrop.data.read.files import Progress, unwatched
from gpudrop.data.read.finding import Finder
from gpudrop.data.read.records import Fields
from gpudrop.data.splits import DataRecipe, Files, HeldOut, Split, Splits, is_there
from gpudrop.data.store import READING, prepare
from gpudrop.dropout.policy import DropoutRecipe
from gpudrop.flags import (
    DEFAULT_LORA_LR,
    DEFAULT_LR,
    DEFAULT_MOMENTUM,
    DEFAULT_MUON_LR,
    DEFAULT_MUON_WARMUP,
    DEFAULT_STEPS,
    DEFAULT_TUNING_EPOCHS,
    DEFAULT_TUNING_LR,
    DEFAULT_VAL_FRACTION,
    DEFAULT_VAL_TOKENS,
    DEFAULT_WARMUP,
    Settings,
)
from gpudrop.memory.fitting import choose_shape, is_hopeless
from gpudrop.memory.placement import Placement
from gpudrop.model.architecture import Architecture, ModelRecipe
from gpudrop.model.code import as_code
from gpudrop.model.config import PRESETS
from gpudrop.optim.recipe import OptimizerRecipe, ScheduleRecipe
from gpudrop.runs.branch import Branch
from gpudrop.runs.cautions import warn_if_little_is_seen, warn_of_fine_tuning, warn_of_leaks, warn_of_repeats
from gpudrop.runs.config_file import NOT_SETTINGS
from gpudrop.runs.job import Job, budget_of, over_ranks, placed
from gpudrop.runs.origin import FineTune, Inherited, Origin, Preset
from gpudrop.training.lanes import DEFAULT_LANES
from gpudrop.training.recipe import Batching, Parent, Recipe, job_spec
from gpudrop.training.spec import JobSpec

_PRESET_ROWS = {"reference": 16, "bridge": 8, "tiny": 12}  # larger presets take one row at a time

_log = logging.getLogger(__name__)


class Resolution:
    """Each part is worked out when it is first needed, so `plan` reads no data and `data` fits no memory.

    `given` are the keywords of `train`. When it is only `foreseeing`, data that is not there yet is passed over.
    """

    def __init__(
        self, given: dict[str, Any], progress: Progress = unwatched, *, foreseeing: bool = False
    ) -> None:
        flags = {name: value for name, value in given.items() if name not in NOT_SETTINGS}
        self.branch: Branch | None = None
        if given.get("from_run") is None:
            self.asked = Settings.of(**flags)
        else:
            self.branch = Branch.at(given["from_run"], names_data="data" in flags)
            self.asked = self.branch.settings(flags)
        asked, self._progress = self.asked, progress
        self.chooses_recompute = flags.get("recompute") is None  # so that a parent's may rise
        self._base_given = flags.get("base")

        # A branch may have its parent's fields, and data of another kind.
        fields = Fields(
            asked.text_field, asked.prompt_field, asked.completion_field, tuple(asked.ignore or ())
        )
        finder = Finder(fields, asked.encoding, insist=self.branch is None)
        if foreseeing:
            self.files = Files.of(finder.find_each(filter(is_there, asked.data)))
        else:
            self.files = Files.find(finder, asked.data, asked.val)

        code = as_code(given.get("code"))
        self.origin: Origin
        if self.branch is not None:
            self.origin = Inherited(asked, code, self.files, self.branch)
        elif asked.model in PRESETS:
            self.origin = Preset(asked, code, self.files, progress)
        else:
            self.origin = FineTune(asked, code, self.files)

    def job(self, ranks: int = 1) -> Job:
        """All of it, or a refusal."""
        asked, origin, backend = self.asked, self.origin, select(self.asked.device)
        if asked.lora and not origin.is_trained:
            raise InputError(
                f"--lora adapts a trained model, and {asked.model} is a preset; name one with --model"
            )
        self.placement(origin.foreseen(), backend, ranks).check()  # before any time goes into the data
        placement = self.placement(origin.architecture, backend, ranks)
        placement.check()
        problem = self.splits.problem(placement.spec.config.context)
        if problem:
            raise InputError(problem)

        batches, parent = self.batches(self.splits.training, placement.spec), None
        if self.branch is not None:
            parent = self.branch.parent(asked, self.splits, batches)
            batches = batches.starting(parent.start)
        recipe = self._recipe(placement.spec, batches, parent)
        self._warn(recipe, batches)

        identity = digest(recipe.facts())
        spec = recipe.spec(origin.architecture, backend.card, identity)
        settings = asked.filled(
            tokenizer=origin.tokenizer_name, tokens_per_update=None, epochs=None, lanes=None
        )
        if asked.val is not None:
            settings = settings.filled(val=self.files.val_location(asked.val))
        return Job(
            recipe=recipe,
            identity=identity,
            settings=settings,
            tokenizer=origin.tokenizer,
            splits=self.splits,
            batches=batches,
            backend=backend,
            placement=placed(spec, settings, ranks, may_rise=self.chooses_recompute),
            noted=self._noted(),
            base=origin.stored,
        )

    def spec(self, model: Architecture, backend: Backend) -> JobSpec:
        """Before any fitting."""
        asked = self.asked
        batch, every = asked.batch or _PRESET_ROWS.get(asked.model, 1), asked.every
        if asked.tokens_per_update is not None:
            batch, every = asked.batch or 1, self._microbatches(asked.tokens_per_update, model.config.context)
        batching = Batching(batch=batch, every=every, lanes=asked.lanes or DEFAULT_LANES)
        dtype, dropout = backend.dtype(asked.dtype).name, DropoutRecipe(**asked.within("dropout"))
        return job_spec(model, backend.card, dtype, self._optimizer, dropout.policy(asked.seed), batching)

    def placement(self, model: Architecture, backend: Backend, ranks: int) -> Placement:
        """The batch and the lanes define the bits, so they are chosen for one card, and by its total memory alone."""
        asked, spec = self.asked, self.spec(model, backend)
        if asked.tokens_per_update is not None:
            shared = over_ranks(spec, asked, ranks)
            if not is_hopeless(shared, budget_of(asked, shared)):  # or else there is no run to choose for
                spec = choose_shape(
                    spec,
                    budget_of(asked, spec),
                    batch=asked.batch is None,
                    lanes=asked.lanes is None,
                    may_offload=asked.resource_profile is None,
                )
        return placed(spec, asked, ranks, may_rise=self.chooses_recompute, may_adapt=self.origin.is_trained)

    @cached_property
    def splits(self) -> Splits:
        tokenizer, context = self.origin.tokenizer, self.origin.architecture.config.context
        whole, fraction = (
            prepare(self.files.data, tokenizer, context, self._progress),
            self.asked.val_fraction,
        )
        if self.asked.val is not None:
            splits = Splits(
                whole, whole.corpus, prepare(self.files.val, tokenizer, context, self._progress).corpus, None
            )
        elif fraction is None:
            splits = Splits.of(whole, min(DEFAULT_VAL_FRACTION, DEFAULT_VAL_TOKENS / len(whole.corpus)))
        else:
            splits = Splits.of(whole, fraction)
        if splits.problem(context) is None and self.files.data != self.files.val:
            warn_of_repeats(splits)
        return splits

    def batches(self, corpus: Corpus, spec: JobSpec) -> Shuffled:
        return Shuffled(
            corpus, rows=spec.batch, context=spec.config.context, every=spec.every, seed=self.asked.seed
        )

    def steps(self, batches: Shuffled) -> int:
        if self.asked.epochs:
            return batches.pace.last_update_of(self.asked.epochs)
        if self.asked.steps:
            return self.asked.steps
        if self.origin.is_trained:
            return min(DEFAULT_STEPS, batches.pace.last_update_of(DEFAULT_TUNING_EPOCHS))
        return DEFAULT_STEPS

    def _recipe(self, spec: JobSpec, batches: Shuffled, parent: Parent | None) -> Recipe:
        """A flag whose place is a field of one of these parts gets there with no line of its own."""
        asked, model, origin = self.asked, spec.model, self.origin
        steps = self.steps(batches)
        if self.branch is not None:
            self.branch.check_length(asked, steps, batches.pace)
        batching = asked.within("batching", batch=batches.shape[0], every=spec.every, lanes=spec.lane_count)
        return Recipe(
            **asked.within(""),
            model=ModelRecipe(
                **asked.within("model", dtype=spec.dtype),
                config=model.config,
                code=model.stamp,
                base=origin.base,
                adaptation=origin.adaptation,
            ),
            data=self._data(),
            batching=Batching(**batching),
            optimizer=self._optimizer,
            schedule=self._schedule(model, steps),
            dropout=DropoutRecipe(**asked.within("dropout")),
            parent=parent,
        )

    def _noted(self) -> Bases:
        if self.branch is not None:
            return Bases(self.branch.run, self._base_given)
        if self.origin.stored is not None:  # which was opened with any --base
            return Bases(None, None)
        return Bases(None, self._base_given)

    def _data(self) -> DataRecipe:
        splits, validation = self.splits, None
        held_out: HeldOut = "nothing"
        if splits.validation is not None:
            held_out = "tail" if splits.fraction else "files"
            validation = Split.of(splits.validation)
        return DataRecipe(
            **self.asked.within("data", val_fraction=splits.fraction),
            tokenizer=self.origin.tokenizer.description,
            reading=READING,
            held_out=held_out,
            training=Split.of(splits.training),
            validation=validation,
        )

    @cached_property
    def _optimizer(self) -> OptimizerRecipe:
        fields = self.asked.within("optimizer")
        if self.asked.optimizer == "muon" and self.asked.momentum is None:
            fields["momentum"] = DEFAULT_MOMENTUM
        return OptimizerRecipe(**fields)

    def _schedule(self, model: Architecture, steps: int) -> ScheduleRecipe:
        asked = self.asked
        kind, longest_warmup, lr = "cosine", DEFAULT_WARMUP, DEFAULT_LR
        if asked.optimizer == "muon":  # whose step has a spectral norm that grows with the root of the width
            kind, longest_warmup = "linear", DEFAULT_MUON_WARMUP
            lr = DEFAULT_MUON_LR * math.sqrt(128 / model.config.width)
        if self.origin.is_trained:
            lr = DEFAULT_TUNING_LR if model.adapter is None else DEFAULT_LORA_LR
        kind, lr, warmup, min_lr = asked.schedule or kind, asked.lr or lr, asked.warmup, asked.min_lr
        if warmup is None:
            warmup = min(longest_warmup, steps // 10)
        if min_lr is None:
            min_lr = lr / 10 if kind == "cosine" else 0.0
        chosen = asked.filled(
            schedule=kind, steps=steps, lr=lr, min_lr=min_lr, warmup=warmup
        )  # which checks them
        return ScheduleRecipe(**chosen.within("schedule"))

    def _microbatches(self, tokens: int, context: int) -> int:
        microbatch = (self.asked.batch or 1) * context
        if tokens % microbatch:
            what = "a microbatch" if self.asked.batch else "a row"
            raise InputError(
                f"--tokens-per-update must be a multiple of {microbatch:,}, the tokens of {what}; "
                f"the nearest is {max(round(tokens / microbatch), 1) * microbatch}"
            )
        return tokens // microbatch

    def _warn(self, recipe: Recipe, batches: Shuffled) -> None:
        if self.branch is not None:
            warn_of_leaks(self.branch.run, self.splits)
        elif self.origin.stored is not None:
            warn_of_fine_tuning(self.asked, self.origin.stored, recipe, self.splits)
        warn_if_little_is_seen(self.asked, self.files, recipe.schedule.steps, batches)
        if self.asked.schedule == "constant" and self.asked.min_lr:
            _log.warning("--min-lr has no effect, as --schedule constant stays at --lr")
