"""The table of ops: the whole seam between the model and the backends.

The ops stand family by family. A family names the module of `cpu/`, and of `cuda/`, that implements its ops.

An op allocates no result: the caller passes the arrays that it fills. Each backend implements every op.
`T` is the dtype that the op runs in and `W` its wide partner; arithmetic is in `W`, rounded once on the way
out. Whatever changes from step to step (tokens, cursor, rate) is an array, so launches depend on shapes alone.
"""

from collections.abc import Iterator
from typing import Literal, NamedTuple

import numpy as np

from gpudrop.backend.array import Array, Shape
from gpudrop.backend.dispatch import op
from gpudrop.backend.dtypes import HostArray

IGNORE = -100  # the target that counts for nothing
CHUNK = 2**15  # elements of a parameter that are reduced together, before the chunks are added in order
WIDEST_NORMED_HEAD = 512  # what a warp holds of a head
WIDEST_GATED_HEAD = 256
MOST_TAPS = 8
WIDEST_DELTA_HEAD = 128  # of keys: a warp holds the state of 16 values in its registers
DELTA_CHUNK = 32  # tokens: a warp has a lane for each
DELTA_EPS = 1e-6
LEAST_LOG_DECAY = -40  # which forgets all, even in float64. Less would only cost a running sum its digits.
QUINTIC = 3.4445, -4.7750, 2.0315  # Muon's: steep at 0, at the price of singular values that end only near 1
LEAST_NORM = 1e-7
NF4_BLOCK, NF4_NESTED = 64, 256  # the elements that share a maximum, and the maxima that share a nested one
NF4_TABLES = NF4_NESTED + 16 + 1
INT8_BLOCK, INT8_MOST = 64, 127  # the columns that are rotated together, and the largest code

Unary = Literal["copy", "relu", "gelu", "silu", "tanh", "sqrt", "exp", "log", "sigmoid", "softplus"]
Binary = Literal["add", "sub", "mul", "div", "keep", "drop", "min", "max", "less", "at_most"]
Slices = tuple[slice, ...]  # of the first axes of an array


class Heads(NamedTuple):
    """A row of `qkv` holds all the query heads, then the key heads, then the value heads."""

    query: int
    kv: int
    size: int


class DeltaHeads(NamedTuple):
    """A row of `qkv` holds `key` query heads, as many key heads, and then the value heads."""

    key: int
    value: int
    key_size: int
    value_size: int


class Scoring(NamedTuple):
    """Which keys of its document a query scores, and the factor on those scores."""

    causal: bool = True  # no key after the query
    window: int | None = None  # only keys that are fewer than this many places from the query
    scale: float | None = None  # positive; by default `1 / sqrt(head size)`

    def reach(self, length: int) -> tuple[int, int]:
        """How many keys a query may see behind it and ahead of it, in a row of this length."""
        behind = min(self.window or length, length) - 1
        return behind, 0 if self.causal else behind

    def factor(self, heads: Heads) -> float:
        return heads.size**-0.5 if self.scale is None else self.scale


class Halves(NamedTuple):
    """transformers keeps the first `turned` rows of each head as two halves, which gpudrop interleaves."""

    head_size: int = 1
    turned: int = 0

    def stored_rows(self, rows: int) -> HostArray:
        """Which of ours each of its rows is."""
        within = np.r_[0 : self.turned : 2, 1 : self.turned : 2, self.turned : self.head_size]
        return np.add.outer(np.arange(0, rows, self.head_size), within).ravel()


class Mask(NamedTuple):
    """It goes with a `cursor`, an array from `rng.cursor_at` that has a position, a threshold and a scale.

    Element `i` is the scale if word `position + offset + i` of the stream `key` reaches the threshold, else 0.
    """

    key: int
    offset: int


class Choice(NamedTuple):
    """How a token is chosen, in transformers' order: the penalty, the temperature, top-k, top-p and min-p."""

    factor: float  # log2(e) / temperature, or 0 to take the likeliest
    top_k: int = 0  # below the vocabulary's size; 0 keeps all
    top_p: int = 0  # a fraction of 2^64; 0 keeps all
    least_odds: int = 0  # where the likeliest token has 2^40
    penalty: float = 1.0


