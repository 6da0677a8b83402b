"""What the launchers talk to: a real card, or a dry one that only counts."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from gpudrop.backend.array import Array
from gpudrop.backend.card import Card
from gpudrop.backend.dtypes import BFLOAT16, FLOAT16, FLOAT32, FLOAT64, INT8, DType

Argument = Array | int | float | bool | None
Grid = int | tuple[int, ...]

C_TYPES = {FLOAT64: "double", FLOAT32: "float", BFLOAT16: "bf16", FLOAT16: "f16"}
_INT8_GAIN = 3  # over 16 bits, as it is modelled for a GeForce card


class Kernel(NamedTuple):
    """One form of a kernel: a template's instance, such as `rmsnorm<bf16>`, in `kernels/<file>.cu`."""

    file: str
    name: str

    @classmethod
    def of(cls, file: str, function: str, *parameters: DType | int) -> "Kernel":
        listed = ", ".join(str(p) if isinstance(p, int) else C_TYPES[p] for p in parameters)
        return cls(file, f"{function}<{listed}>" if parameters else function)


class Launch(NamedTuple):
    kernel: Kernel
    threads: int
    shared: int


class Geometry(NamedTuple):
    grid: tuple[int, ...]
    block: tuple[int, ...]
    shared: int


class Launcher(Protocol):
    card: Card

    def launch(self, kernel: Kernel, grid: Grid, threads: int, *arguments: Argument, shared: int = 0) -> None:
        """Start a kernel. `None` is a null pointer, and an empty grid launches nothing."""

    def launch_raw(self, kernel: Any, geometry: Geometry, *arguments: object) -> None:
        """Start a `cupy.RawKernel`, whose numbers are NumPy's and so have their types."""

    def gemm(self, a: Array, b: Array, out: Array, transpose_a: bool, transpose_b: bool, add: bool) -> None:
        """`ops.matmul`, for matrices with no empty side. It also takes int8 to int32, if only `b` is transposed."""


@dataclass
class DryLauncher:
    """Stands in during a dry run, in which launchers still take their workspace but nothing runs."""

    card: Card
    launches: list[Launch] = field(default_factory=list)
    flops: int = 0  # of the products, with those in int8 as the floats that would take as long

    def launch(self, kernel: Kernel, grid: Grid, threads: int, *arguments: Argument, shared: int = 0) -> None:
        self.launches.append(Launch(kernel, threads, shared))

    def launch_raw(self, kernel: Any, geometry: Geometry, *arguments: object) -> None:
        """Nothing runs, or is compiled."""

    def gemm(self, a: Array, b: Array, out: Array, transpose_a: bool, transpose_b: bool, add: bool) -> None:
        flops = 2 * out.size * a.shape[-2 if transpose_a else -1]
        self.flops += flops // _INT8_GAIN if a.dtype == INT8 else flops
