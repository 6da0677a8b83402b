"""Matrix products by cuBLAS, plain and adapters', and launches of `kernels/dropped_matmul.cu`."""

from gpudrop.backend.array import Array
from gpudrop.backend.card import Card
from gpudrop.backend.cuda.device import WARP, Kernel, Launcher, blocks, flat_packs
from gpudrop.backend.cuda.dropout import dropout
from gpudrop.backend.cuda.elementwise import binary
from gpudrop.backend.cuda.sums import sum_middle
from gpudrop.backend.dtypes import FLOAT32
from gpudrop.backend.ops import Mask, each_adapter

# The most that each form takes. Beyond them, a warp's sums for `da` would outgrow its registers.
RANKS = (16, 32, 64)
_MOST_ADAPTERS = 3  # as query, key and value have
_OWN_ROWS, _WARP_ROWS, _STRIP = 64, 16, 64
_ENOUGH_WARPS = 1536  # a constant, not the card's size: the parts decide the order of a sum
_FEWEST_COLUMNS, _FEWEST_TOKENS = 256, 128  # of a part. With less, its sums would rival x in bytes.


def matmul(
    gpu: Launcher, a: Array, b: Array, out: Array, transpose_a: bool, transpose_b: bool, add: bool
) -> None:
    if a.size and b.size:
        gpu.gemm(a, b, out, transpose_a, transpose_b, add)
    elif not add:
        out.clear()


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
    """The adapters' `b`, spread out as the blocks of a diagonal, so that they share each product."""
    (outputs, adapters, _), rank = scales.shape, b.shape[1]
    spread = b.like((outputs, adapters, rank))
    binary(gpu, b.reshape(outputs, 1, rank), scales, spread, "mul")
    return spread.reshape(outputs, adapters * rank)


def dropped_matmul(
    gpu: Launcher,
    x: Array,
    a: Array,
    low: Array,
    adapters: int,
    cursor: Array,
    mask: Mask,
    flag: Array | None,
    stride: int | None,
) -> None:
    """What the kernel does not take goes to cuBLAS, with a dropped copy for each adapter."""
    (tokens, width), rank = x.shape, a.shape[0] // adapters
    stride = stride or x.size
    if not _takes(gpu.card, adapters, rank, a, x):
        for rows, own in each_adapter(adapters, rank, mask, stride):
            matmul(gpu, a[rows], _dropped(gpu, x, cursor, own, flag), low[rows], False, True, False)
        return
    across, warps = blocks(tokens, _OWN_ROWS), adapters * _OWN_ROWS // _WARP_ROWS
    count, each = _parts(width, across * warps, _FEWEST_COLUMNS)
    parts = low.like((count, *low.shape), FLOAT32)
    kernel = Kernel.of("dropped_matmul", "dropped_matmul", x.dtype, form_for(rank))
    arguments = x, a, parts, flag, tokens, width, rank, each, cursor, *mask, stride
    gpu.launch(kernel, (across, count), warps * WARP, *arguments)
    _add_parts(gpu, parts, low, add=False)


def dropped_matmul_backward(
    gpu: Launcher,
    dlow: Array,
    x: Array | None,
    a: Array,
    da: Array | None,
    dx: Array | None,
    adapters: int,
    cursor: Array,
    mask: Mask,
    add: bool,
    stride: int | None,
) -> None:
    tokens, width, rank = dlow.shape[1], a.shape[1], a.shape[0] // adapters
    stride = stride or tokens * width
    if not _takes(gpu.card, adapters, rank, a, x, dx):
        for rows, own in each_adapter(adapters, rank, mask, stride):
            if x is not None and da is not None:
                matmul(gpu, dlow[rows], _dropped(gpu, x, cursor, own), da[rows], False, False, add)
            if dx is not None:
                _add_term(gpu, dlow[rows], a[rows], dx, cursor, own, first=rows.start == 0)
        return
    strips, form = blocks(width, _STRIP), form_for(rank)
    count, each = _parts(tokens, strips * adapters, _FEWEST_TOKENS)
    parts = None if da is None else da.like((count, *da.shape))
    # For each warp: its strip of `a`, and a turn's `dlow` and term of `dx`.
    shared = adapters * (form * _STRIP + form * _WARP_ROWS + _WARP_ROWS * _STRIP) * a.dtype.itemsize
    kernel = Kernel.of("dropped_matmul", "dropped_matmul_backward", a.dtype, form)
    arguments = dlow, x, a, parts, dx, tokens, width, rank, each, cursor, *mask, stride
    gpu.launch(kernel, (strips, count), adapters * WARP, *arguments, shared=shared)
    if parts is not None and da is not None:
        _add_parts(gpu, parts, da, add=add)


def _takes(card: Card, adapters: int, rank: int, a: Array, *others: Array | None) -> bool:
    aligned = a.shape[1] % 8 == 0 and all(array is None or array.offset % 16 == 0 for array in (a, *others))
    fits = adapters <= _MOST_ADAPTERS and rank <= RANKS[-1]
    return card.arch >= 75 and a.dtype.itemsize == 2 and aligned and fits


def form_for(rank: int) -> int:
    return min(form for form in RANKS if form >= rank)


def _parts(length: int, warps: int, fewest: int) -> tuple[int, int]:
    """How many parts a sum is cut into, and their length, if each gives work to so many `warps`."""
    wanted = blocks(_ENOUGH_WARPS, max(warps, 1))
    each = max(blocks(length, wanted * 64) * 64, fewest)
    return blocks(length, each), each


def _add_parts(gpu: Launcher, parts: Array, out: Array, *, add: bool) -> None:
    kernel = Kernel.of("dropped_matmul", "add_parts", out.dtype)
    gpu.launch(kernel, *flat_packs(out.size, parts.dtype), parts, out, out.size, parts.shape[0], add)


def _dropped(gpu: Launcher, x: Array, cursor: Array, mask: Mask, flag: Array | None = None) -> Array:
    out = x.like()
    dropout(gpu, x, out, cursor, mask, flag)
    return out


def _add_term(
    gpu: Launcher, dlow: Array, a: Array, dx: Array, cursor: Array, mask: Mask, *, first: bool
) -> None:
    term = dx if first else dx.like()
    matmul(gpu, dlow, a, term, True, False, False)
    dropout(gpu, term, term, cursor, mask, None)
    if not first:
        binary(gpu, dx, term, dx, "add")