def each_adapter(adapters: int, rank: int, mask: Mask, stride: int) -> Iterator[tuple[slice, Mask]]:
    """For `dropped_matmul`: each adapter's rows of `a`, and its own mask."""
    for index in range(adapters):
        yield slice(index * rank, (index + 1) * rank), Mask(mask.key, mask.offset + index * stride)


@op("products", updates="out")
def matmul(
    a: Array, b: Array, out: Array, transpose_a: bool = False, transpose_b: bool = False, add: bool = False
) -> None:
    """`out = a @ b`, or with `add`, `out += a @ b`. Matrices `a` and `b` are T; `out` is T or W.

    All three may be stacks of matrices, with the same leading axes.
    """


@op("products", writes="out")
def low_rank(low: Array, b: Array, scales: Array, out: Array) -> None:
    """Each adapter's columns of `out` are `scale * low.T @ b.T`, of its own rows of `low` and of `b`; others are 0.

    `low` is `[adapters * rank, tokens]` and `b` is `[out, rank]`, in T. `scales` `[out, adapters, 1]` (W) has each
    adapter's scale at its outputs, which are one run after those of the adapter before, and 0 elsewhere.
    """


@op("products", writes="dlow db")
def low_rank_backward(
    dout: Array, low: Array, b: Array, scales: Array, dlow: Array, db: Array | None = None
) -> None:
    """The gradient of `low_rank`. `db` is W."""


@op("products", writes="low", updates="flag")
def dropped_matmul(
    x: Array,
    a: Array,
    low: Array,
    adapters: int,
    cursor: Array,
    mask: Mask,
    flag: Array | None = None,
    stride: int | None = None,
) -> None:
    """Each adapter's rows of `low` are `a @ dropout(x).T`, of its own rows of `a` and with its own mask.

    `x` is `[tokens, in]`, `a` is `[adapters * rank, in]` and `low` is `[adapters * rank, tokens]`, in T. The masks
    begin `stride` words apart, and by default lie end to end. The `flag` is as `dropout` leaves it.
    """


@op("products", writes="dx", updates="da")
def dropped_matmul_backward(
    dlow: Array,
    x: Array | None,
    a: Array,
    da: Array | None,
    dx: Array | None,
    adapters: int,
    cursor: Array,
    mask: Mask,
    add: bool = False,
    stride: int | None = None,
) -> None:
    """The gradient of `dropped_matmul`. Only `da` (W) needs `x`. It is overwritten or, with `add`, added to.

    The adapters' terms of `dx` are rounded to T, and so is their sum after each.
    """


@op("quantized", writes="out")
def dequantize(
    codes: Array, maxima: Array, nested: Array | None, tables: Array, out: Array, halves: Halves
) -> None:
    """A matrix in T from its NF4 `codes`, two to a byte: each is a level, times the maximum of its block, in float32.

    Given `nested`, a maximum is a byte that stands for `table[byte] * nested + offset`. `tables` holds that table,
    the 16 levels and the offset.
    """


@op("quantized", updates="out")
def nf4_matmul(
    x: Array,
    codes: Array,
    maxima: Array,
    nested: Array | None,
    tables: Array,
    out: Array,
    columns: range,
    halves: Halves,
    add: bool = False,
) -> None:
    """`out[:, columns] = x @ matrix.T`, or with `add`, `+=`, for the matrix of `dequantize`. It suits a few tokens."""


@op("quantized", writes="out")
def int8_matmul(
    x: Array,
    codes: Array,
    factors: Array,
    out: Array,
    low: Array | None = None,
    b: Array | None = None,
    scales: Array | None = None,
) -> None:
    """`out = ((q(x @ H) @ codes.T) * factors) @ H`, plus any adapters' `low_rank(low, b, scales)`.

    `H` is block-diagonal, of Hadamard's blocks of `INT8_BLOCK` over 8, and so its own inverse. `q` rounds each row to
    a 127th of its peak, and the sums are exact. `codes` is int8, with both sides padded to whole blocks, and its
    rows' `factors` are float32. A row that is not finite gives a row of NaNs.
    """


