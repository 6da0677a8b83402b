"""Launches of `kernels/decode.cu` and `choose.cu`."""

from gpudrop.backend.array import Array
from gpudrop.backend.cuda.device import Kernel, Launcher, blocks, row_packs, threads_for, warp_rows
from gpudrop.backend.dtypes import wide
from gpudrop.backend.ops import Choice, Heads, Scoring

_ENOUGH_WARPS = 2048
_FEWEST_KEYS = 64  # of a part, when the cache is full

_CHOICE_THREADS = 512


def cache_store(gpu: Launcher, qkv: Array, positions: Array, cache: Array, heads: Heads) -> None:
    (batch, length, stride), (_, places, width) = qkv.shape, cache.shape
    kernel = Kernel.of("decode", "cache_store", qkv.dtype)
    gpu.launch(
        kernel,
        *row_packs(batch * length, width, qkv.dtype),
        qkv,
        positions,
        cache,
        length,
        places,
        width,
        stride,
    )


def decode(
    gpu: Launcher, qkv: Array, positions: Array, cache: Array, out: Array, heads: Heads, scoring: Scoring
) -> None:
    length, places = qkv.shape[1], cache.shape[1]
    queries, (behind, _) = positions.size * heads.query, scoring.reach(places)
    parts = min(blocks(behind + 1, _FEWEST_KEYS), blocks(_ENOUGH_WARPS, queries))
    states, mixed = (out.like((queries, parts, columns), wide(out.dtype)) for columns in (2, heads.size))
    gpu.launch(
        Kernel.of("decode", "decode_parts", qkv.dtype),
        *warp_rows(queries * parts, heads.size),
        *(qkv, positions, cache, states, mixed),
        *(queries * parts, parts, length, places, *heads, behind, scoring.factor(heads)),
    )
    merge = Kernel.of("decode", "decode_merge", qkv.dtype)
    gpu.launch(merge, *warp_rows(queries, heads.size), states, mixed, out, queries, parts, heads.size)


def choose(
    gpu: Launcher,
    logits: Array,
    words: Array,
    tokens: Array,
    log_probabilities: Array,
    choice: Choice,
    seen: Array | None,
) -> None:
    rows, vocab = logits.shape
    id_bits = 4 * blocks(vocab.bit_length(), 4)
    gpu.launch(
        Kernel.of("choose", "choose", logits.dtype),
        rows,
        threads_for(vocab, logits.dtype, _CHOICE_THREADS),
        *(logits, words, tokens, log_probabilities, seen, vocab, id_bits, *choice),
    )
