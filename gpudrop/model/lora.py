"""LoRA: low-rank adapters on the linear layers of a frozen base."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cached_property
from itertools import pairwise

import msgspec
import numpy as np

from gpudrop.autograd.adapted import adapted
from gpudrop.autograd.frozen import Frozen
from gpudrop.autograd.layout import concatenate
from gpudrop.autograd.recompute import in_forward
from gpudrop.autograd.tensor import Tensor
from gpudrop.backend.array import Shape
from gpudrop.backend.dtypes import HostArray, wide
from gpudrop.base import checks
from gpudrop.base.errors import InputError
from gpudrop.base.records import Strict
from gpudrop.base.rng import Generator
from gpudrop.model.layers import Embedding, Head
from gpudrop.model.linear import Linear
from gpudrop.model.outline import Layer, Outline
from gpudrop.model.sites import DropoutSite
from gpudrop.model.weight import Weight, fuse, matrix_of

A, B, NEW_ROWS = "lora_a", "lora_b", "new_rows"  # these end the names of what an adapter adds to a weight
MOST_RANK = 2**12


@dataclass(frozen=True)
class LoRA:
    """Each target `w` computes `x @ w + alpha / rank * dropout(x) @ a @ b`, and only `a` and `b` train.

    `alpha` defaults to the rank. `targets` are the ends of weights' names, or patterns for them; by default every
    weight of a linear layer is one, unless that is `small`.
    """

    rank: int
    alpha: float | None = None
    dropout: float = 0.0
    targets: str | Sequence[str] = ()

    def adapter(self) -> "Adapter":
        rank = checks.whole("--lora", self.rank, most=MOST_RANK)
        targets = self.targets
        if isinstance(targets, str):
            targets = targets.replace(",", " ").split()
        if not isinstance(targets, Sequence) or not all(isinstance(target, str) for target in targets):
            raise InputError(f"--lora-targets takes names, such as query,value, not {self.targets!r}")
        alpha = checks.real("--lora-alpha", rank if self.alpha is None else self.alpha, above=0)
        dropout = checks.real("--lora-dropout", self.dropout, least=0, below=1)
        return Adapter(rank, alpha, dropout, tuple(targets))


class Adapter(Strict, frozen=True):
    """A `LoRA` as it is stored. Some tokens' rows of the embedding and the head may train too.

    `new_rows` has the first id and the end of each run of those tokens, in order: `(1, 3, 7, 8)` is 1, 2 and 7.
    The weights that a user's code has `added` to the base train whole, in floats, and are stored with the adapter.
    """

    rank: int
    alpha: float
    dropout: float
    targets: tuple[str, ...]
    new_rows: tuple[int, ...] | None = None
    added: tuple[str, ...] | None = None

    def __post_init__(self) -> None:
        checks.whole("an adapter's rank", self.rank, most=MOST_RANK)
        checks.real("an adapter's dropout", self.dropout, least=0, below=1)
        edges = self.new_rows or ()
        if len(edges) % 2 or any(first >= second for first, second in pairwise((-1, *edges))):
            raise InputError("an adapter's new_rows must be pairs of ids that rise")

    @property
    def runs(self) -> list[range]:
        edges = self.new_rows or ()
        return list(map(range, edges[::2], edges[1::2]))

    @property
    def tokens(self) -> list[int]:
        """Those whose rows train."""
        return [token for run in self.runs for token in run]

    def with_tokens(self, tokens: Iterable[int]) -> "Adapter":
        """With the rows of these too."""
        held = {*self.tokens, *tokens}
        edges = held ^ {token + 1 for token in held}
        return msgspec.structs.replace(self, new_rows=tuple(sorted(edges)) or None)

    @property
    def scale(self) -> float:
        return self.alpha / self.rank

    def owns(self, name: str) -> bool:
        return name.endswith((A, B, NEW_ROWS)) or name in (self.added or ())

    def attach(self, base: Outline) -> None:
        """Add the adapters to layers that have no memory yet."""
        linears = [layer for _, layer in base.layers if isinstance(layer, Linear)]
        held = {weight for layer in linears for weight in layer.weights}
        for name in base.weights.keys() & set(self.added or ()):
            base.weights[name].spared = True
            held.discard(base.weights[name])
        targets = self._chosen({name: weight for name, weight in base.weights.items() if weight in held})
        for layer in linears:
            if targets.intersection(layer.weights):
                layer.adapter = LowRank(self, layer.weights, targets)
        for name, weight in base.weights.items():
            if weight in targets:
                weight.adapted_as = name
        if self.new_rows:
            _add_new_rows(base, self.runs)

    def merged(self, name: str, weight: HostArray, own: Mapping[str, HostArray]) -> HostArray:
        """A weight of the base, with what the adapter's `own` tensors add to it."""
        if f"{name}.{A}" in own:
            return np.asarray(weight + self.scale * (own[f"{name}.{A}"] @ own[f"{name}.{B}"]), weight.dtype)
        if self.new_rows and f"{name}.{NEW_ROWS}" in own:
            weight = weight.copy()
            weight[self.tokens] = own[f"{name}.{NEW_ROWS}"]
        return weight

    def _chosen(self, weights: Mapping[str, Weight]) -> set[Weight]:
        found: set[Weight] = set()
        for target in self.targets or ["*"]:
            matches = [
                name for name in weights if fnmatchcase(name, target) or fnmatchcase(name, f"*.{target}")
            ]
            if not matches:
                known = ", ".join(dict.fromkeys(name.rpartition(".")[2] for name in weights))
                raise InputError(
                    f"--lora-targets {target!r} matches no linear layer; the model's are {known or 'none'}"
                )
            found.update(weights[name] for name in matches if self.targets or not weights[name].is_small)
        return found


