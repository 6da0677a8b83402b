"""Launches of `kernels/rope.cu` and `qkv.cu`."""

from gpudrop.backend.array import Array
from gpudrop.backend.cuda.device import WARP, Kernel, Launcher, blocks, long_runs, row_packs
from gpudrop.backend.cuda.sums import partial_sums
from gpudrop.backend.ops import Heads

_THREADS, _PACK = 128, 4


def rope(
    gpu: Launcher, x: Array, positions: Array, cos_sin: Array, out: Array, rotated: int, inverse: bool
) -> None:
    (rows, width), size = x.shape, cos_sin.shape[1]
    kernel, grid = Kernel.of("rope", "rope", x.dtype), row_packs(rows, width, cos_sin.dtype)
    gpu.launch(kernel, *grid, x, positions, cos_sin, out, width, rotated, size, inverse)


def qkv(
    gpu: Launcher,
    x: Array,
    out: Array,
    heads: Heads,
    positions: Array | None,
    cos_sin: Array | None,
    bias: Array | None,
    query_gain: Array | None,
    key_gain: Array | None,
    eps: float,
    value_norm: bool,
) -> None:
    across, lanes, packs = _threads(heads)
    arrays = x, bias, query_gain, key_gain, positions, cos_sin, out
    kernel = Kernel.of("qkv", "qkv", x.dtype, packs)
    gpu.launch(kernel, x.shape[0] * across, _THREADS, *arrays, *heads, lanes, eps, value_norm)


def qkv_backward(
    gpu: Launcher,
    dout: Array,
    dx: Array,
    heads: Heads,
    positions: Array | None,
    cos_sin: Array | None,
    bias: Array | None,
    query_gain: Array | None,
    key_gain: Array | None,
    eps: float,
    value_norm: bool,
    x: Array | None,
    dbias: Array | None,
    dquery_gain: Array | None,
    dkey_gain: Array | None,
    add: bool,
) -> None:
    rows, (across, lanes, packs) = dout.shape[0], _threads(heads)
    kernel, (runs, each) = Kernel.of("qkv", "qkv_backward", dout.dtype, packs), long_runs(rows)
    sums = (dbias, runs), (dquery_gain, runs * heads.query), (dkey_gain, runs * heads.kv)
    with partial_sums(gpu, *sums, add=add) as partials:
        arrays = dout, x, bias, query_gain, key_gain, positions, cos_sin, dx, *partials
        gpu.launch(kernel, runs * across, _THREADS, *arrays, rows, each, *heads, lanes, eps, value_norm)


def _threads(heads: Heads) -> tuple[int, int, int]:
    """The blocks for a row, the lanes for a slice of a head, which are a power of two, and the packs for a lane."""
    packs = 2 if heads.size <= 2 * _PACK * WARP else 4
    lanes = min(1 << (blocks(heads.size, packs * _PACK) - 1).bit_length(), WARP)
    slices = (heads.query + 2 * heads.kv) * blocks(heads.size, lanes * packs * _PACK)
    return blocks(slices * lanes, _THREADS), lanes, packs
