"""Muon: a matrix moves by its momentum, with all the singular values brought near 1.

Equal matrices are multiplied as a stack. cuBLAS may round a product otherwise in a stack of another height, or at
another place in it. So the model alone decides each matrix's stack and slot, and an optimizer that has only some of
a stack, as a rank's may, leaves zeros in the other slots.
"""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from gpudrop.autograd.parameter import Parameter, Seat
from gpudrop.backend import ops
from gpudrop.backend.array import Array, Shape
from gpudrop.backend.dtypes import INT64
from gpudrop.base import checks
from gpudrop.base.errors import InputError
from gpudrop.optim.optimizers import AdamW, names_among
from gpudrop.optim.spans import Parameters, Span, named, spans_of

_STACK_ELEMENTS = 2**23  # enough to fill a card. It defines the bits.
_STEPS = 5
_ADAMW_RMS = 0.2  # of a typical step of AdamW, over its rate
_OWN_SETTINGS = 4  # that follow AdamW's


class Muon(AdamW):
    """Matrices take Muon, with steps of the size that AdamW's have, so that one `lr` and `weight_decay` serve both.

    AdamW, with `betas` and `eps`, takes the rest: vectors, embeddings, the head, and those named in `adamw`.
    """

    _SETTINGS = (*AdamW._SETTINGS, "momentum")

    def __init__(
        self,
        parameters: Parameters,
        lr: float = 3e-3,
        *,
        momentum: float = 0.9,
        weight_decay: float = 0.1,
        no_decay: Iterable[str] = (),
        adamw: Iterable[str] = (),
        betas: tuple[float, float] = (0.9, 0.99),
        eps: float = 1e-8,
    ) -> None:
        self.momentum = checks.real("momentum", momentum, least=0, below=1)
        parameters = named(parameters)
        self._adamw = names_among("adamw", adamw, parameters)
        self._seats = {name: p.seat for name, p in parameters.items() if p.seat and name not in self._adamw}
        for name, seat in self._seats.items():
            if parameters[name].size != math.prod(seat.shape):
                raise InputError(f"Muon needs the whole of {name!r}, and was given a part")
        super().__init__(parameters, lr, betas=betas, eps=eps, weight_decay=weight_decay, no_decay=no_decay)
        # Where each parameter's checksums begin among those of its span.
        self._chunks = {name: (span, row) for span in self.spans for name, row in span.first_chunks.items()}
        self._stacks = [self._stack(shape, slots) for shape, slots in _stacks_of(self._seats, parameters)]

    def launch(
        self,
        settings: Array,
        verdict: Array | None = None,
        flag: Array | None = None,
        sums: Mapping[Span, Array] | None = None,
    ) -> None:
        rest: dict[Span, Array] = {}  # the shares of the sums that AdamW writes
        if sums:
            for part in self._buffers:
                span, row = self._chunks[next(iter(part.members))]
                rest[part] = sums[span][row : row + part.chunk_count]
        super().launch(settings[:-_OWN_SETTINGS], verdict, flag, rest)
        gradients = {span: span.gradient for span in self.spans}
        for stack in self._stacks:
            stack.launch(gradients, settings[-_OWN_SETTINGS:], verdict, flag, sums)

    def settings(self) -> dict[str, object]:
        return super().settings() | {"adamw": sorted(self._adamw)}

    def _elementwise_spans(self) -> list[Span]:
        parts = []
        for span in self.spans:
            rest = {name: one for name, one in span.members.items() if name not in self._seats}
            parts += spans_of(rest, self._no_decay)
        return parts

    def _step_settings(self, lr: float) -> list[float]:
        return [*super()._step_settings(lr), lr, lr * self.weight_decay, self.momentum, 1 - self.momentum]

    def _stack(self, shape: Shape, slots: Mapping[int, str]) -> "_Stack":
        runs: list[list[int]] = []
        for slot, name in sorted(slots.items()):
            span = self._chunks[name][0]
            # A run reaches over all that lies between its matrices, and that would cross to the card with them.
            if span.is_offloaded or slots.get(slot - 1) not in span.members:
                runs.append([])
            runs[-1].append(slot)
        return _Stack(shape, [self._run(shape, run[0], [slots[slot] for slot in run]) for run in runs])

    def _run(self, shape: Shape, slot: int, names: Sequence[str]) -> "_Run":
        span, members = self._chunks[names[0]][0], [self.parameters[name] for name in names]
        momentum = self.backend.reserve(
            (len(names), *shape[1:]), span.weights.dtype, "moments", span.store.offload
        )
        places = self.backend.empty((len(names), 3), INT64)
        table = [
            (member.offset - members[0].offset, self._chunks[name][1], name not in self._no_decay)
            for name, member in zip(names, members, strict=True)
        ]
        if self.backend.holds_values:
            places.write(np.array(table, INT64))
        for index, name in enumerate(names):
            self._homes.setdefault("momentum", {})[name] = momentum, index * members[0].size
        start, stop = members[0].offset, members[-1].offset + members[-1].size
        elements = slice(start - span.part.start, stop - span.part.start)
        return _Run(slice(slot, slot + len(names)), span, elements, places, momentum)


class _Run(NamedTuple):
    """Matrices that one launch takes: they have neighbouring `slots`, and lie within these `elements` of a `span`."""

    slots: slice
    span: Span
    elements: slice
    places: Array
    momentum: Array


class _Stack(NamedTuple):
    shape: Shape
    runs: list[_Run]

    def launch(
        self,
        gradients: Mapping[Span, Array],
        settings: Array,
        verdict: Array | None,
        flag: Array | None,
        sums: Mapping[Span, Array] | None,
    ) -> None:
        store = self.runs[0].span.store
        direction = store.backend.empty(self.shape, store.weights.dtype)
        update = direction.like(dtype=(store.narrow or store.weights).dtype)
        if sum(run.momentum.size for run in self.runs) < direction.size:
            direction.clear()
        for slots, span, elements, places, momentum in self.runs:
            ops.muon_momentum(
                gradients[span][elements], momentum, direction[slots], places, settings, verdict, flag
            )
        ops.orthogonalize(direction, update, _STEPS)
        scale = _ADAMW_RMS * math.sqrt(max(self.shape[1:]))
        for slots, span, elements, places, _ in self.runs:
            narrow = span.narrow(elements)
            share = sums[span] if sums else None
            ops.muon_step(span.weights[elements], update[slots], places, settings, scale, narrow, flag, share)


def _stacks_of(
    seats: Mapping[str, Seat], parameters: Mapping[str, Parameter]
) -> Iterator[tuple[Shape, dict[int, str]]]:
    """The shape of each stack that has any of these matrices, and their names by slot."""
    stacks: dict[tuple[object, int, Shape], dict[int, str]] = {}
    for name, seat in seats.items():
        most = max(_STACK_ELEMENTS // math.prod(seat.shape), 1)
        height = math.ceil(seat.among / math.ceil(seat.among / most))
        first = seat.number - seat.number % height
        shape = (min(height, seat.among - first), *seat.shape)
        stacks.setdefault((parameters[name].store, first, shape), {})[seat.number - first] = name
    return ((shape, slots) for (_, _, shape), slots in stacks.items())
