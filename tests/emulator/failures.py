"""Calls of CUDA, cuBLAS and NCCL that are made to fail."""

from collections import Counter
from dataclasses import dataclass, field

# A capture ends even if it fails. Nothing is left of an object whose release fails, so tests stay apart.
RELEASES = {
    "free",
    "freeHost",
    "eventDestroy",
    "streamDestroy",
    "graphDestroy",
    "graphExecDestroy",
    "moduleUnload",
}
TAKE_EFFECT_ANYWAY = {"streamEndCapture", *RELEASES}


@dataclass
class Failure:
    """The call `name` fails with `status` when it has been made `index` times before."""

    name: str | None = None
    index: int = 0
    status: int = 0
    lasting: bool = False  # as after a kernel's fault on a card
    calls: Counter = field(default_factory=Counter)
    happened: bool = False

    def status_of(self, call):
        is_chosen = call == self.name and self.calls[call] == self.index
        self.calls[call] += 1
        self.happened |= is_chosen
        if is_chosen or (self.happened and self.lasting):
            return self.status
        return 0
