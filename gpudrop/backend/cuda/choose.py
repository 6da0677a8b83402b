"""Launches of `kernels/choose.cu`."""

from gpudrop.backend.array import Array
from gpudrop.backend.cuda.device import Kernel, Launcher
from gpudrop.backend.cuda.grids import blocks, threads_for
from gpudrop.backend.ops import Choice

_THREADS = 512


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
        threads_for(vocab, logits.dtype, _THREADS),
        *(logits, words, tokens, log_probabilities, seen, vocab, id_bits, *choice),
    )