@op("quantized", updates="dx")
def int8_matmul_backward(
    dy: Array,
    codes: Array,
    factors: Array,
    dx: Array,
    dlow: Array | None = None,
    a: Array | None = None,
    add: bool = False,
) -> None:
    """`dx = (q((dy @ H) * factors) @ codes) @ H`, plus any `dlow.T @ a`. With `add`, it is added to `dx`."""


@op("attention", writes="out lse")
def attention(
    qkv: Array,
    starts: Array,
    ends: Array,
    out: Array,
    lse: Array,
    heads: Heads,
    scoring: Scoring,
    cursor: Array | None = None,
    mask: Mask | None = None,
) -> None:
    """Query `t` of `qkv` `[batch, length, width]` sees the keys of its document that `scoring` lets it reach.

    The document runs from `starts[t]` up to, not including, `ends[t]`; neither falls along a row. For padding they
    are `t + 1` and `t`, and the output is zero. `lse` is the log-sum-exp of each query's scores,
    `[batch, query heads, length]` in W. A mask drops probabilities as `rng.attention_kept` says, head after head.
    """


@op("attention", writes="dqkv")
def attention_backward(
    dout: Array,
    qkv: Array,
    out: Array,
    lse: Array,
    starts: Array,
    ends: Array,
    dqkv: Array,
    heads: Heads,
    scoring: Scoring,
    cursor: Array | None = None,
    mask: Mask | None = None,
) -> None:
    """The gradient of `attention`."""


@op("decoding", updates="cache")
def cache_store(qkv: Array, positions: Array, cache: Array, heads: Heads) -> None:
    """Copy each token's keys and values to `cache` `[batch, places, 2 * kv * size]`, at its position modulo `places`.

    The positions of a row rise by one. Of two tokens for one place, the later has it.
    """


@op("decoding", writes="out")
def decode(qkv: Array, positions: Array, cache: Array, out: Array, heads: Heads, scoring: Scoring) -> None:
    """Causal attention over the keys in `qkv` and, for the positions before a row's first, those in the `cache`.

    A query sees no more keys than the cache has places.
    """


@op("decoding", writes="tokens log_probabilities", updates="logits seen")
def choose(
    logits: Array,
    words: Array,
    tokens: Array,
    log_probabilities: Array,
    choice: Choice,
    seen: Array | None = None,
) -> None:
    """Draw a token from each row of `logits` (W, taken as float32) by its random word, alike on every backend.

    Of equal logits the lower id counts as likelier. The `log_probabilities` (float32) are those of the draw. A row
    that is not finite gets token 0 and NaN. The logits of tokens that are `seen` (a byte each) are penalized in
    place, and the chosen token becomes one of them.
    """


@op("rotary", writes="out")
def rope(x: Array, positions: Array, cos_sin: Array, out: Array, rotated: int, inverse: bool = False) -> None:
    """Rotate adjacent pairs in the first `rotated` columns of `x` `[rows, heads * size]`; copy the rest.

    Row `p` of `cos_sin` (W) holds the cosine and sine of each of a head's pairs at position `p`.
    The inverse rotation is the gradient.
    """


@op("rotary", writes="out")
def qkv(
    x: Array,
    out: Array,
    heads: Heads,
    positions: Array | None = None,
    cos_sin: Array | None = None,
    bias: Array | None = None,
    query_gain: Array | None = None,
    key_gain: Array | None = None,
    eps: float = 0.0,
    value_norm: bool = False,
) -> None:
    """Add the `bias`, take the RMS norm of each query and key, and turn those as `rope` does. Each step is optional.

    With the norms, `value_norm` is one of each value too, with no gain. There may be no keys and values at all.
    """


