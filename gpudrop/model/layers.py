"""What a model is built of: the residual stream, the norms, the embedding and the head."""

from __future__ import annotations

from collections.abc import Sequence

from numpy.typing import ArrayLike

from gpudrop.autograd.activations import tanh
from gpudrop.autograd.arithmetic import alike, astype, product
from gpudrop.autograd.embedding import NewRows, lookup
from gpudrop.autograd.layout import concatenate
from gpudrop.autograd.likelihood import head_log_probabilities
from gpudrop.autograd.losses import cross_entropy, head_loss
from gpudrop.autograd.masks import Draw
from gpudrop.autograd.norms import Branch, Norm, drop_add_norm, norm
from gpudrop.autograd.softmax import log_probabilities
from gpudrop.autograd.tensor import Tensor
from gpudrop.autograd.tokens import Tokens
from gpudrop.backend.dtypes import DType, wide
from gpudrop.base import checks
from gpudrop.base.errors import InputError
from gpudrop.model.outline import Layer
from gpudrop.model.sites import DropoutSite
from gpudrop.model.weight import Weight, joined


class Residual:
    """What goes from block to block: a total in float32 or better, and perhaps a branch that has yet to join it.

    A branch waits so that its dropout, the addition and the next norm are one kernel.
    """

    def __init__(self, tokens: Tokens, total: Tensor, branch: Branch | None = None) -> None:
        alike("the residual stream", total)
        self._tokens, self.branch = tokens, branch
        self.total = astype(total, wide(total.element).name)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.total.shape

    @property
    def value(self) -> Tensor:
        """The stream as a plain tensor. It has the bits that a norm would have given it."""
        if self.branch is not None:
            self.total, self.branch = self.total + self.branch.whole(), None
        return self.total

    def add(
        self, branch: Tensor, dropout: DropoutSite | None = None, *, bias: Weight | None = None
    ) -> Residual:
        """The stream plus a branch, after its bias and its dropout."""
        alike("the residual stream", branch)
        if branch.shape != self.shape:
            raise InputError(
                f"a branch of shape {branch.shape} cannot join a residual stream of {self.shape}"
            )
        if bias is not None and (not isinstance(bias, Weight) or bias.shape != self.shape[-1:]):
            raise InputError(f"a branch's bias must be a gpudrop.Weight({self.shape[-1]}), not {bias!r}")
        draw = None
        if dropout is not None:
            draw = dropout.draw(branch, self._tokens)
        return Residual(self._tokens, self.value, Branch(branch, bias, draw))

    def __add__(self, branch: Tensor) -> Residual:
        return self.add(branch)

    def normed(self, how: Norm, dtype: DType) -> Tensor:
        """Any waiting branch joins the total in the same kernel."""
        if self.branch is None:
            return norm(self.total, how, dtype)
        self.total, normed = drop_add_norm(self.total, self.branch, how, dtype)
        self.branch = None
        return normed


class RMSNorm(Layer):
    """Over the last axis of a tensor or of the residual stream. Its result has the model's dtype."""

    cacheable = True
    bias: Weight | None = None

    def __init__(self, width: int, *, eps: float = 1e-6) -> None:
        self.gain = Weight(width, 1.0).named("")
        self.eps = checks.real("eps", eps, least=0)

    @property
    def how(self) -> Norm:
        return Norm(self.gain, self.eps, self.bias)

    def forward(self, x: Tensor | Residual) -> Tensor:
        if isinstance(x, Residual):
            _check_width(self, x.shape, self.gain.size)
            return x.normed(self.how, self.gain.precision)
        alike(type(self).__name__, x)
        _check_width(self, x.shape, self.gain.size)
        return norm(x, self.how, self.gain.precision)


class LayerNorm(RMSNorm):
    """The RMS norm of a row less its mean, plus a bias."""

    def __init__(self, width: int, *, eps: float = 1e-5) -> None:
        super().__init__(width, eps=eps)
        self.bias = Weight(width)


class _Table(Layer):
    """A frozen table may have rows that train all the same: those of the tokens in `new_runs`."""

    table: Weight
    new_rows: Weight | None = None
    new_runs: Sequence[range] = ()

    def _sync_new_rows(self) -> NewRows | None:
        """Copy them into the table, so that one lookup or product serves for all."""
        if self.new_rows is None:
            return None
        rows = NewRows(self.new_rows, self.new_runs)
        for own, in_table in rows.places:
            self.table.backend.copy(self.new_rows.data[own], self.table.data[in_table])
        return rows


class Embedding(_Table):
    """A row for each token, in float32 or better. The lookup of a forward's tokens also does any `dropout`."""

    cacheable = True
    dropout: DropoutSite | None = None

    def __init__(self, vocab_size: int, width: int, *, dropout: DropoutSite | None = None) -> None:
        self.table = Weight((vocab_size, width), role="table").named("")
        if dropout is not None:
            checks.instance("an embedding's dropout", dropout, DropoutSite)
        self.dropout = dropout

    def forward(self, tokens: Tokens | ArrayLike) -> Tensor:
        return lookup(self.table, tokens, self._sync_new_rows(), self._draw(tokens))

    def _draw(self, tokens: Tokens | ArrayLike) -> Draw | None:
        if self.dropout is None or not isinstance(tokens, Tokens):
            return None
        return self.dropout.claim((*tokens.shape, self.table.shape[1]), tokens, self)


