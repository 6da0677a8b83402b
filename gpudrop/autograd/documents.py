"""Where documents begin, for the functions and the layers that carry something from token to token."""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from gpudrop.autograd.arithmetic import alike
from gpudrop.autograd.tensor import Tensor
from gpudrop.autograd.tokens import Tokens, as_ids, visibility
from gpudrop.backend import ops
from gpudrop.backend.array import Array, Shape
from gpudrop.backend.dtypes import INT32, wide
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


def places(name: str, x: Tensor, documents: Tokens | ArrayLike | None) -> tuple[Array, Array]:
    """Each token's position and its document's start. With no `documents`, each row is one."""
    given = np.zeros(x.shape[:2], INT32) if documents is None else documents
    labels = given if isinstance(given, Tokens) else as_ids("documents", given)
    if labels.shape != x.shape[:2]:
        raise InputError(f"{name}: documents of shape {labels.shape} do not go with a tensor of {x.shape}")
    if isinstance(labels, Tokens):
        return labels.positions, labels.starts
    positions, starts, _ = visibility(labels)
    return x.backend.upload(positions.astype(INT32)), x.backend.upload(starts.astype(INT32))


def state_of(x: Tensor, documents: Tokens | ArrayLike | None, declared: object, shape: Shape) -> Array | None:
    """In decoding, the cache's wide memory for this call. It has some whether or not a `State` was declared."""
    if not isinstance(documents, Tokens):
        return None
    return documents.state(declared, shape, wide(x.element))
