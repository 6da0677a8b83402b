"""Launches of `kernels/flash_attention.cu` on tensor cores, and of `attention.cu` for whatever those do not take."""

from typing import NamedTuple

from gpudrop.backend.array import Array
from gpudrop.backend.card import Card
from gpudrop.backend.cuda.device import Argument, Kernel, Launcher, blocks, row_packs, warp_rows
from gpudrop.backend.cuda.dropout import NO_MASK
from gpudrop.backend.ops import Heads, Mask, Scoring


class _Form(NamedTuple):
    """How a pass fits into 255 registers a thread, and if it can, into half of a multiprocessor's shared memory."""

    step: int  # the rows of a streamed tile, whose scores are in registers
    parked: int = 0  # the columns of each of the block's own operands that are kept in shared memory
    slices: int = 1  # the blocks that each make all the scores again, and a part of the result's columns


class _Team(NamedTuple):
    """As `Team` in `kernels/common/tiles.cuh`. A form counts the columns of one part."""

    threads: int = 128
    rows: int = 64  # that a block owns
    parts: int = 1  # the warps that share the columns of each row


PASSES = ("flash_forward", "flash_backward_queries", "flash_backward_keys")
_FORMS_IN_64_KIB = {
    32: (_Form(64), _Form(64), _Form(64)),
    64: (_Form(64), _Form(64), _Form(32)),
    96: (_Form(32), _Form(32), _Form(32, parked=16)),
    128: (_Form(32), _Form(32), _Form(16, parked=48)),
    256: (_Form(16, slices=2), _Form(16, parked=128, slices=2), _Form(16, parked=112, slices=4)),
}
_FORMS = _FORMS_IN_64_KIB | {
    64: (_Form(64), _Form(64), _Form(64)),
    256: (_Form(16), _Form(16, parked=192), _Form(16, parked=192, slices=2)),
    512: (_Form(16), _Form(16), _Form(16, parked=48)),
}
HEAD_SIZES = tuple(_FORMS)
_TILES_A_SHARE = 3  # of the longest block. With less, writing the share would take longer than making it.
_ENOUGH_BLOCKS = 384  # a constant, not the card's count of SMs: the split decides the order of a sum


def attention(
    gpu: Launcher,
    qkv: Array,
    starts: Array,
    ends: Array,
    out: Array,
    lse: Array,
    heads: Heads,
    scoring: Scoring,
    cursor: Array | None,
    mask: Mask | None,
) -> None:
    arrays = qkv, starts, ends, out, lse
    if _suits_tensor_cores(gpu.card, heads, qkv, out):
        _launch_flash(gpu, "flash_forward", qkv, heads, scoring, heads.query, arrays, cursor, mask)
    else:
        _launch_plain(gpu, "attention", qkv, heads, scoring, heads.query, arrays, cursor, mask)


def attention_backward(
    gpu: Launcher,
    dout: Array,
    qkv: Array,
    out: Array,
    lse: Array,
    starts: Array,
    ends: Array,
    dqkv: Array,
    heads: Heads,
    scoring: Scoring,
    cursor: Array | None,
    mask: Mask | None,
) -> None:
    if _suits_tensor_cores(gpu.card, heads, dout, qkv, out, dqkv):
        _flash_backward(gpu, dout, qkv, out, lse, starts, ends, dqkv, heads, scoring, cursor, mask)
    else:
        delta = lse.like()
        of_queries = dout, qkv, out, lse, starts, ends, dqkv, delta
        of_keys = dout, qkv, lse, delta, starts, ends, dqkv
        _launch_plain(
            gpu, "attention_backward_queries", qkv, heads, scoring, heads.query, of_queries, cursor, mask
        )
        _launch_plain(gpu, "attention_backward_keys", qkv, heads, scoring, heads.kv, of_keys, cursor, mask)


def _launch_plain(
    gpu: Launcher,
    function: str,
    qkv: Array,
    heads: Heads,
    scoring: Scoring,
    owners: int,
    arrays: tuple[Array, ...],
    cursor: Array | None,
    mask: Mask | None,
) -> None:
    """A warp for each token in each of `owners` heads."""
    batch, length, _ = qkv.shape
    tasks = batch * owners * length
    kernel = Kernel.of("attention", function, qkv.dtype, int(cursor is not None))
    sizes = tasks, length, *heads, *scoring.reach(length), scoring.factor(heads)
    gpu.launch(kernel, *warp_rows(tasks, heads.size), *arrays, *sizes, cursor, *(mask or NO_MASK))


