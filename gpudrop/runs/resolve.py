"""From the flags of a new run to its recipe. Each default is chosen here, once."""

import logging
import math
import os
from collections.abc import Sequence
from fractions import Fraction
from functools import cached_property
from typing import Any

from gpudrop.backend.base import Backend
from gpudrop.backend.select import select
from gpudrop.base.checks import flag
from gpudrop.base.errors import InputError
from gpudrop.base.records import digest
from gpudrop.checkpoints.journal import check_figures
from gpudrop.checkpoints.models import Bases
from gpudrop.data.corpus import Corpus
from gpudrop.data.order import Shuffled
from gpudrop.data.read.files import SOME_PAIRS, DataFile, Progress, unwatched
from gpudrop.data.read.finding import Finder
from gpudrop.data.read.records import Fields
from gpudrop.data.splits import (
    DataRecipe,
    Files,
    HeldOut,
    Split,
    Splits,
    changes_since,
    context_for,
    cost_of_cutting,
    is_there,
    warn_of_outliers,
    within,
)
from gpudrop.data.store import READING, Prepared, prepare
from gpudrop.dropout.policy import DropoutRecipe
from gpudrop.flags import (
    DEFAULT_DPO_BETA,
    DEFAULT_EPOCHS,
    DEFAULT_GENERATIONS,
    DEFAULT_LORA_LR,
    DEFAULT_LR,
    DEFAULT_MOMENTUM,
    DEFAULT_MUON_LR,
    DEFAULT_MUON_WARMUP,
    DEFAULT_PREFERENCE_LORA_LR,
    DEFAULT_PREFERENCE_LR,
    DEFAULT_SAMPLED_TOKENS,
    DEFAULT_STEPS,
    DEFAULT_TUNING_EPOCHS,
    DEFAULT_TUNING_LR,
    DEFAULT_VAL_FRACTION,
    DEFAULT_VAL_TOKENS,
    DEFAULT_WARMUP,
    MOST_TOKENS_UNASKED,
    MOST_VALIDATION_PROMPTS,
    Settings,
    usual_eval_every,
)
from gpudrop.memory.fitting import choose_shape, is_hopeless
from gpudrop.memory.placement import Placement
from gpudrop.model.architecture import Architecture, ModelRecipe
from gpudrop.model.code import as_code
from gpudrop.model.config import PRESETS
from gpudrop.optim.recipe import OptimizerRecipe, ScheduleRecipe
from gpudrop.runs.branch import Branch
from gpudrop.runs.cautions import (
    warn_if_little_is_seen,
    warn_of_fine_tuning,
    warn_of_leaks,
    warn_of_many_passes,
    warn_of_repeats,
)
from gpudrop.runs.config_file import NOT_SETTINGS
from gpudrop.runs.job import Job, budget_of, over_ranks, placed
from gpudrop.runs.origin import FineTune, Inherited, Origin, Preset
from gpudrop.runs.rollouts import Exam, needed_reward
from gpudrop.training.grpo import decoding_rows
from gpudrop.training.lanes import DEFAULT_LANES
from gpudrop.training.objective import GivenObjective, Objective, own_objective
from gpudrop.training.recipe import Batching, ObjectiveRecipe, Parent, Recipe, job_spec
from gpudrop.training.rewards import GivenReward
from gpudrop.training.spec import JobSpec

_PRESET_ROWS = {"reference": 16, "bridge": 8, "tiny": 12}  # larger presets take one row at a time
_OF_OBJECTIVES: dict[str, dict[str, float | None]] = {
    "dpo": {"dpo_beta": DEFAULT_DPO_BETA, "sft_weight": 0.0},
    "grpo": {
        "reward": None,
        "generations": DEFAULT_GENERATIONS,
        "max_tokens": DEFAULT_SAMPLED_TOKENS,
        "temperature": 1.0,
    },
}
_USUAL_PROMPT = 256  # tokens, for a plan with no data
_FEWEST_ROWS, _SHORTEST_ROW = 16, 64  # that a fine-tune on few examples aims at for an epoch, and will go to

_log = logging.getLogger(__name__)


