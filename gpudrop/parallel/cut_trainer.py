"""The trainer that users hold for a cut."""

from collections.abc import Mapping, Sequence

from numpy.typing import ArrayLike

from gpudrop.autograd.tensor import Tensor, as_numbers
from gpudrop.backend.select import select
from gpudrop.base import checks
from gpudrop.base.checks import Recompute
from gpudrop.base.errors import InputError, ReplayError
from gpudrop.dropout.stream import Dropout
from gpudrop.dropout.ticket import Ticket
from gpudrop.model.architecture import Architecture
from gpudrop.model.batch import Batch
from gpudrop.model.code import GivenCode, as_code
from gpudrop.model.config import DecoderConfig
from gpudrop.model.decoder import Decoder
from gpudrop.model.network import Network
from gpudrop.model.outline import Globs, as_globs
from gpudrop.model.output import DecoderOutput, dropout_of
from gpudrop.model.weight import first_values
from gpudrop.optim.schedule import Schedule
from gpudrop.parallel.leader import Leader
from gpudrop.parallel.links.launch import world
from gpudrop.parallel.member import Member
from gpudrop.training.spec import Cut, JobSpec, MakeOptimizer
from gpudrop.training.trainer import Trainer


@Trainer.register
class CutTrainer(Leader):
    """A `Trainer` of a decoder whose `cut` blocks live in a second process. Make it within `lead`.

    Each process calls `optimizer` with the parameters that it holds. The rest is as for `Decoder` and `Trainer`.
    """

    def __init__(
        self,
        config: DecoderConfig,
        cut: Cut,
        optimizer: MakeOptimizer,
        *,
        seed: int = 0,
        device: str = "auto",
        dtype: str | None = None,
        dropout: Dropout | None = None,
        schedule: Schedule | None = None,
        clip: float | None = None,
        every: int = 1,
        lanes: int | None = None,
        recompute: Recompute = "none",
        code: GivenCode | None = None,
        freeze: Globs = (),
    ) -> None:
        checks.instance("the config", config, DecoderConfig)
        checks.instance("the cut", cut, Cut)
        if (ranks := world()) is None:
            raise InputError("a cut takes two processes; launch it with `mpiexec -n 2`")
        backend, dropout = select(device), dropout or Dropout(0.0, seed=0)
        checks.instance("dropout", dropout, Dropout)
        spec = JobSpec(
            model=Architecture(config, as_code(code), as_globs(freeze)),
            card=backend.card,
            dtype=backend.dtype(dtype).name,
            optimizer=optimizer,
            dropout=dropout.policy,
            schedule=schedule,
            clip=clip,
            every=every,
            lanes=lanes,
            recompute=recompute,
            ranks=ranks.size,
            cut=cut,
        )
        super().__init__(ranks, spec, backend, first_values(spec.model.weights, seed), dropout)

    @property
    def model(self) -> Decoder:
        """A copy of the whole model on the CPU, gathered when it is asked for, which is between groups."""
        dtype = "float64" if self.spec.dtype == "float64" else "float32"
        return Decoder.around(Network.on(self.spec.model, "cpu", dtype), self.state().parameters.items())

    def replay(self, batch: Batch, tickets: Sequence[Ticket]) -> DecoderOutput:
        """Both sides run the forward again. No tape records it, as the far side would miss its backward."""
        again = dropout_of(tickets, self.member.model.network, batch, self.run)
        # An update of the far side alone does not show in a ticket.
        if again.cursor < self.member.trainer.committed.cursor:
            raise ReplayError("a group has closed since the tickets were issued")
        return self.everywhere(Member.forward_again, batch, again)

    def assign(self, parameters: Mapping[str, ArrayLike | Tensor]) -> None:
        """Replace weights by name, as with those of a loaded model."""
        self.member.trainer.check_committed()
        if not isinstance(parameters, Mapping):
            raise InputError(f"assign takes a dict of weights by name, not a {type(parameters).__name__}")
        shapes, values = self.spec.model.shapes, {}
        for name, given in parameters.items():
            values[name] = as_numbers(given)
            if values[name].shape != shapes.get(name):
                raise InputError(f"the model has no parameter {name!r} of shape {values[name].shape}")
        self.take_weights(values.items())