class LowRank(Layer):
    """The adapters of one linear layer."""

    cacheable = True

    def __init__(self, adapter: Adapter, weights: Sequence[Weight], targets: set[Weight]) -> None:
        self.named("")
        self._scale, self._rank = adapter.scale, adapter.rank
        inputs = weights[0].shape[0]
        self._outputs = [(weight.shape[1], weight in targets) for weight in weights]
        own = [(f"{weight._name}.".lstrip("."), weight.shape[1]) for weight in weights if weight in targets]
        self.a = [Weight((inputs, self._rank), _kaiming, role="linear").named(name + A) for name, _ in own]
        self.b = [Weight((self._rank, width), 0.0, role="linear").named(name + B) for name, width in own]
        self.sites = [
            DropoutSite(inputs, p=adapter.dropout).named(f"{name}lora") for name, _ in own if adapter.dropout
        ]
        fuse(self.a)
        fuse(self.b)

    def forward(self, x: Tensor, base: Frozen) -> Tensor:
        tokens = in_forward.get()
        draws = [site.draw(x, tokens) for site in self.sites if tokens]
        a, b = matrix_of(self.a), self._b()
        scales = x.backend.upload(self._scales.astype(wide(x.element)))
        # The sites are neighbours with one probability, so the first's words run on into the others'.
        return adapted(x, base, a, b, scales, next(filter(None, draws), None))

    def _b(self) -> Tensor:
        """With zeros for the outputs that have no adapter."""
        if len(self.b) == len(self._outputs):
            return matrix_of(self.b)
        own, like = iter(self.b), self.b[0]
        parts = []
        for width, is_target in self._outputs:
            if is_target:
                parts.append(matrix_of([next(own)]))
            else:
                parts.append(Tensor(like.backend.zeros((width, self._rank), like.element)))
        return concatenate(parts)

    @cached_property
    def _scales(self) -> HostArray:
        """As `adapted` takes them."""
        widths, is_target = zip(*self._outputs, strict=True)
        chosen = np.eye(len(widths))[:, np.flatnonzero(is_target), None]
        return np.repeat(self._scale * chosen, widths, axis=0)


def token_tables(model: Outline) -> list[Embedding | Head]:
    """The layers that have a row for each token, which must be learned for a new one."""
    layers = [layer for _, layer in model.layers if isinstance(layer, Embedding | Head)]
    return [layer for layer in layers if layer.table.role == "table" and not layer.table.aside]


def _add_new_rows(base: Outline, runs: Sequence[range]) -> None:
    rows: dict[Weight, Weight] = {}  # for each table, so that a tied head shares the embedding's
    for layer in token_tables(base):
        vocab_size, width = layer.table.shape
        if runs[-1].stop > vocab_size:
            raise InputError(
                f"an adapter's token {runs[-1][-1]:,} is not in the vocabulary of {vocab_size:,}"
            )
        own = Weight((sum(map(len, runs)), width), role="rows").named(NEW_ROWS)
        layer.new_rows, layer.new_runs = rows.setdefault(layer.table, own), runs


def _kaiming(shape: Shape, generator: Generator) -> HostArray:
    """Uniform within `1 / sqrt(inputs)`, as in PEFT."""
    return np.asarray((2 * generator.uniform(math.prod(shape)).reshape(shape) - 1) / math.sqrt(shape[0]))
