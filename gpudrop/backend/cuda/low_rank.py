"""Adapters' products, by cuBLAS. Their `b` are spread out as the blocks of a diagonal, so that they share each one."""

from gpudrop.backend.array import Array
from gpudrop.backend.cuda.device import Launcher
from gpudrop.backend.cuda.elementwise import binary
from gpudrop.backend.cuda.matmul import matmul
from gpudrop.backend.cuda.reduce import sum_middle


def low_rank(gpu: Launcher, low: Array, b: Array, scales: Array, out: Array) -> None:
    matmul(gpu, low, diagonal(gpu, b, scales), out, True, True, False)


def low_rank_backward(
    gpu: Launcher, dout: Array, low: Array, b: Array, scales: Array, dlow: Array, db: Array | None
) -> None:
    matmul(gpu, diagonal(gpu, b, scales), dout, dlow, True, True, False)
    if db is not None:
        spread = db.like((*scales.shape[:2], b.shape[1]))
        matmul(gpu, dout, low, spread.reshape(b.shape[0], low.shape[0]), True, True, False)
        binary(gpu, spread, scales, spread, "mul")
        sum_middle(gpu, spread, db)


def diagonal(gpu: Launcher, b: Array, scales: Array) -> Array:
    (outputs, adapters, _), rank = scales.shape, b.shape[1]
    spread = b.like((outputs, adapters, rank))
    binary(gpu, b.reshape(outputs, 1, rank), scales, spread, "mul")
    return spread.reshape(outputs, adapters * rank)