@op("rotary", writes="dx", updates="dbias dquery_gain dkey_gain")
def qkv_backward(
    dout: Array,
    dx: Array,
    heads: Heads,
    positions: Array | None = None,
    cos_sin: Array | None = None,
    bias: Array | None = None,
    query_gain: Array | None = None,
    key_gain: Array | None = None,
    eps: float = 0.0,
    value_norm: bool = False,
    x: Array | None = None,
    dbias: Array | None = None,
    dquery_gain: Array | None = None,
    dkey_gain: Array | None = None,
    add: bool = False,
) -> None:
    """The gradient of `qkv`. Only the norms need `x`. `add` is as for `rmsnorm_backward`."""


@op("norms", writes="y rstd total mean", updates="flag")
def rmsnorm(
    x: Array,
    gain: Array,
    y: Array,
    rstd: Array,
    eps: float,
    branch: Array | None = None,
    total: Array | None = None,
    cursor: Array | None = None,
    mask: Mask | None = None,
    flag: Array | None = None,
    mean: Array | None = None,
    bias: Array | None = None,
    branch_bias: Array | None = None,
) -> None:
    """`total = x + dropout(branch + branch_bias)`, then `y = total * rstd * gain + bias`, with the separate ops' bits.

    `y` and `branch` are `[rows, width]` in T, the rest W. With no branch, `x` itself is normalised, and may be T.
    Given `mean`, it is a layer norm: each row's mean is written there, and first taken off the total.
    """


@op("norms", writes="dx dbranch", updates="dgain dbias dbranch_bias")
def rmsnorm_backward(
    dy: Array,
    total: Array,
    gain: Array,
    rstd: Array,
    dx: Array,
    dgain: Array | None,
    dtotal: Array | None = None,
    dbranch: Array | None = None,
    cursor: Array | None = None,
    mask: Mask | None = None,
    add: bool = False,
    mean: Array | None = None,
    dbias: Array | None = None,
    dbranch_bias: Array | None = None,
) -> None:
    """`dx` is the norm's gradient plus `dtotal`; `dbranch` is `dx` rounded to T, times the mask.

    The gradients of the gain and the biases, where they are wanted, are overwritten or, with `add`, added to.
    """


@op("norms", writes="y")
def gated_norm(x: Array, gate: Array, gain: Array, y: Array, eps: float) -> None:
    """The RMS norm of each row of a matrix, of at most `WIDEST_GATED_HEAD`, times `gain` (W) and `silu(gate)`."""


@op("norms", writes="dx dgate", updates="dgain")
def gated_norm_backward(
    dy: Array,
    x: Array,
    gate: Array,
    gain: Array,
    dx: Array,
    dgate: Array,
    eps: float,
    dgain: Array | None = None,
    add: bool = False,
) -> None:
    """The gradient of `gated_norm`. `add` is as for `rmsnorm_backward`."""


@op("recurrent", writes="out", updates="state")
def convolution(
    x: Array,
    weight: Array,
    positions: Array,
    starts: Array,
    out: Array,
    silu: bool = False,
    state: Array | None = None,
) -> None:
    """Each channel's sum of `weight` `[channels, taps]` (W) times its last inputs in the document, and then any SiLU.

    `out` is `[rows, length, channels]`. If `x` is three times as wide, the input is its first part times its third, and
    `out` is multiplied by its second. `starts` is as for `attention`, and the output for padding is zero.

    A row's first document may begin at a position above 0. Its earlier inputs are then in `state`
    `[rows, taps - 1, channels]` (W), which is left with those up to the row's last token that is not padding.
    """


@op("recurrent", writes="dx", updates="dweight")
def convolution_backward(
    dout: Array,
    x: Array,
    weight: Array,
    starts: Array,
    dx: Array,
    silu: bool = False,
    dweight: Array | None = None,
    add: bool = False,
) -> None:
    """The gradient of `convolution` with no state. `add` is as for `rmsnorm_backward`."""


@op("recurrent", writes="marks")
def document_marks(positions: Array, starts: Array, marks: Array) -> None:
    """`marks` `[3, rows, length]` (W) has each token's position, whether that is above 0, and 1. Padding has zeros."""


