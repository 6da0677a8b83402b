"""What is known of each op, for whatever runs, checks or watches it."""

from dataclasses import dataclass


@dataclass(frozen=True, eq=False)
class Op:
    name: str
    family: str  # names its files: cpu/<family>.py and cuda/<family>.py
    parameters: tuple[str, ...]
    writes: tuple[str, ...]  # arrays that it fills without reading them
    updates: tuple[str, ...]  # arrays that it reads and changes, or with `add=False` only fills
    gathers: tuple[str, ...] = ()  # arrays of which it reads so little that it can do so on the host


TABLE: dict[str, Op] = {}
