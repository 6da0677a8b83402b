"""Launches of `kernels/embedding.cu`."""

from gpudrop.backend.array import Array
from gpudrop.backend.cuda.device import Kernel, Launcher
from gpudrop.backend.cuda.dropout import NO_MASK, dropout
from gpudrop.backend.cuda.gpu import Gpu
from gpudrop.backend.cuda.grids import WARP, blocks, pack, row_packs
from gpudrop.backend.ops import Mask

_BUCKET_WARPS, _BUCKET_PACKS = 4, 4


def embedding(
    gpu: Launcher,
    table: Array,
    ids: Array,
    out: Array,
    cursor: Array | None,
    mask: Mask | None,
    flag: Array | None,
) -> None:
    """Of a table on the host, only the rows that are wanted cross to the card."""
    if table.on_host and not table.memory.is_pinned:  # which the card cannot reach
        if isinstance(gpu, Gpu):
            out.write(gpu.on_host(table)[ids.read()])
        if cursor is not None and mask is not None:
            dropout(gpu, out, out, cursor, mask, flag)
        return
    rows, width = out.shape
    kernel = Kernel.of("embedding", "embedding", table.dtype)
    gpu.launch(
        kernel, *row_packs(rows, width, out.dtype), table, ids, out, flag, width, cursor, *(mask or NO_MASK)
    )


def embedding_backward(
    gpu: Launcher,
    dout: Array,
    ids: Array,
    order: Array,
    bucket_ends: Array,
    dtable: Array,
    cursor: Array | None,
    mask: Mask | None,
) -> None:
    rows, width = dout.shape
    kernel = Kernel.of("embedding", "embedding_backward", dout.dtype)
    grid = rows, blocks(width, _BUCKET_PACKS * WARP * pack(dout.dtype))
    gpu.launch(
        kernel,
        grid,
        _BUCKET_WARPS * WARP,
        dout,
        ids,
        order,
        bucket_ends,
        dtable,
        width,
        cursor,
        *(mask or NO_MASK),
    )
