"""All that makes a decoder's trainer, in a form that can be sent to another process."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from gpudrop import checks
from gpudrop.autograd.parameter import Parameter
from gpudrop.autograd.recording import Recompute
from gpudrop.backend.base import Backend
from gpudrop.dropout.stream import Dropout
from gpudrop.errors import InputError
from gpudrop.model.config import DecoderConfig
from gpudrop.model.decoder import Decoder
from gpudrop.model.weights import Values
from gpudrop.training.group import Part
from gpudrop.training.optimizers import Optimizer
from gpudrop.training.schedule import Schedule
from gpudrop.training.trainer import Trainer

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

    def names(self, config: DecoderConfig) -> list[str]:
        """Of the parameters on the far side."""
        if self.blocks.stop > config.layers:
            raise InputError(
                f"the cut reaches block {self.blocks[-1]}, but the model's are 0 to {config.layers - 1}"
            )
        prefixes = tuple(f"blocks.{layer}." for layer in self.blocks)
        return [name for name in config.parameter_shapes() if name.startswith(prefixes)]


@dataclass(frozen=True, kw_only=True)
class Blueprint:
    config: DecoderConfig
    dtype: str
    optimizer: MakeOptimizer
    dropout: Dropout
    schedule: Schedule | None = None
    clip: float | None = None
    every: int = 1
    lanes: int | None = None
    recompute: Recompute = "none"
    cut: Cut | None = None
    run: str | None = None
    data: str | None = None

    def alone(self, backend: Backend, values: Values = ()) -> tuple[Decoder, Trainer]:
        """The model and its trainer in one process. Any number of ranks give the bits that these do."""
        model = Decoder.holding(self.config, values, backend, self.dtype)
        parameters, cut = model.parameters(), self.cut
        if cut is None or cut == Cut(cut.blocks):
            parts = [self.part(parameters)]
        else:
            far = {name: parameters.pop(name) for name in cut.names(self.config)}
            parts = [self.part(parameters), self.part(far, cut)]
        return model, Trainer(
            model,
            parts,
            dropout=self.dropout,
            clip=self.clip,
            every=self.every,
            lanes=self.lanes,
            recompute=self.recompute,
            run=self.run,
            data=self.data,
        )

    def groups(self) -> dict[int, dict[str, int]]:
        """For each distinct `every`, the sizes of the parameters that move by it."""
        far = set(self.cut.names(self.config)) if self.cut else set()
        groups: dict[int, dict[str, int]] = {}
        for name, shape in self.config.parameter_shapes().items():
            own = self.cut.every if self.cut and name in far else None
            groups.setdefault(own or self.every, {})[name] = math.prod(shape)
        return groups

    def part(self, parameters: Mapping[str, Parameter], beyond: Cut | None = None) -> Part:
        """What trains some parameters, which may lie `beyond` the cut."""
        make = (beyond and beyond.optimizer) or self.optimizer
        if not callable(make):
            raise InputError(
                "each process makes its own optimizer, so give a function of the parameters, "
                f"such as functools.partial(gpudrop.AdamW, lr=1e-3), not {make!r}"
            )
        schedule = (beyond and beyond.schedule) or self.schedule
        part = Part(make(parameters), beyond.every if beyond else None, schedule)
        if list(part.optimizer.parameters.items()) != list(parameters.items()):
            raise InputError("the optimizer must take all the parameters that it is given, by their names")
        return part