@op("recurrent", writes="out", updates="state")
def delta_rule(
    qkv: Array,
    beta_logit: Array,
    log_decay: Array,
    positions: Array,
    starts: Array,
    out: Array,
    heads: DeltaHeads,
    state: Array | None = None,
) -> None:
    """For each token and value head: `S *= exp(log_decay)`, `S += sigmoid(beta_logit) * outer(v - S @ k, k)`, `S @ q`.

    `k` and `q` are first divided by `sqrt(sum of squares + DELTA_EPS)`, and `q` by `sqrt(key_size)` too. The gates are
    `[rows, length, value heads]` in W. `S` is W, and is zero at position 0. Before a later one it comes from `state`
    `[rows, value heads, value_size, key_size]`, which is left with the last. Padding changes no `S`, and gives zeros.
    On tensor cores, the operands of a chunk's products are rounded to T.
    """


@op("recurrent", writes="dqkv dbeta_logit dlog_decay")
def delta_rule_backward(
    dout: Array,
    qkv: Array,
    beta_logit: Array,
    log_decay: Array,
    positions: Array,
    starts: Array,
    dqkv: Array,
    dbeta_logit: Array,
    dlog_decay: Array,
    heads: DeltaHeads,
) -> None:
    """The gradient of `delta_rule` with no state. It makes each chunk's `S` again."""


@op("softmax", writes="y")
def softmax(x: Array, y: Array, logarithm: bool) -> None:
    """The softmax of each row of a matrix, or its logarithm. A row with only masked cells gives 0, or stays masked."""


@op("softmax", writes="dx")
def softmax_backward(dy: Array, y: Array, dx: Array, logarithm: bool) -> None:
    """The gradient of `softmax`, from its output."""


@op("softmax", writes="out lse")
def log_probabilities(logits: Array, targets: Array, out: Array, lse: Array) -> None:
    """Each row's log-softmax at its target, and its log-sum-exp, in W. Both are 0 where the target is `IGNORE`."""


@op("softmax", writes="dlogits")
def log_probabilities_backward(
    dout: Array, logits: Array, targets: Array, lse: Array, dlogits: Array
) -> None:
    """The gradient of `log_probabilities`."""


@op("softmax", writes="weights correction", updates="maximum total")
def softmax_step(scores: Array, maximum: Array, total: Array, weights: Array, correction: Array) -> None:
    """Feed a matrix to the online softmax of its rows: `weights = exp(scores - maximum)`, by the new maximum.

    The state and `correction`, the factor for earlier sums, are `[rows]` in W. A total of 0 marks an empty row,
    whatever its maximum, so a new state is all zeros.
    """


@op("softmax", writes="ours theirs", updates="maximum total")
def softmax_merge(
    maximum: Array, total: Array, later_maximum: Array, later_total: Array, ours: Array, theirs: Array
) -> None:
    """Take a later state into an earlier one, and write the factors for the sums of each."""


@op("softmax", writes="reciprocal lse")
def softmax_read(maximum: Array, total: Array, reciprocal: Array, lse: Array) -> None:
    """A state's `1 / total` and log-sum-exp. For an empty row they are 0 and the minimum of W."""


@op("softmax", writes="losses", updates="logits")
def cross_entropy(
    logits: Array,
    targets: Array,
    count: Array,
    losses: Array,
    vocab: int,
    upstream: Array | None = None,
    cap: float | None = None,
) -> None:
    """Each row's loss (W) over its first `vocab` logits; 0 where the target is `IGNORE`.

    Given `upstream` (one W), the logits are overwritten with the gradient of `upstream * sum(losses) / count`,
    which is 0 in the columns past `vocab`. `count` is one int32.
    With a `cap`, a logit counts as `cap * tanh(logit / cap)`.
    """


@op("softmax", writes="out")
def mean_loss(losses: Array, count: Array, out: Array) -> None:
    """`out = sum(losses) / count`, or 0 when the count is 0."""


