"""A job: a recipe with its files open, and placed on a device. Nothing here allocates, or writes to a run."""

from dataclasses import dataclass, replace
from typing import Any

from gpudrop.backend import dtypes
from gpudrop.backend.base import Backend
from gpudrop.backend.card import Card
from gpudrop.backend.offload.parts import NO_PART
from gpudrop.backend.select import select
from gpudrop.base.checks import Paths, as_level, as_paths
from gpudrop.base.errors import InputError
from gpudrop.base.records import Difference
from gpudrop.checkpoints.folder import RECORD, Run, read_validation, run_tokenizer
from gpudrop.checkpoints.models import Bases, base_address
from gpudrop.checkpoints.record import Environment, drift_between
from gpudrop.checkpoints.snapshots import Snapshots
from gpudrop.checkpoints.stored import StoredModel
from gpudrop.data.order import Shuffled
from gpudrop.data.read.files import Progress, unwatched
from gpudrop.data.read.finding import Finder
from gpudrop.data.read.sets import VALIDATION
from gpudrop.data.splits import Files, Split, Splits, changes_since, is_there, located
from gpudrop.data.store import READING, Prepared, prepare
from gpudrop.data.tokenize.tokenizer import Tokenizer
from gpudrop.flags import Settings, cut_blocks, memory_bytes, offload_parts
from gpudrop.memory.budget import CORE_8GB, Budget, total_memory, usual_host_memory
from gpudrop.memory.placement import Caveat, Placement, no_caveat
from gpudrop.model.architecture import Architecture
from gpudrop.model.code import GivenCode, as_code
from gpudrop.model.files import Source
from gpudrop.model.weight import Values, first_values
from gpudrop.runs.environment import environment
from gpudrop.runs.rollouts import Exam
from gpudrop.training.objective import NEXT_TOKEN, GivenObjective
from gpudrop.training.recipe import Recipe
from gpudrop.training.rewards import GivenReward
from gpudrop.training.spec import Cut, JobSpec

_READ_OTHERWISE = (
    "the data now gives different tokens "
    "(gpudrop reads such files in a new way, or they have changed): its hash"
)


@dataclass(frozen=True, kw_only=True)
class Job:
    """Of its `settings` only those count that the recipe does not hold. `base` is there if it has been opened.

    Under GRPO it has an `exam`, unless it is only to repeat the updates whose samples the run has kept.
    """

    recipe: Recipe
    identity: str
    settings: Settings
    tokenizer: Tokenizer
    splits: Splits
    batches: Shuffled
    backend: Backend
    placement: Placement
    noted: Bases
    base: StoredModel | None = None
    exam: Exam | None = None

    @property
    def model(self) -> Architecture:
        return self.placement.spec.model

    @property
    def chosen(self) -> Settings:
        """Its settings as a run stores them."""
        return self.settings.replaced(
            data=[file.location for file in self.splits.whole.files if self.settings.data],
            base=self.settings.base and base_address(self.settings.base),
            device=self.backend.name,
            recompute=self.placement.spec.recompute,
        )

    @property
    def rows(self) -> Environment:
        """What its rows are made of, which another gpudrop may do otherwise with the same recipe."""
        return {"data": self.splits.training.identity, "packing": self.batches.windows.packing}

    @property
    def environment(self) -> Environment:
        found = environment(self.backend) | self.rows
        if self.exam is not None:
            found |= self.exam.hashes
        return found

    def drift_from(self, run: Run, step: int) -> list[Difference]:
        """How this job differs from the one that made an update of a run."""
        found, then = [], run.record.environment_of(step)
        unused = {name: then[name] for name in then.keys() & {"reward", "records"}}
        for one in drift_between(then, unused | self.environment):
            found.append(one._replace(name=_READ_OTHERWISE) if one.name == "data" else one)
        return found

    def first_weights(self) -> Values:
        seed = self.recipe.seed
        if self.recipe.model.base is None:
            return first_values(self.model.weights, seed)
        stored = self.base or self.noted.first()
        return stored.values(self.model, seed, may_add=self.model.adapter is None)

    def frozen_weights(self) -> Values:
        """Those that no snapshot holds."""
        if self.noted.frozen is None:
            return ()
        return self.noted.frozen.values(self.model, self.recipe.seed)

    def bases(self) -> list[Source]:
        """The stored models that a new run will need again, to replay its first updates or to have a model at all."""
        if self.base is not None:
            return [self.base.source(), self.base.base.source()]
        if self.noted.frozen is None:
            return []
        return [self.noted.frozen.source()]