def _suits_tensor_cores(card: Card, heads: Heads, *arrays: Array) -> bool:
    whole_accesses = all(array.dtype.itemsize == 2 and array.offset % 16 == 0 for array in arrays)
    return card.arch >= 75 and heads.size in _forms(card) and whole_accesses


def _flash_backward(
    gpu: Launcher,
    dout: Array,
    qkv: Array,
    out: Array,
    lse: Array,
    starts: Array,
    ends: Array,
    dqkv: Array,
    heads: Heads,
    scoring: Scoring,
    cursor: Array | None,
    mask: Mask | None,
) -> None:
    batch, length, width = qkv.shape
    summaries = lse.like((*lse.shape, 2))
    of_queries = dout, qkv, out, lse, starts, ends, dqkv, summaries
    _launch_flash(gpu, "flash_backward_queries", qkv, heads, scoring, heads.query, of_queries, cursor, mask)

    splits, kv_width = _splits(batch, length, heads, scoring), 2 * heads.kv * heads.size
    shares = None if splits == 1 else lse.like((batch, length, splits, kv_width))
    of_keys = dout, qkv, summaries, starts, ends, dqkv, shares, splits
    _launch_flash(gpu, "flash_backward_keys", qkv, heads, scoring, heads.kv * splits, of_keys, cursor, mask)
    if shares is not None:
        kernel = Kernel.of("flash_attention", "flash_add_shares", qkv.dtype)
        gpu.launch(
            kernel, *row_packs(batch * length, kv_width, shares.dtype), shares, dqkv, splits, kv_width, width
        )


def _forms(card: Card) -> dict[int, tuple[_Form, _Form, _Form]]:
    return _FORMS_IN_64_KIB if card.shared_bytes <= 64 * 2**10 else _FORMS


def _team(heads: Heads) -> _Team:
    return _Team(threads=256, rows=32, parts=4) if heads.size > 256 else _Team()


def _splits(batch: int, length: int, heads: Heads, scoring: Scoring) -> int:
    """Among how many blocks the work for some keys is shared: enough to fill a card, if each is left enough to do."""
    rows = _team(heads).rows
    tiles = blocks(length, rows)
    longest = min(blocks(rows + sum(scoring.reach(length)), rows), tiles)
    most = blocks(longest * heads.query // heads.kv, _TILES_A_SHARE)
    return min(blocks(_ENOUGH_BLOCKS, max(batch * heads.kv * tiles, 1)), most)


def _launch_flash(
    gpu: Launcher,
    function: str,
    qkv: Array,
    heads: Heads,
    scoring: Scoring,
    owners: int,
    arguments: tuple[Argument, ...],
    cursor: Array | None,
    mask: Mask | None,
) -> None:
    """A block for every team's rows of each of a sequence's `owners`, and for each slice of the result."""
    (batch, length, _), size, team = qkv.shape, heads.size, _team(heads)
    step, parked, slices = _forms(gpu.card)[size][PASSES.index(function)]
    # Two stages of two streamed tiles, the keys pass's two floats for each of their rows, and the parked columns.
    stage = step * (2 * size * qkv.dtype.itemsize + (8 if function == "flash_backward_keys" else 0))
    own = team.rows * team.parts * parked * qkv.dtype.itemsize
    shared = 2 * stage + (1 if function == "flash_forward" else 2) * own
    if team.parts > 1:  # and where the parts' float scores meet
        shared += team.rows * team.parts * step * 4
    columns, drops = size // team.parts, int(cursor is not None)
    kernel = Kernel.of(
        "flash_attention", function, qkv.dtype, size, step, columns - parked, columns // slices, drops
    )
    grid = batch * owners * blocks(length, team.rows), slices
    sizes = length, heads.query, heads.kv, *scoring.reach(length), scoring.factor(heads)
    gpu.launch(kernel, grid, team.threads, *arguments, *sizes, cursor, *(mask or NO_MASK), shared=shared)