@op("elementwise", writes="y")
def unary(x: Array, y: Array, kind: Unary) -> None:
    """`y = kind(x)`. Each array is T or W, so "copy" also converts."""


@op("elementwise", writes="dx")
def unary_backward(dy: Array, x: Array, dx: Array, kind: Unary) -> None:
    """`dx = dy * kind'(x)`."""


@op("elementwise", updates="out")
def binary(a: Array, b: Array, out: Array, kind: Binary) -> None:
    """`out = kind(a, b)`, each operand broadcast to `out`, which may be `a` itself. Each array is T or W.

    "keep" gives `a` where `b` is not zero, and +0 elsewhere; "drop" is its reverse. "min" and "max" give NaN if
    either is. A comparison gives 1 or 0.
    """


@op("elementwise", writes="out")
def swiglu(gate_up: Array, out: Array, gelu: bool = False, bias: Array | None = None) -> None:
    """`out = silu(gate) * up`, or the same with GELU, where a row of `gate_up + bias` is the gate and then the up.

    If `gate_up` is only as wide as `out`, there is no up.
    """


@op("elementwise", writes="dgate_up", updates="dbias")
def swiglu_backward(
    dout: Array,
    gate_up: Array,
    dgate_up: Array,
    gelu: bool = False,
    bias: Array | None = None,
    dbias: Array | None = None,
    add: bool = False,
) -> None:
    """The gradient of `swiglu`. `add` is as for `rmsnorm_backward`."""


@op("dropout", writes="out")
def dropout_mask(out: Array, cursor: Array, mask: Mask) -> None:
    """The multiplier itself, in W."""


@op("dropout", writes="y", updates="flag")
def dropout(x: Array, y: Array, cursor: Array, mask: Mask, flag: Array | None = None) -> None:
    """`y = x * mask`. The `flag`, one float64, becomes 1 if `y` is not finite."""


@op("dropout", updates="flag")
def flag_nonfinite(x: Array, flag: Array) -> None:
    """The `flag` becomes 1 if `x` is not finite."""


@op("layout", writes="out", updates="flag", gathers="table")
def embedding(
    table: Array,
    ids: Array,
    out: Array,
    cursor: Array | None = None,
    mask: Mask | None = None,
    flag: Array | None = None,
) -> None:
    """`out[n] = table[ids[n]]`, in W, from a table in T or W. Given a mask, `out` is then as `dropout` leaves it."""


@op("layout", updates="dtable")
def embedding_backward(
    dout: Array,
    ids: Array,
    order: Array,
    bucket_ends: Array,
    dtable: Array,
    cursor: Array | None = None,
    mask: Mask | None = None,
) -> None:
    """`dtable[ids[n]] += (dout * mask)[n]`.

    `order` sorts `ids` stably. Where a run of equal ids begins in it, `bucket_ends` holds the run's end;
    elsewhere 0.
    """


@op("layout", writes="out")
def transpose(x: Array, out: Array) -> None:
    """`out = x.T`, for a matrix."""


@op("layout", updates="out")
def strided_copy(
    x: Array, out: Array, source: Slices = (), target: Slices = (), axes: Shape | None = None
) -> None:
    """`out[target] = x[source].transpose(axes)`, for arrays of one dtype and rank. A side of 1 is broadcast.

    With no `axes`, they stay in order.
    """


@op("sums", writes="out")
def sum_middle(x: Array, out: Array) -> None:
    """Sum `x` `[outer, n, inner]` (T) over its middle axis into `out` (W)."""


@op("sums", writes="out")
def document_sums(x: Array, starts: Array, ends: Array, out: Array) -> None:
    """Each element of `out` is the sum of `x` `[rows, length]` over its document, as `attention` has those. All W."""


@op("sums", updates="dbias")
def bias_backward(dy: Array, dbias: Array, add: bool = False) -> None:
    """The sum of the rows of `dy` (T), with the bits that `rmsnorm_backward` gives a branch's bias."""


@op("optimizers", updates="total flag")
def tally(loss: Array, count: Array, total: Array, flag: Array) -> None:
    """`total += loss * count`, and the `flag` becomes 1 if that is not finite. Only `loss` is not float64."""


