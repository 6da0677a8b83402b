"""Where documents begin and end, for the functions and the layers that carry something from token to token."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from gpudrop.autograd.arithmetic import alike
from gpudrop.autograd.recording import record
from gpudrop.autograd.slot import Slot
from gpudrop.autograd.tensor import Tensor
from gpudrop.autograd.tiles import outside_tiles
from gpudrop.autograd.tokens import Tokens, as_ids, visibility
from gpudrop.backend import ops
from gpudrop.backend.array import Array, Shape
from gpudrop.backend.dtypes import INT32, HostArray, wide
from gpudrop.base.errors import InputError


class DocumentBounds(NamedTuple):
    """Each is `[rows, length, 1]` in float32 or better, and is 0 for padding."""

    position: Tensor  # the number of earlier tokens in the document, with those in a cache
    continues: Tensor  # 1 if there is any, and else 0: the factor on a state that comes from the token before
    present: Tensor  # 1


def document_bounds(x: Tensor, documents: Tokens | ArrayLike | None = None) -> DocumentBounds:
    """For the tokens of `x` `[rows, length, ...]`, which gives only its shape, dtype and device."""
    alike("document_bounds", x)
    if x.ndim < 2 or not x.size:
        raise InputError(f"document_bounds: needs [rows, length, ...], not shape {x.shape}")
    marks = x.backend.empty((3, *x.shape[:2]), wide(x.element))
    ops.document_marks(*places("document_bounds", x, documents), marks)
    return DocumentBounds(*(Tensor(marks[n : n + 1].reshape(*x.shape[:2], 1)) for n in range(3)))


def document_sums(x: Tensor, documents: Tokens | ArrayLike) -> Tensor:
    """For each token of `x` `[rows, length]`, the sum over its document, in float32 or better. Padding gets 0."""
    alike("document_sums", x)
    if x.ndim != 2 or not x.size:
        raise InputError(f"document_sums: needs a tensor [rows, length], not one of shape {x.shape}")
    node = _DocumentSums(*extents("document_sums", x, documents))
    return record(node, [x], node.of(x.wide_data))


@dataclass
class _DocumentSums:
    starts: Array
    ends: Array

    def of(self, x: Array) -> Array:
        out = x.like()
        ops.document_sums(x, self.starts, self.ends, out)
        return out

    def backward(self, dout: Slot, dx: Slot) -> None:
        dx.add(self.of(dout.take()))


def places(name: str, x: Tensor, documents: Tokens | ArrayLike | None) -> tuple[Array, Array]:
    """Each token's position and its document's start."""
    labels = _labels(name, x, documents)
    if isinstance(labels, Tokens):
        return labels.positions, labels.starts
    positions, starts, _ = visibility(labels)
    return x.backend.upload(positions.astype(INT32)), x.backend.upload(starts.astype(INT32))


def extents(name: str, x: Tensor, documents: Tokens | ArrayLike | None) -> tuple[Array, Array]:
    """The start and the end of each token's document, for an op that needs all of a row at once."""
    outside_tiles(name)
    labels = _labels(name, x, documents)
    if isinstance(labels, Tokens):
        return labels.starts, labels.ends
    _, starts, ends = visibility(labels)
    return x.backend.upload(starts.astype(INT32)), x.backend.upload(ends.astype(INT32))


def _labels(name: str, x: Tensor, documents: Tokens | ArrayLike | None) -> Tokens | HostArray:
    """With no `documents`, each row is one."""
    given = np.zeros(x.shape[:2], INT32) if documents is None else documents
    labels = given if isinstance(given, Tokens) else as_ids("documents", given)
    if labels.shape != x.shape[:2]:
        raise InputError(f"{name}: documents of shape {labels.shape} do not go with a tensor of {x.shape}")
    return labels


def state_of(x: Tensor, documents: Tokens | ArrayLike | None, declared: object, shape: Shape) -> Array | None:
    """In decoding, the cache's wide memory for this call. It has some whether or not a `State` was declared."""
    if not isinstance(documents, Tokens):
        return None
    return documents.state(declared, shape, wide(x.element))
