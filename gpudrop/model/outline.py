"""What a layer is, and the outline of all that a tree of layers declares."""

import difflib
from collections.abc import Iterable, Iterator, Mapping
from fnmatch import fnmatchcase
from typing import Any, ClassVar, ParamSpec, Protocol, Self, TypeVar

from gpudrop.autograd.parameter import Parameter
from gpudrop.backend.base import Backend
from gpudrop.backend.select import select
from gpudrop.base.errors import InputError
from gpudrop.model.weight import Named, Weight, first_values, give_seats, place

Path = tuple[str | int, ...]
Globs = str | Iterable[str]
Arguments = ParamSpec("Arguments")
Result = TypeVar("Result", covariant=True)


class _Forward(Protocol[Arguments, Result]):
    def forward(self, *inputs: Arguments.args, **options: Arguments.kwargs) -> Result: ...


class Layer(Named):
    """Subclass this. Keep weights, dropout sites and other layers in attributes, or in lists or dicts there.

    A layer's `forward` must follow from its inputs and weights alone: it runs a few times, and is then a graph.
    """

    # Whether tokens meet only in `attention`, given the model's `tokens`, so that sampling may use a KV cache.
    cacheable: ClassVar[bool] = False

    def __init_subclass__(cls) -> None:
        if "forward" in vars(cls) and "cacheable" not in vars(cls):
            cls.cacheable = False

    def forward(self, *inputs: Any, **options: Any) -> Any:
        raise InputError(f"{type(self).__name__} has no `forward`")

    def __call__(
        self: _Forward[Arguments, Result], *inputs: Arguments.args, **options: Arguments.kwargs
    ) -> Result:
        return self.forward(*inputs, **options)

    def allocate(
        self, *, seed: int = 0, device: str | Backend = "auto", dtype: str | None = None, freeze: Globs = ()
    ) -> Self:
        """Give memory and first values to a layer that is used by itself. A `Decoder` does so for its own."""
        outline, backend = Outline(self), select(device)
        values = first_values(outline.weights, seed)
        precision, frozen = backend.dtype(dtype), outline.matching(freeze)
        place(outline.weights, backend, precision, frozen)
        give_seats(outline.weights, frozen)
        for name, value in values:
            outline.weights[name].assign(value)
        return self

    def parameters(self) -> dict[str, Parameter]:
        """The weights that are not frozen, by name."""
        return {name: weight for name, weight in Outline(self).weights.items() if weight.requires_grad}


class Outline:
    """All that a layer holds, in the order of its attributes. What is held twice, as a tied table is, counts once."""

    def __init__(self, root: Layer, *, without: Layer | None = None) -> None:
        self.root = root
        self.layers: list[tuple[Path, Layer]] = []
        self.weights: dict[str, Weight] = {}
        for path, part in _walk(root, (), {id(root), id(without)}):
            if isinstance(part, Layer):
                self.layers.append((path, part))
            elif self.weights.setdefault(dotted(path) or "weight", part) is not part:
                raise InputError(f"two weights are named {dotted(path)!r}")

    def matching(self, globs: Globs) -> frozenset[str]:
        """The names of the weights that these match, or whose layers they match."""
        found: set[str] = set()
        for glob in as_globs(globs):
            names = {name for name in self.weights if _is_within(name, glob)}
            if not names:
                nearest = ", ".join(difflib.get_close_matches(glob, self.weights, cutoff=0))
                raise InputError(
                    f"--freeze {glob!r} matches no weight; it takes a pattern for names such as {nearest}"
                )
            found |= names
        return frozenset(found)


def as_globs(given: Globs) -> tuple[str, ...]:
    globs: tuple[str, ...]
    if isinstance(given, Iterable) and not isinstance(given, str):
        globs = tuple(given)
    else:
        globs = (given,)
    if not all(isinstance(glob, str) for glob in globs):
        raise InputError(
            f"--freeze takes patterns for the names of weights, such as 'blocks.0.*', not {given!r}"
        )
    return globs


def dotted(path: Path) -> str:
    return ".".join(map(str, path))


def _is_within(name: str, glob: str) -> bool:
    return fnmatchcase(name, glob) or fnmatchcase(name, f"{glob}.*")


def _walk(part: Layer | Weight, path: Path, seen: set[int]) -> Iterator[tuple[Path, Layer | Weight]]:
    yield path, part
    if not isinstance(part, Layer):
        return
    for within, held in _parts(vars(part), ()):
        if id(held) not in seen:
            seen.add(id(held))
            if held._name == "":
                within = ()
            elif held._name is not None:
                within = (held._name,)
            yield from _walk(held, (*path, *within), seen)


def _parts(value: object, path: Path) -> Iterator[tuple[Path, Layer | Weight]]:
    if isinstance(value, Layer | Weight):
        yield path, value
    elif isinstance(value, Parameter):
        raise InputError(
            f"{dotted(path)} is a parameter that no model would train; declare it as a gpudrop.Weight"
        )
    elif isinstance(value, Mapping):
        for key, item in value.items():
            yield from _parts(item, (*path, key))
    elif isinstance(value, list | tuple):
        yield from _parts(dict(enumerate(value)), path)
