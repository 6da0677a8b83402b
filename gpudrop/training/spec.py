"""A job as the trainer, the planner and the ranks take it: the objects that a recipe makes, and where they run."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from gpudrop.autograd.parameter import Parameter
from gpudrop.backend.base import Backend
from gpudrop.backend.card import Card
from gpudrop.backend.offload.parts import NO_PART, Offload
from gpudrop.base import checks
from gpudrop.base.checks import Recompute
from gpudrop.base.errors import InputError
from gpudrop.dropout.policy import Policy
from gpudrop.dropout.stream import Dropout
from gpudrop.model.architecture import Architecture
from gpudrop.model.config import DecoderConfig
from gpudrop.model.decoder import Decoder
from gpudrop.model.network import Network
from gpudrop.model.outline import Outline
from gpudrop.model.transformer import Stack
from gpudrop.model.weight import Values, Weight
from gpudrop.optim.optimizers import Optimizer
from gpudrop.optim.schedule import Schedule
from gpudrop.training.lanes import lane_count
from gpudrop.training.objective import NEXT_TOKEN, Objective
from gpudrop.training.trainer import Trainer
from gpudrop.training.updater import Part

MakeOptimizer = Callable[[Mapping[str, Parameter]], Optimizer]


@dataclass(frozen=True)
class Cut:
    """The `blocks` that live in a second process, and what they have of their own in place of the trainer's."""

    blocks: range
    optimizer: MakeOptimizer | None = None
    every: int | None = None
    schedule: Schedule | None = None

    def __post_init__(self) -> None:
        if (
            not isinstance(self.blocks, range)
            or not self.blocks
            or self.blocks.step != 1
            or self.blocks[0] < 0
        ):
            raise InputError(f"a cut takes a run of blocks, such as range(4, 8), not {self.blocks!r}")
        if self.every is not None:
            checks.whole("every", self.every)

    def names(self, model: Architecture) -> list[str]:
        """Of the weights on the far side."""
        stack = stack_of(model.outline)
        if self.blocks.stop > len(stack.blocks):
            raise InputError(
                f"the cut reaches block {self.blocks[-1]}, but the model's are 0 to {len(stack.blocks) - 1}"
            )
        far: set[Weight] = set()
        near = {*Outline(model.outline.root, without=stack).weights.values()}
        for index, block in enumerate(stack.blocks):
            side = far if index in self.blocks else near
            side.update(Outline(block).weights.values())
        names = [name for name, weight in model.weights.items() if weight in far]
        for name in names:
            if model.weights[name] in near:
                raise InputError(f"the cut cannot fall there, as both sides use {name}")
        return names


def stack_of(outline: Outline) -> Stack:
    stacks = [layer for _, layer in outline.layers if isinstance(layer, Stack)]
    if len(stacks) != 1:
        raise InputError(f"a cut takes a model with one gpudrop.Stack of blocks, and this has {len(stacks)}")
    if not stacks[0].steps:
        raise InputError(
            "a cut carries only the residual stream, and this model's blocks also share keys, values or "
            "embeddings, as Gemma 4's do; leave the cut out"
        )
    return stacks[0]


@dataclass(frozen=True, kw_only=True)
class JobSpec:
    """It holds no memory and no state, and can be sent to another process."""

    # These define the bits.
    model: Architecture
    card: Card | None  # None for the CPU
    dtype: str
    optimizer: MakeOptimizer
    dropout: Policy
    objective: Objective = field(default=NEXT_TOKEN, hash=False)
    uses_muon: bool = False  # whether the optimizer is one, and so needs its kernels and whole matrices
    schedule: Schedule | None = field(default=None, compare=False)  # which takes no memory
    clip: float | None = None
    batch: int = 1  # rows of a microbatch, each as long as the context
    every: int = 1
    lanes: int | None = None
    samples: int = 1  # each row of the data may become so many, each in a microbatch of its own
    # The placement. It changes only speed and memory, unless a cut has its own optimizer, `every` or schedule.
    recompute: Recompute = "none"
    offload: Offload = NO_PART
    ranks: int = 1
    cut: Cut | None = None
    is_sampled: bool = False  # between its updates, one row at a time
    # These name the run and its data in tickets and snapshots.
    run: str | None = field(default=None, compare=False)
    data: str | None = field(default=None, compare=False)

    @property
    def config(self) -> DecoderConfig:
        return self.model.config

    @property
    def lane_count(self) -> int:
        return lane_count(self.every, self.lanes)

    @property
    def microbatches(self) -> int:
        """The most that an update has."""
        return self.every * self.samples

    @property
    def tokens(self) -> int:
        """Of one microbatch."""
        return self.batch * self.config.context

    @property
    def kept_whole(self) -> frozenset[str]:
        """The weights that ranks may not part."""
        return frozenset(
            name for name, weight in self.model.trained.items() if self.uses_muon and weight.is_matrix
        )

    def new_dropout(self) -> Dropout:
        return Dropout.of(self.dropout)

    def trainer(self, backend: Backend, values: Values = ()) -> Trainer:
        """In one process. Any number of ranks give the bits that it does."""
        model = Decoder.around(Network.on(self.model, backend, self.dtype, self.offload), values)
        parameters, cut = model.parameters(), self.cut
        if cut is None or cut == Cut(cut.blocks):
            parts = [self.part(parameters)]
        else:
            far = {name: parameters.pop(name) for name in cut.names(self.model) if name in parameters}
            parts = [self.part(parameters), self.part(far, cut)]
        return Trainer(
            model,
            parts,
            dropout=self.new_dropout(),
            schedule=self.schedule,
            clip=self.clip,
            every=self.microbatches,
            lanes=self.lanes if cut else self.lane_count,
            recompute=self.recompute,
            run=self.run,
            data=self.data,
            objective=self.objective,
        )

    def groups(self) -> dict[int, dict[str, int]]:
        """For each distinct `every`, the sizes of the parameters that move by it."""
        far: dict[str, int] = {}
        if self.cut and self.cut.every:
            far = dict.fromkeys(self.cut.names(self.model), self.cut.every)
        groups: dict[int, dict[str, int]] = {}
        for name, weight in self.model.trained.items():
            groups.setdefault(far.get(name, self.microbatches), {})[name] = weight.size
        return groups

    def part(self, parameters: Mapping[str, Parameter], beyond: Cut | None = None) -> Part:
        """What trains some parameters, which may lie `beyond` the cut."""
        make = (beyond and beyond.optimizer) or self.optimizer
        if not callable(make):
            raise InputError(
                "each process makes its own optimizer, so give a function of the parameters, "
                f"such as functools.partial(gpudrop.AdamW, lr=1e-3), not {make!r}"
            )
        if beyond is None:
            part = Part(make(parameters))
        else:
            part = Part(make(parameters), beyond.every, beyond.schedule)
        if list(part.optimizer.parameters.items()) != list(parameters.items()):
            raise InputError("the optimizer must take all the parameters that it is given, by their names")
        return part
