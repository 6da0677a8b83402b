"""What a layer remembers of the earlier tokens while a model decodes."""

from gpudrop.autograd.arithmetic import alike, astype, binary
from gpudrop.autograd.tensor import Tensor
from gpudrop.autograd.tiles import outside_tiles
from gpudrop.autograd.tokens import Tokens
from gpudrop.backend.array import Shape
from gpudrop.backend.dtypes import DType
from gpudrop.base import checks
from gpudrop.base.errors import InputError
from gpudrop.model.outline import Layer


class State(Layer):
    """A layer declares it as it does a weight. A cache gives it memory for each row, and in training it has none.

    With a `shape`, it is for the layer to `read` and `write`. With none, it goes to a function that takes a `state`.
    """

    cacheable = True
    dtype: DType | None = None  # float32 or better, once it is part of a model

    def __init__(self, shape: int | Shape | None = None) -> None:
        self.shape: Shape | None = None
        if shape is not None:
            sides = shape if isinstance(shape, tuple | list) else (shape,)
            self.shape = tuple(checks.whole("each side of a state", side) for side in sides)

    def read(self, tokens: Tokens) -> Tensor:
        """`[rows, *shape]`: what was last written for each row. It is 0 where a text begins, and in training."""
        shape, dtype = self._layout(tokens)
        states = tokens.states
        if states is None:
            return Tensor(tokens.inputs.backend.zeros(shape, dtype))
        if self not in states.unwritten:
            tokens.state(self, shape[1:], dtype)
            states.unwritten.add(self)
        _, memory = states.latest[self]
        flat = memory.reshape(shape[0], memory.size // shape[0])
        return Tensor(binary("keep", flat, states.goes_on, flat.shape, dtype).reshape(*shape))

    def write(self, value: Tensor, tokens: Tokens) -> None:
        """Keep `value` `[rows, *shape]`, the state after each row's last token. In training it does nothing."""
        shape, dtype = self._layout(tokens)
        alike("a state", value)
        if value.shape != shape:
            raise InputError(f"a state of shape {self.shape} is written as {shape}, not {value.shape}")
        states = tokens.states
        if states is None:
            return
        if self not in states.unwritten:
            raise InputError("a state is first read and then written, once in each call of its layer")
        states.unwritten.remove(self)
        _, memory = states.latest[self]
        memory.backend.copy(astype(value, dtype.name).data, memory)

    def _layout(self, tokens: Tokens) -> tuple[Shape, DType]:
        checks.instance("a state's last argument", tokens, Tokens)
        outside_tiles("a state")
        if self.shape is None:
            raise InputError("a state that is read and written needs a shape, as in gpudrop.State(width)")
        if self.dtype is None:
            raise InputError("this state is no part of the model: declare it in its layer's `__init__`")
        return (tokens.shape[0], *self.shape), self.dtype