class Resolution:
    """Each part is worked out when it is first needed, so `plan` reads only the data that it must.

    `given` are the keywords of `train`. When it is only `foreseeing`, data that is not there yet is passed over.
    """

    def __init__(
        self, given: dict[str, Any], progress: Progress = unwatched, *, foreseeing: bool = False
    ) -> None:
        flags = {name: value for name, value in given.items() if name not in NOT_SETTINGS}
        self._own: GivenObjective | None = None  # only what is given is ever run
        if isinstance(flags.get("objective"), Objective) or str(flags.get("objective")).endswith(".py"):
            self._own, flags["objective"] = flags["objective"], "own"
        self._reward: GivenReward | None = flags.get("reward")
        if self._reward is not None:
            flags = {"objective": "grpo"} | {name: one for name, one in flags.items() if one is not None}
            if not isinstance(self._reward, str | os.PathLike):
                flags["reward"] = "functions"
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
            asked.text_field,
            asked.prompt_field,
            asked.completion_field,
            tuple(asked.ignore or ()),
            ObjectiveRecipe(kind=asked.objective).reading,
        )
        finder = Finder(fields, asked.encoding, insist=self.branch is None)
        named = [*asked.data, *filter(None, [asked.val])]
        if foreseeing and not (asked.data and all(map(is_there, named))):
            self.files = Files.of(finder.find_each(filter(is_there, asked.data)))
        else:
            is_open = asked.val is None and asked.val_fraction is None
            if is_open and len(asked.data) == 1 and finder.has_validation(asked.data[0]):
                asked = self.asked = asked.replaced(val=asked.data[0])
            self.files = Files.find(finder, asked.data, asked.val)

        asked = self.asked = self._with_objective(asked)
        code = as_code(given.get("code"))
        self.origin: Origin
        if self.branch is not None:
            self.origin = Inherited(asked, code, self.files, self.branch, self._noted)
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
        if origin.stored is not None and not asked.data:
            raise InputError(
                f"name the DATA to fine-tune {asked.model} on, as in `gpudrop train chats.jsonl --model ...`"
            )
        reward = self._reward_to_run()
        self.placement(origin.foreseen(), backend, ranks).check()  # before any time goes into the data
        model = origin.learning(self.model, self.splits.training)
        placement = self.placement(model, backend, ranks)
        placement.check()
        if self.problem:
            raise InputError(self.problem)

        exam = None
        if reward is not None:
            exam = Exam.of(reward, self.splits, self.files.val, origin.tokenizer, model.config.context)
        batches, parent = self.batches(self.splits, placement.spec), None
        if self.branch is not None:
            objective = self._objective_recipe(1, 1)
            parent = self.branch.parent(asked, self.splits, batches, objective, exam)
            batches = batches.starting(parent.start)
        recipe = self._recipe(placement.spec, batches, parent)
        self._warn(recipe, batches)

        identity = digest(recipe.facts())
        spec = recipe.spec(model, backend.card, identity, placement.spec.objective)
        # The recipe has the batching and the length now, so what only chose those is not stored.
        settings = asked.replaced(
            tokenizer=origin.tokenizer_name, tokens_per_update=None, epochs=None, lanes=None
        )
        if asked.eval_every is None:
            settings = settings.replaced(eval_every=usual_eval_every(recipe.schedule.steps))
        if asked.val is not None:
            settings = settings.replaced(val=self.files.val_location(asked.val))
        return Job(
            exam=exam,
            recipe=recipe,
            identity=identity,
            settings=settings,
            tokenizer=origin.tokenizer,
            splits=self.splits,
            batches=batches,
            backend=backend,
            # Once more, as small data may have made the batch smaller. The planner remembers all else.
            placement=placed(spec, settings, ranks, may_rise=self.chooses_recompute),
            noted=self._noted,
            base=origin.stored,
        )

    @cached_property
    def model(self) -> Architecture:
        """In rows that hold the data's examples, unless a context is given."""
        model = self.origin.architecture
        if not self._context_follows_data:
            return model
        if self.asked.max_tokens is not None:
            most = max(self.origin.most_context, model.config.context)
            return model.with_context(min(context_for(self._corpora, 1, most) + self.asked.max_tokens, most))
        power_of_two = self.asked.tokens_per_update is not None  # which a row must divide
        most = max(self.origin.most_context, model.config.context)
        context = context_for(self._corpora, self._usual_row(model), most, power_of_two=power_of_two)
        if context == model.config.context:
            return model
        return model.with_context(context)

    def _usual_row(self, model: Architecture) -> int:
        """A few examples fill so few long rows that some epochs of a fine-tune would end before it has learned."""
        row, asked = model.config.context, self.asked
        if self.origin.stored is None or model.code is not None or asked.steps or asked.tokens_per_update:
            return row
        if all(file.has_answers for file in self.files.all):
            while row >= 2 * _SHORTEST_ROW and len(self._whole.corpus) < _FEWEST_ROWS * row:
                row //= 2
        return row

    def foreseen(self) -> Architecture:
        """The model, with no pass over the data unless its context or its adapter's rows depend on that."""
        model = self.model if self._context_follows_data else self.origin.foreseen()
        if self.asked.max_tokens is not None and not (self._cuts or self.files.data):
            model = model.with_context(_USUAL_PROMPT + self.asked.max_tokens)
        return self.origin.learning_at_most(model, lambda: self._whole.corpus)

    def spec(self, model: Architecture, backend: Backend) -> JobSpec:
        """Before any fitting."""
        asked = self.asked
        batch, every = asked.batch or _PRESET_ROWS.get(asked.model, 1), asked.every
        if asked.tokens_per_update is not None:
            batch, every = asked.batch or 1, self._microbatches(asked.tokens_per_update, model.config.context)
        batching = Batching(batch=batch, every=every, lanes=asked.lanes or DEFAULT_LANES)
        dtype, dropout = backend.dtype(asked.dtype).name, DropoutRecipe(**asked.within("dropout"))
        if self.origin.stored is not None:
            dtype = self.origin.stored.dtype_on(backend, asked.dtype)
        objective = self._own_objective
        if objective is None:
            objective = self._objective_recipe(batch * every, model.config.context).objective(None, None)
        return job_spec(
            model, backend.card, dtype, self._optimizer, dropout.policy(asked.seed), batching, objective
        )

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

        def caveat(found: JobSpec) -> str:
            if self._context_follows_data and found.config.context < model.config.context:
                return cost_of_cutting(self._corpora, found.config.context)
            return ""

        may_adapt = self.origin.is_trained and self.branch is None
        return placed(spec, asked, ranks, may_rise=self.chooses_recompute, may_adapt=may_adapt, caveat=caveat)

    @cached_property
    def splits(self) -> Splits:
        whole, context = self._whole, self.model.config.context
        held_out, counts = self._held_out
        fraction = self.asked.val_fraction
        if fraction is None and held_out != "files":
            fraction = min(DEFAULT_VAL_FRACTION, DEFAULT_VAL_TOKENS / len(whole.corpus))
            if self.asked.objective == "grpo":
                fraction = min(DEFAULT_VAL_FRACTION, MOST_VALIDATION_PROMPTS / len(whole.corpus.starts))
        splits = Splits.of(whole, context, held_out, fraction, counts, self.asked.mix)
        warn_of_outliers(splits.left_out, context)
        if held_out == "files":
            splits = splits._replace(validation=within(self._corpora[1], context))
        if splits.problem(context) is None and self.files.data != self.files.val:
            warn_of_repeats(splits)
        return splits

    @cached_property
    def problem(self) -> str | None:
        """Why the data cannot be trained on as it is asked, if it cannot."""
        tokens = len(self.splits.training)
        if self.splits.mix is not None:
            tokens = self.splits.mix.epoch_tokens
        if (
            self._makes_an_epoch
            and tokens > MOST_TOKENS_UNASKED
            and not (self.asked.steps or self.asked.epochs)
        ):
            return (
                f"the data has {tokens:,} tokens to train on, so say how long the run is to be: "
                "--epochs 1 for all of them, or --steps N"
            )
        return self.splits.problem(self.model.config.context)

    def batches(self, splits: Splits, spec: JobSpec) -> Shuffled:
        return splits.shuffled(
            rows=spec.batch,
            context=spec.config.context,
            every=spec.every,
            seed=self.asked.seed,
            alone=spec.samples > 1,
        )

    def steps(self, batches: Shuffled) -> int:
        if self.asked.epochs:
            return batches.pace.last_update_of(self.asked.epochs)
        if self.asked.steps:
            return self.asked.steps
        most_epochs = DEFAULT_TUNING_EPOCHS if self.origin.is_trained else DEFAULT_EPOCHS
        steps = min(DEFAULT_STEPS, batches.pace.last_update_of(most_epochs))
        if self._makes_an_epoch:
            return max(steps, batches.pace.last_update_of(1))
        return steps

    @property
    def _makes_an_epoch(self) -> bool:
        """Unless a length is given. A new model on plain text need not see all of it."""
        return self.origin.is_trained or any(file.has_records for file in self.files.data)

    @property
    def _cuts(self) -> bool:
        """Examples are cut only to a context that the user gives."""
        return self.asked.context is not None or (
            self.branch is None and "context" in (self.asked.shape or {})
        )

    @property
    def _context_follows_data(self) -> bool:
        return not self._cuts and any(file.has_answers for file in self.files.all)

    def _prepared(self, files: Sequence[DataFile]) -> Prepared:
        context = self.origin.architecture.config.context if self._cuts else None
        return prepare(files, self.origin.tokenizer, context, self._progress)

    @cached_property
    def _whole(self) -> Prepared:
        return self._prepared(self.files.data)

    @cached_property
    def _corpora(self) -> list[Corpus]:
        """That of the data, and then that of any files to validate on."""
        if self.files.val:
            return [self._whole.corpus, self._prepared(self.files.val).corpus]
        return [self._whole.corpus]

    @cached_property
    def _held_out(self) -> tuple[HeldOut, tuple[int, ...]]:
        """With the files of each argument. A branch parts its parent's data as that did."""
        held_out: HeldOut = "each" if self.asked.mix else "shares"
        counts = self.files.counts
        if self.branch is not None:
            theirs = self.branch.run.record
            if not changes_since(theirs.sources, theirs.reading, self._whole):
                counts = theirs.recipe.data.counts or (len(theirs.sources),)
                if theirs.recipe.data.held_out not in ("files", "nothing"):
                    held_out = theirs.recipe.data.held_out
        if self.files.val:
            held_out = "files"
        elif self.asked.val_fraction == 0:
            held_out = "nothing"
        return held_out, counts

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
                adaptation=origin.adaptation(model),
            ),
            data=self._data(),
            objective=self._objective_recipe(spec.batch * spec.every, model.config.context),
            batching=Batching(**batching),
            optimizer=self._optimizer,
            schedule=self._schedule(model, steps),
            dropout=DropoutRecipe(**asked.within("dropout")),
            parent=parent,
        )

    @cached_property
    def _noted(self) -> Bases:
        if self.branch is not None:
            return Bases(self.branch.run, self._base_given)
        if self.origin.stored is not None:  # which was opened with any --base
            return Bases(None, None)
        return Bases(None, self._base_given)

    def _data(self) -> DataRecipe:
        splits, validation, by_source = self.splits, None, None
        held_out, counts = self._held_out
        if splits.validation is not None:
            validation = Split.of(splits.validation)
        if splits.mix is not None:
            by_source = tuple(zip(map(len, splits.mix.training), splits.mix.held_out, strict=True))
        return DataRecipe(
            **self.asked.within("data", val_fraction=splits.fraction),
            tokenizer=self.origin.tokenizer.description,
            reading=READING,
            held_out=held_out,
            counts=counts,
            cuts=self._cuts,
            training=Split.of(splits.training),
            validation=validation,
            by_source=by_source,
        )

    def _with_objective(self, asked: Settings) -> Settings:
        """Pairs choose DPO. The settings of an objective get their defaults, and are refused for any other."""
        has_pairs, kind = {file.layout.has_pairs for file in self.files.all}, asked.objective
        if len(has_pairs) > 1:
            raise InputError(SOME_PAIRS)
        if kind is None and True in has_pairs:
            kind = "dpo"
        if self.branch is not None:
            self.branch.check_objective(kind)
        if kind == "dpo" and False in has_pairs:
            raise InputError(
                f"DPO takes records with `chosen` and `rejected`, and {self.files.all[0]} has none; "
                "if it has a better and a worse answer, rename those two columns `chosen` and `rejected`"
            )
        if kind == "grpo":
            _check_for_grpo(asked, self.files)
        chosen: dict[str, Any] = {"objective": kind}
        for owner, defaults in _OF_OBJECTIVES.items():
            for name, default in defaults.items():
                is_given = getattr(asked, name) is not None
                if is_given and kind != owner:
                    raise InputError(
                        f"{flag(name)} is a setting of {owner.upper()}, which this run does not use"
                    )
                if not is_given and kind == owner:
                    chosen[name] = default
        return asked.replaced(**chosen)

    def _objective_recipe(self, rows: int, context: int) -> ObjectiveRecipe:
        """For an update of so many rows of the data."""
        fields = self.asked.within("objective")
        if self.asked.generations is not None:
            fields["decoding_rows"] = decoding_rows(rows * self.asked.generations, context)
        if self._own is not None:
            fields["name"], fields["hash"], _ = own_objective(self._own)
        elif self.asked.objective == "own":
            if self.branch is None or self.branch.run.record.recipe.objective.kind != "own":
                raise InputError("--objective takes the name of the file that has your own objective")
            return self.branch.run.record.recipe.objective
        return ObjectiveRecipe(**fields)

    @cached_property
    def _own_objective(self) -> Objective | None:
        """The user's own, whose file is run once."""
        if self.asked.objective != "own":
            return None
        objective = self._objective_recipe(1, 1).objective(self._own, self.branch and self.branch.run.folder)
        check_figures(objective.figures)
        return objective

    def _reward_to_run(self) -> GivenReward | None:
        if self.asked.objective != "grpo":
            return None
        if not self.asked.data:
            raise InputError("GRPO needs DATA: a file of the prompts to answer")
        return needed_reward(self._reward, self.asked.reward)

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
        if self.origin.is_trained and asked.objective in _OF_OBJECTIVES:
            lr = DEFAULT_PREFERENCE_LR if model.adapter is None else DEFAULT_PREFERENCE_LORA_LR
        elif self.origin.is_trained:
            lr = DEFAULT_TUNING_LR if model.adapter is None else DEFAULT_LORA_LR
        kind, lr, warmup, min_lr = asked.schedule or kind, asked.lr or lr, asked.warmup, asked.min_lr
        if warmup is None:
            warmup = min(longest_warmup, steps // 10)
        elif warmup < 1:
            warmup = math.ceil(Fraction(str(warmup)) * steps)
        if min_lr is None:
            min_lr = _last_rate(kind, lr, steps - warmup)
        # As settings they are checked against each other, and are refused by their flags' names.
        chosen = asked.replaced(schedule=kind, steps=steps, lr=lr, min_lr=min_lr, warmup=warmup)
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
        warn_of_many_passes(recipe.schedule.steps, batches)
        if self.asked.schedule == "constant" and self.asked.min_lr:
            _log.warning("--min-lr has no effect, as --schedule constant stays at --lr")


def _check_for_grpo(asked: Settings, files: Files) -> None:
    if asked.tokens_per_update is not None:
        raise InputError(
            "GRPO does not take --tokens-per-update: an update of GRPO has --batch times --every prompts"
        )
    for file in files.all:
        if not file.has_answers:
            raise InputError(f"GRPO takes records with a `prompt`, and {file} has plain text")


def _last_rate(schedule: str, lr: float, updates: float) -> float:
    """So many follow the warm-up. A line would reach 0 one update past the end, so that every update learns."""
    if schedule == "cosine":
        return lr / 10
    if schedule == "constant":
        return 0.0
    falling = max(updates, 0)
    if schedule == "wsd":
        return lr / (falling / 5 + 1)
    return lr / (falling + 1)