class Positions(Embedding):
    """A learned row for each position in a document. Given the embedding's `dropout`, it has the same mask."""

    cacheable = True

    def __init__(self, count: int, width: int, *, dropout: DropoutSite | None = None) -> None:
        super().__init__(count, width, dropout=dropout)
        self.table.role = "rows"

    def forward(self, tokens: Tokens | ArrayLike) -> Tensor:
        if not isinstance(tokens, Tokens):
            return lookup(self.table, tokens)
        return lookup(self.table, tokens.of_positions(), draw=self._draw(tokens))


class Head(_Table):
    """From hidden states to logits, or straight to their loss. It may be `tied_to` an embedding's table.

    With a `cap`, the logits are `cap * tanh(logits / cap)`.
    """

    cacheable = True

    def __init__(
        self, vocab_size: int, width: int, *, tied_to: Embedding | None = None, cap: float | None = None
    ) -> None:
        self.cap = None if cap is None else checks.real("cap", cap, above=0)
        self.table = (tied_to or Embedding(vocab_size, width)).table
        if self.table.shape != (vocab_size, width):
            raise InputError(
                f"a head of shape {vocab_size, width} cannot be tied to a table of {self.table.shape}"
            )

    def forward(self, x: Tensor) -> Tensor:
        """The logits, in float32 or better."""
        dtype = self.table.element
        x = checked_input(self, x, self.table.shape[1], dtype)
        logits = product(x, self.table, transposed=True, dtype=wide(dtype))
        if self.new_rows is not None:
            new = product(x, self.new_rows, transposed=True, dtype=wide(dtype))
            parts, done = [], 0
            for own, in_table in NewRows(self.new_rows, self.new_runs).places:
                parts += [logits[..., done : in_table.start], new[..., own]]
                done = in_table.stop
            logits = concatenate([*parts, logits[..., done:]], axis=-1)
        if self.cap is None:
            return logits
        return self.cap * tanh(logits / self.cap)

    def loss(self, x: Tensor, tokens: Tokens) -> Tensor:
        """The mean cross-entropy of the targets. The logits never exist all at once."""
        x, padded = self._operands(x, tokens)
        tokens = tokens.with_targets or tokens
        return head_loss(x, padded, tokens, self.table.shape[0], self.cap, self._sync_new_rows())

    # The rest is for objectives, and is not public. A `forward` of one's own has to make all its logits at once.

    def cross_entropy(self, x: Tensor, tokens: Tokens) -> Tensor:
        """That of the logits, whatever `loss` has been made into."""
        if type(self).forward is not Head.forward:
            return cross_entropy(self(x), tokens)
        return Head.loss(self, x, tokens)

    def log_probabilities(self, x: Tensor, tokens: Tokens, temperature: float = 1.0) -> Tensor:
        """Of each target, under `logits / temperature`."""
        if type(self).forward is not Head.forward:
            return log_probabilities(self(x) / temperature, tokens)
        (x, padded), cap = self._operands(x, tokens), self.cap
        if temperature != 1:
            x, cap = x / temperature, cap and cap / temperature
        return head_log_probabilities(x, padded, tokens, self.table.shape[0], cap, self._sync_new_rows())

    def _operands(self, x: Tensor, tokens: Tokens) -> tuple[Tensor, Tensor]:
        """The hidden states of the tokens that go through the head, and its table with the padding."""
        vocab_size, width = self.table.shape
        checks.instance("a head's second argument", tokens, Tokens)
        tokens.fits("the head", vocab_size)
        if x.shape[:-1] != tokens.shape:
            raise InputError(
                f"hidden states of shape {x.shape} do not go with tokens of shape {tokens.shape}"
            )
        _check_width(self, x.shape, width)
        if tokens.with_targets is not None:
            x = lookup(x.reshape(-1, width), tokens.with_targets)
        return checked_input(self, x, width, self.table.element), joined(
            [self.table], self.table.padded_shape
        )


def checked_input(layer: Layer, x: Tensor, width: int, dtype: DType) -> Tensor:
    """`x` in the `dtype` of the layer's weights."""
    if isinstance(x, Residual):
        raise InputError(
            f"{type(layer).__name__} takes a tensor: a norm of the residual stream, or its `value`"
        )
    alike(type(layer).__name__, x)
    _check_width(layer, x.shape, width)
    return astype(x, dtype.name)


def _check_width(layer: Layer, shape: tuple[int, ...], width: int) -> None:
    if shape[-1:] != (width,):
        raise InputError(f"{type(layer).__name__} takes a last axis of {width}, not shape {shape}")