def reopen(
    run: Run,
    step: int,
    data: Paths = (),
    code: GivenCode | None = None,
    progress: Progress = unwatched,
    ranks: int = 1,
    objective: GivenObjective | None = None,
    reward: GivenReward | None = None,
    **changes: Any,
) -> Job:
    """The job of a stored run, whose recipe is read and never worked out again.

    It takes the kind of device that made update `step`, or failing a GPU the CPU, which then shows as drift.
    """
    record, recipe = run.record, run.record.recipe
    paths = as_paths(data) or [located(path, run.folder) for path in record.settings.data]
    settings = record.settings.replaced(data=paths, device=record.device_of(step)).resumed(**changes)
    backend = select(settings.device)
    _check_card(run, backend.card, code)
    for path in paths:
        if not is_there(path):
            raise InputError(f"the run's data is not at {path}; say where it is with --data")
    fields = recipe.fields._replace(settled=recipe.data.reading < READING)
    finder = Finder(fields, recipe.data.encoding, insist=False)
    files = Files.find(finder, paths)

    model = recipe.model.architecture(as_code(code), run.folder)
    spec = recipe.spec(
        model, backend.card, record.identity, recipe.objective.objective(objective, run.folder)
    )
    may_rise = changes.get("recompute") is None
    placement = placed(
        spec,
        settings,
        ranks,
        may_rise=may_rise,
        caveat=lambda found: ", if you use `train --from` in place of `resume`",
    )
    placement.check()

    tokenizer = run_tokenizer(run)
    cut_to = model.config.context if recipe.data.cuts else None
    splits = _splits_again(run, prepare(files.data, tokenizer, cut_to, progress))
    batching = recipe.batching
    batches = splits.shuffled(
        rows=batching.batch,
        context=model.config.context,
        every=batching.every,
        seed=recipe.seed,
        alone=spec.samples > 1,
    )
    exam = None
    if reward is not None:
        val = finder.find(filter(None, [settings.val]), VALIDATION)
        exam = Exam.of(reward, splits, val, tokenizer, model.config.context)
    return Job(
        exam=exam,
        recipe=recipe,
        identity=record.identity,
        settings=settings,
        tokenizer=tokenizer,
        splits=splits,
        batches=batches.starting(recipe.start),
        backend=backend,
        placement=placement,
        noted=Bases(run, changes.get("base")),
    )


def budget_of(settings: Settings, spec: JobSpec) -> Budget:
    """Of each of the job's ranks."""
    has_profile = settings.resource_profile is not None
    if has_profile:
        if spec.card is None or dtypes.parse(spec.dtype).itemsize != 2:
            raise InputError(f"the profile {settings.resource_profile} is for a GPU in bfloat16 or float16")
        budget = CORE_8GB
    elif spec.card is None:
        budget = Budget(total_memory())
    else:
        budget = Budget.of(spec.card)
    if spec.card is not None and (not has_profile or offload_parts(settings.offload)):
        host = usual_host_memory()
        if settings.host_memory is not None:
            host = memory_bytes(settings.host_memory)
        budget = replace(budget, host=host // spec.ranks)  # as they may share a machine
    if settings.memory is not None:
        budget = replace(budget, total=memory_bytes(settings.memory))
    return budget


def over_ranks(spec: JobSpec, settings: Settings, ranks: int) -> JobSpec:
    blocks = cut_blocks(settings.cut)
    if blocks and ranks == 2:
        if spec.objective is not NEXT_TOKEN:
            raise InputError(
                "--cut trains by next-token loss alone; leave it out, and the processes share the batches"
            )
        return replace(spec, ranks=ranks, cut=Cut(blocks))
    return replace(spec, ranks=ranks)


def placed(
    spec: JobSpec,
    settings: Settings,
    ranks: int,
    *,
    may_rise: bool,
    may_adapt: bool = False,
    caveat: Caveat = no_caveat,
) -> Placement:
    """As the settings say, and else as is fastest. If it `may_rise`, their recomputation is only the least."""
    parts = NO_PART if spec.card is None else offload_parts(settings.offload)
    level = as_level("--recompute", settings.recompute or "none")
    spec = replace(over_ranks(spec, settings, ranks), recompute=level, offload=parts or NO_PART)
    spec = replace(spec, is_sampled=bool(settings.sample_prompt) and spec.cut is None)
    free = {"recompute": may_rise, "offload": parts is None, "every": settings.tokens_per_update is not None}
    chosen = [name for name in free if free[name]]
    return Placement.fit(spec, budget_of(settings, spec), chosen, may_adapt=may_adapt, caveat=caveat)


def _splits_again(run: Run, whole: Prepared) -> Splits:
    recipe = run.record.recipe.data
    changes = changes_since(run.record.sources, recipe.reading, whole)
    if changes:
        raise InputError(
            f"the data has changed: {changes}; give --data the run's own files, in their original order"
        )

    if (recipe.held_out in ("shares", "each") or recipe.mix) and sum(recipe.counts) != len(whole.files):
        raise InputError(f"{run.folder / RECORD} is damaged: its counts of files do not add up")
    context = run.record.config.context
    splits = Splits.of(whole, context, recipe.held_out, recipe.val_fraction, recipe.counts, recipe.mix)
    if splits.validation is None or Split.of(splits.validation) != recipe.validation:
        splits = splits._replace(validation=read_validation(run))
    if splits.mix is not None and recipe.by_source is not None:
        splits = splits._replace(mix=splits.mix._replace(held_out=[held for _, held in recipe.by_source]))
    problem = splits.problem(context)
    if problem:
        raise InputError(problem)
    return splits


def _check_card(run: Run, card: Card | None, code: GivenCode | None) -> None:
    if run.record.recipe.model.dtype != "bfloat16" or card is None or card.has_bfloat16:
        return
    refusal = (
        f"the run is in bfloat16, which the {card.name} lacks, and a run keeps its dtype; "
        "use a card of sm_80 or later"
    )
    if Snapshots(run).newest() not in (None, run.record.steps):
        refusal += (
            f", or go on in float16 with `{run.command('train --from', '--dtype', 'float16', code=code)}`"
        )
    raise InputError(refusal)