@op("optimizers", writes="squares")
def sum_squares(gradient: Array, chunks: Array, squares: Array) -> None:
    """Each chunk's sum of squares, as float64. A row of `chunks` (int64) is `(start, length, decays)`."""


@op("optimizers", writes="verdict", updates="flag")
def clip_factor(squares: Array, limits: Array, verdict: Array, flag: Array) -> None:
    """From `limits = (divisor, ceiling)`, write `verdict = (norm, divisor, factor)`, all float64.

    `norm = sqrt(sum(squares)) / divisor` and `factor = min(1, ceiling / norm)`. The `flag` becomes 1 if the
    norm is not finite.
    """


@op("optimizers", updates="target")
def fold(source: Array, target: Array) -> None:
    """`target += source`, for flat W buffers."""


@op("optimizers", writes="sums", updates="weights mean square narrow")
def adamw(
    weights: Array,
    gradient: Array,
    mean: Array,
    square: Array,
    chunks: Array,
    settings: Array,
    narrow: Array | None = None,
    verdict: Array | None = None,
    flag: Array | None = None,
    sums: Array | None = None,
) -> None:
    """One AdamW step over flat W buffers, which also refreshes the 16-bit weights in `narrow`.

    `settings` (float64) is `(rate / (1 - beta1^t), rate * decay, beta1, 1 - beta1, beta2, 1 - beta2,
    1 / sqrt(1 - beta2^t), eps)`. Given a `verdict`, the step takes `gradient / divisor * factor`, unless the
    `flag` is raised, which keeps all as it was. A gradient of -0 counts as +0. `sums` gets the `fingerprint` of the
    weights as the step leaves them.
    """


@op("optimizers", writes="sums", updates="weights velocity narrow")
def sgd(
    weights: Array,
    gradient: Array,
    velocity: Array,
    chunks: Array,
    settings: Array,
    narrow: Array | None = None,
    verdict: Array | None = None,
    flag: Array | None = None,
    sums: Array | None = None,
) -> None:
    """As `adamw`, for SGD with `settings = (rate, momentum)`."""


@op("optimizers", writes="direction", updates="momentum")
def muon_momentum(
    gradient: Array,
    momentum: Array,
    direction: Array,
    places: Array,
    settings: Array,
    verdict: Array | None = None,
    flag: Array | None = None,
) -> None:
    """`momentum = mu * momentum + (1 - mu) * g`, then `direction` is that again. Both are stacks in W.

    Each matrix has a row of `places` (int64): where it starts in the flat `gradient`, where its checksums start, and
    whether it decays. `settings` (float64) is `(rate, rate * decay, mu, 1 - mu)`. The `verdict` is as for `adamw`.
    A raised `flag` keeps the momentum, and gives a direction of zeros.
    """


@op("optimizers", writes="out")
def orthogonalize(x: Array, out: Array, steps: int) -> None:
    """Newton and Schulz's iteration, in T, on each matrix of a stack in W. It takes the singular values towards 1.

    A matrix is divided by its Frobenius norm, or by `LEAST_NORM`. A step is `g = x @ x.T`, then
    `x = (a + b * g + c * g @ g) @ x` by the `QUINTIC`; that of the transpose if there are more rows than columns.
    """


@op("optimizers", updates="weights narrow sums")
def muon_step(
    weights: Array,
    update: Array,
    places: Array,
    settings: Array,
    scale: float,
    narrow: Array | None = None,
    flag: Array | None = None,
    sums: Array | None = None,
) -> None:
    """Decay the matrices at these `places` of the flat `weights`, and take off `rate * scale * update`, a stack in T.

    `places` and `settings` are those of `muon_momentum`, and the rest is as for `adamw`.
    """


@op("optimizers", writes="sums")
def fingerprint(weights: Array, chunks: Array, sums: Array) -> None:
    """For each chunk, the wrapping uint64 sum of its 32-bit words, word `i` times `rng.word(0, i) | 1`."""
