"""What decides a mask, apart from the cursor."""

from dataclasses import dataclass
from functools import cached_property

from gpudrop import checks, rng
from gpudrop.backend.ops import Mask
from gpudrop.dropout.identity import bits

MAPPING = "course-dropout-counter-v1"  # which word decides which element
PLACEMENT = "residual-output-element-dropout-v1"  # where the decoder's sites are


@dataclass(frozen=True)
class Policy:
    p: float
    seed: int

    def __post_init__(self) -> None:
        object.__setattr__(self, "p", checks.real("the dropout probability", self.p, least=0, below=1))
        object.__setattr__(self, "seed", rng.check_word("the dropout seed", self.seed))

    @property
    def scale(self) -> float:
        return 1 / (1 - self.p)

    @cached_property
    def key(self) -> int:
        return rng.key(self.seed, rng.Purpose.DROPOUT)

    def mask(self, offset: int) -> Mask:
        """The mask that begins `offset` words after a forward's cursor."""
        return Mask(self.key, offset, rng.threshold(self.p), self.scale)

    def record(self) -> dict[str, str | int]:
        """The policy's part in a run's identity."""
        return {
            "mapping": MAPPING,
            "placement": PLACEMENT,
            "purpose": int(rng.Purpose.DROPOUT),
            "seed": self.seed,
            "p_bits": bits(self.p),
        }
