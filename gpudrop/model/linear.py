"""The linear layer. Its weights may train, or be frozen in any form that makes its own products."""

from collections.abc import Mapping, Sequence
from functools import partial

from gpudrop.autograd.arithmetic import add_bias, product
from gpudrop.autograd.frozen import Dense, Frozen, SideBySide, frozen_product
from gpudrop.autograd.layout import concatenate
from gpudrop.autograd.tensor import Tensor
from gpudrop.base import checks
from gpudrop.model.layers import checked_input
from gpudrop.model.outline import Layer
from gpudrop.model.weight import Weight, fuse, joined, matrix_of, stretches, xavier


class Linear(Layer):
    """`x @ weight`, plus a bias if asked. The weight starts as Xavier's, times `scale`.

    `outputs` may be several widths by name. Each is then a weight of its own, and one product makes them side by side.
    A `small` one gives a few gates or rates. It is never quantized, has no adapter by default, and does not suit Muon.
    """

    cacheable = True
    adapter: Layer | None = None

    def __init__(
        self,
        inputs: int,
        outputs: int | Mapping[str, int],
        *,
        bias: bool = False,
        scale: float = 1.0,
        small: bool = False,
    ) -> None:
        if not isinstance(outputs, Mapping):
            outputs = {"": outputs}
        start = partial(xavier, scale=checks.real("scale", scale))
        self.weights: list[Weight] = []
        self.biases: list[Weight] = []
        for name, width in outputs.items():
            self.weights.append(Weight((inputs, width), start, role="linear").named(name))
            if bias:
                self.biases.append(Weight(width).named(f"{name}.bias".lstrip(".")))
        for weight in self.weights:
            weight.is_small = weight.spared = checks.switch("small", small)
        fuse(self.weights)
        fuse(self.biases)

    @property
    def bias(self) -> Tensor | None:
        """All of it, as one vector."""
        if not self.biases:
            return None
        parts = [joined(stretch, (sum(one.size for one in stretch),)) for stretch in stretches(self.biases)]
        return _side_by_side(parts)

    def forward(self, x: Tensor) -> Tensor:
        return add_bias(self.product(x), self.bias)

    def product(self, x: Tensor) -> Tensor:
        """Without the bias, for a later kernel to add."""
        inputs, dtype = self.weights[0].shape[0], self.weights[0].element
        x = checked_input(self, x, inputs, dtype)
        if self.adapter is not None:
            result: Tensor = self.adapter(x, _as_one(self.weights))
            return result
        return _side_by_side([_product(x, stretch) for stretch in stretches(self.weights)])


def _product(x: Tensor, stretch: Sequence[Weight]) -> Tensor:
    first = stretch[0]
    if first.store.frozen:
        return frozen_product(x, first.frozen_form(stretch), first.store)
    return product(x, first.matrix(stretch), transposed=True)


def _as_one(weights: Sequence[Weight]) -> Frozen:
    """The frozen weights of a layer, for its adapters to add to."""
    parts = [stretch[0].frozen_form(stretch) for stretch in stretches(weights)]
    if len(parts) == 1:
        return parts[0]
    if not all(isinstance(part, Dense) for part in parts):
        return SideBySide(parts)
    matrix = matrix_of(weights)
    return Dense(matrix.data, matrix.shape[0])


def _side_by_side(parts: Sequence[Tensor]) -> Tensor:
    if len(parts) == 1:
        return parts[0]
    return concatenate(parts, axis=-1)
