"""The cases that a card is checked with: quick, yet with several blocks, several turns and ragged ends."""

from collections.abc import Iterator

from gpudrop.backend.cuda.attention import HEAD_SIZES
from gpudrop.backend.cuda.products import RANKS
from gpudrop.backend.dtypes import DType, wide
from gpudrop.backend.ops import CHUNK, WIDEST_NORMED_HEAD, DeltaHeads, Halves, Heads, Scoring
from gpudrop.selfcheck.case import Case
from gpudrop.selfcheck.samples import Samples, runs

USUAL_HEAD_SIZE = 64

_ODD_HEAD_SIZE = 46  # stands for all those that the tensor cores do not take
_PARAMETERS = (46, CHUNK + 65, 4096)
_WINDOWED = Scoring(window=70, scale=0.1)
_BROADCAST = (33, 264), (264,)


def every_head_size(dtype: DType) -> tuple[int, ...]:
    """In the wide dtypes one form serves all sizes."""
    if dtype == wide(dtype):
        return USUAL_HEAD_SIZE, _ODD_HEAD_SIZE
    return *HEAD_SIZES, _ODD_HEAD_SIZE


def training_cases(dtype: DType, head_size: int) -> Iterator[Case]:
    """For the kernels that train and evaluate a decoder, and for no others."""
    samples = Samples(dtype)
    yield from samples.matmul(136, 200, 264)
    yield from samples.embedding(150, 11, 264, frozen=False)
    yield from samples.embedding(30, 11, 264, frozen=False, dropped=True)
    yield from samples.rmsnorm(14, 520)
    yield from samples.rope(40, Heads(4, 2, head_size))
    yield from _attention(samples, head_size)
    yield from samples.swiglu(9, 2312)
    yield from samples.cross_entropy(7, 9001, 7)
    yield from samples.clip(_PARAMETERS)
    yield from (case for case in samples.optimizer(_PARAMETERS) if case.op != "sgd")
    yield from samples.fingerprint(_PARAMETERS)
    if dtype != wide(dtype):
        yield from _elementwise(dtype, "unary", "copy")  # makes the 16-bit weights
    yield from _elementwise(wide(dtype), "binary", "add")  # joins two gradients of one tensor


def varied_cases(dtype: DType, head_size: int) -> Iterator[Case]:
    """For the further forms that frozen weights, or a decoder other than Llama, may need."""
    samples = Samples(dtype)
    yield from samples.rmsnorm(14, 520, varied=True)
    yield from samples.embedding(150, 11, 264)
    yield from samples.low_rank(40, 8, (136, -24, 72))
    yield from samples.dequantize(256, 72, Halves(64, 48))
    yield from samples.dropout(9001)
    yield from samples.reduce(2, 100, 72)
    yield from samples.strided((3, 5, 7, 40), (slice(None, None, -2), slice(1, 4)), (2, 0, 3, 1))
    yield from samples.qkv(40, Heads(4, 2, head_size))
    yield from samples.swiglu(20, 2312, varied=True)
    yield from samples.cross_entropy(7, 9001, 7, 3.0)
    yield from _elementwise(dtype, "binary", "mul")


def int8_cases(dtype: DType) -> Iterator[Case]:
    """Rows that are few, as in decoding, may get another of cuBLAS's kernels."""
    yield from Samples(dtype).int8(150, 1100, 200, 12)
    yield from Samples(dtype).int8(1, 128, 64)


def recurrent_cases(dtype: DType) -> Iterator[Case]:
    """For layers that have a state, and for users' own."""
    samples = Samples(dtype)
    yield from samples.convolution(runs([5, 70, -3], [78]), 136, 4)
    yield from samples.convolution(runs([5, 70, -3]), 72, 7, gated=True)
    yield from samples.delta(runs([40, 27, -3]), DeltaHeads(1, 2, 128, 72))
    yield from samples.gated_norm(70, 128)
    for each in dict.fromkeys((dtype, wide(dtype))):  # for their gates and decays
        yield from _elementwise(each, "unary", "softplus")
        yield from _elementwise(each, "unary_backward", "softplus")
        yield from Samples(each).reduce(1, 100, 8)
        yield from Samples(each).reduce(9, 128, 1)


def muon_cases(dtype: DType) -> Iterator[Case]:
    yield from Samples(dtype).muon(2, 40, 840)
    yield from Samples(dtype).muon(1, 65, 46)


def dropped_attention_cases(dtype: DType, head_size: int) -> Iterator[Case]:
    """For the forms that drop attention's probabilities, and the check of their output."""
    samples = Samples(dtype)
    yield from samples.attention(runs([130], [5, 70, -55]), Heads(2, 1, head_size), dropped=True)
    yield from (case for case in samples.dropout(9001) if case.op == "flag_nonfinite")


def dropped_adapter_cases(dtype: DType, rank: int) -> Iterator[Case]:
    """For the forms that drop adapters' inputs. A width that is no multiple of 8 goes to cuBLAS."""
    samples = Samples(dtype)
    tested = min(rank, RANKS[-1])
    yield from samples.dropped_matmul(150, 296, tested, 3)
    yield from samples.dropped_matmul(9, 46, tested, 2)


def all_cases(dtype: DType, head_sizes: tuple[int, ...]) -> Iterator[Case]:
    """For every op."""
    samples = Samples(dtype)
    first, *others = head_sizes
    yield from training_cases(dtype, first)
    yield from varied_cases(dtype, first)
    yield from recurrent_cases(dtype)
    yield from muon_cases(dtype)
    yield from int8_cases(dtype)
    for size in others:
        yield from _attention(samples, size)
    for size in head_sizes:
        yield from dropped_attention_cases(dtype, size)
    yield from samples.qkv(9, Heads(2, 1, WIDEST_NORMED_HEAD))
    for rank in RANKS:
        yield from dropped_adapter_cases(dtype, rank)
    yield from samples.decode(2, 1, 190, 200, Heads(4, 2, first))
    yield from samples.decode(1, 2, 190, 200, Heads(4, 2, first), _WINDOWED)
    for tokens in (7, 41):
        yield from samples.dequantize(70, 1216, Halves(10, 6), tokens)
    yield from samples.choose(3, 301)
    yield from samples.matmul(33, 72, 40, stack=(6,))
    yield from samples.softmax(7, 4501)
    yield from (case for case in samples.optimizer(_PARAMETERS) if case.op == "sgd")
    yield from samples.elementwise(*_BROADCAST)
    yield from samples.reduce(3, 9001, 1)
    yield from samples.transpose(65, 46)


def _attention(samples: Samples, size: int) -> Iterator[Case]:
    """The keys' gradient is summed in another way when query heads share them."""
    yield from samples.attention(runs([200]), Heads(2, 1, size))
    yield from samples.attention(runs([5, 70, -3], [60, -18]), Heads(2, 2, size))
    yield from samples.attention(runs([200]), Heads(1, 1, size), _WINDOWED)
    yield from samples.attention(runs([5, 90, -3]), Heads(1, 1, size), Scoring(causal=False))


def _elementwise(dtype: DType, op: str, kind: str) -> Iterator[Case]:
    cases = Samples(dtype).elementwise(*_BROADCAST)
    return (case for case in cases if (case.op, case.arguments["kind"]) == (op, kind))
