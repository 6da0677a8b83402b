"""What an op's launches go to, a real card or a dry one that only counts, and the shapes that they take."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from gpudrop.backend.array import Array
from gpudrop.backend.card import Card
from gpudrop.backend.dtypes import BFLOAT16, FLOAT16, FLOAT32, FLOAT64, INT8, DType

Argument = Array | int | float | bool | None
Grid = int | tuple[int, ...]

C_TYPES = {FLOAT64: "double", FLOAT32: "float", BFLOAT16: "bf16", FLOAT16: "f16"}
_INT8_GAIN = 3  # over 16 bits, as it is modelled for a GeForce card

WARP = 32
CHUNK_THREADS = 512
_THREADS = 256
_ROW_WARPS, _SLICE = 4, 128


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


# The launch shapes that several kernels share. Each has its counterpart in `kernels/common/`.


def blocks(count: int, each: int) -> int:
    return -(-count // each)


def pack(dtype: DType) -> int:
    """The elements in one 16-byte access."""
    return 16 // dtype.itemsize


def threads_for(width: int, dtype: DType, most: int) -> int:
    """Whole warps, with a thread for each pack of a row if that takes no more than `most`."""
    return min(max(blocks(width, WARP * pack(dtype)), 1) * WARP, most)


def flat_packs(size: int, dtype: DType) -> tuple[int, int]:
    """Grid and threads for `flat_pack`."""
    return blocks(size, _THREADS * pack(dtype)), _THREADS


def row_packs(rows: int, width: int, dtype: DType) -> tuple[int, int]:
    """Grid and threads for `RowPack`, with a row's packs spread evenly over its blocks."""
    if width == 0:
        return 0, WARP
    threads = threads_for(blocks(width, blocks(width, _THREADS * pack(dtype))), dtype, _THREADS)
    return rows * blocks(width, threads * pack(dtype)), threads


def short_runs(rows: int) -> tuple[int, int]:
    """The runs of rows, and their length, for a kernel with a block to a run, which leaves a row of partial sums.

    There are enough to fill a card. Were they shorter, the sums would add more than a tenth to the bytes moved.
    """
    each = max(blocks(rows, 1024), 5)
    return blocks(rows, each), each


def long_runs(rows: int) -> tuple[int, int]:
    """The same for wide 16-bit rows, which take several blocks each."""
    each = max(blocks(rows, 128), 16)
    return blocks(rows, each), each


def warp_rows(tasks: int, size: int) -> tuple[tuple[int, int], int]:
    """Grid and threads for `warp_task`, over rows of `size`."""
    return (blocks(tasks, _ROW_WARPS), blocks(size, _SLICE)), _ROW_WARPS * WARP
