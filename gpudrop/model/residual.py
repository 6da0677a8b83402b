"""Dropout sites, and the residual stream, whose branches wait so that dropout, add and norm are one kernel."""

from __future__ import annotations

from gpudrop.autograd.arithmetic import alike, astype
from gpudrop.autograd.masks import Draw, drop
from gpudrop.autograd.norms import Branch, Norm, drop_add_norm, norm
from gpudrop.autograd.recompute import once
from gpudrop.autograd.tensor import Tensor
from gpudrop.autograd.tokens import Tokens
from gpudrop.backend.array import Shape
from gpudrop.backend.dtypes import DType, wide
from gpudrop.base import checks
from gpudrop.base.errors import InputError
from gpudrop.dropout.policy import RULES, Kind
from gpudrop.model.layer import Layer
from gpudrop.model.sites import mask_shape
from gpudrop.model.weight import Weight


class DropoutSite(Layer):
    """A place for dropout, on `width` elements of each token, at most once in a forward.

    It has the model's probability for its `kind`, unless it is given a `p` of its own. One of the kind "attention" is
    for `attention`, and its width is the number of heads.
    """

    cacheable = True

    def __init__(self, width: int, *, p: float | None = None, kind: Kind = "residual") -> None:
        self.width = checks.whole("the width of a dropout site", width)
        self.p = None if p is None else checks.real("a dropout site's p", p, least=0, below=1)
        checks.one_of("a dropout site's kind", kind, RULES)
        self.kind = kind

    def forward(self, x: Tensor, tokens: Tokens) -> Tensor:
        draw = self.draw(x, tokens)
        return x if draw is None else drop(x, draw)

    def draw(self, x: Tensor, tokens: Tokens) -> Draw | None:
        """Its words in this forward, for a kernel that drops `x` on the way; None if it drops nothing."""
        alike("a dropout site", x)
        checks.instance("a dropout site's second argument", tokens, Tokens)
        if self.kind == "attention":
            raise InputError(
                "a dropout site of the kind 'attention' goes to gpudrop.attention, as its `dropout`"
            )
        self._check(x.shape, tokens)
        return self.claim(x.shape, tokens)

    def claim(self, shape: Shape, tokens: Tokens, table: object = None) -> Draw | None:
        """`draw`, for what is yet to be made. Each `table` may have the same mask, so that their sum is dropped."""
        if tokens.draws.get(self) is None and (self in tokens.draws or not any(tokens.draws.values())):
            return None
        self._check(shape, tokens)
        once(lambda: self._note(tokens, table))
        return tokens.draws[self]

    def _check(self, shape: Shape, tokens: Tokens) -> None:
        if shape != (expected := mask_shape(self.kind, self.width, tokens.shape)):
            raise InputError(
                f"a dropout site of width {self.width} takes {expected}, not {shape}; its kind is {self.kind!r}"
            )

    def _note(self, tokens: Tokens, table: object) -> None:
        if self not in tokens.draws or (self, table) in tokens.drawn:
            raise InputError(
                "a dropout site has one mask in a forward: declare one in `__init__` for each place that needs it"
            )
        tokens.drawn.add((self, table))


class Residual:
    """What goes from block to block: a total in float32 or better, and perhaps a branch that has yet to join it."""

    def __init__(self, tokens: Tokens, total: Tensor, branch: Branch | None = None) -> None:
        alike("the residual stream", total)
        self._tokens, self.total, self.branch = tokens, astype(total, wide(total.element).name), branch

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
        draw = None if dropout is None else dropout.draw(branch, self._tokens)
        return Residual(self._tokens, self.value, Branch(branch, bias, draw))

    def __add__(self, branch: Tensor) -> Residual:
        return self.add(branch)

    def normed(self, how: Norm, dtype: DType) -> Tensor:
        """Any waiting branch joins the total in the same kernel."""
        if self.branch is None:
            return norm(self.total, how, dtype)
        (self.total, normed), self.branch = drop_add_norm(self.total, self.branch, how, dtype), None
        return normed
