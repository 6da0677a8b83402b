"""The tape that users hold: one recording, for one backward."""

from __future__ import annotations

from contextlib import ExitStack

import numpy as np
from numpy.typing import ArrayLike

from gpudrop.autograd.parameter import Parameter, Store
from gpudrop.autograd.recording import Recording, recording_to
from gpudrop.autograd.tensor import Tensor
from gpudrop.backend.array import Array
from gpudrop.backend.watch import region
from gpudrop.base.checks import Recompute, as_level
from gpudrop.base.errors import InputError, StateError


class Tape:
    """Records what is computed from parameters inside its `with` block.

    `recompute` trades time for memory, with identical results. At "cheap", the outputs of norms and
    activations are made again in backward; at "block", so is all within each `recomputable` function; and
    with a number, all within the first so many of those.
    """

    def __init__(self, *, recompute: Recompute = "none") -> None:
        self.recording = Recording(recompute=as_level("recompute", recompute))
        self._spent = False
        self._block = ExitStack()

    def __enter__(self) -> Tape:
        if self._spent:
            raise StateError("this tape has run its backward; make a new one")
        self._block.enter_context(recording_to(self.recording))
        return self

    def __exit__(self, *exception: object) -> None:
        self._block.close()

    def backward(self, output: Tensor, gradient: ArrayLike | Tensor | None = None) -> None:
        """Add the gradient of `output` to each parameter's `grad`, freeing what was kept on the way.

        `gradient` is the upstream gradient, which a scalar output may leave out.
        """
        if self._spent:
            raise StateError("this tape has run its backward and kept nothing; record a new one")
        slot = self.recording.slot(output) if isinstance(output, Tensor) else None
        if slot is None:
            raise StateError("this is not a tensor that was computed from a parameter on this tape")
        if any(store.revision != revision for store, revision in self.recording.revisions.items()):
            raise StateError("the weights changed between the forward and its backward")
        if not self.recording.backward_follows:
            self._claim_gradients(
                [*self.recording.revisions, *([output.store] if isinstance(output, Parameter) else [])]
            )
        slot.add(_upstream(output, gradient))
        self._spent = True
        with region("backward"):
            self.recording.run_backward()

    @staticmethod
    def _claim_gradients(stores: list[Store]) -> None:
        if any(store.in_open_group() for store in stores):
            raise StateError("a trainer is summing these gradients, so no other backward may add to them yet")
        for store in stores:
            store.has_stray_gradients = True


def _upstream(output: Tensor, gradient: ArrayLike | Tensor | None) -> Array:
    if gradient is None:
        if output.size != 1:
            raise InputError(f"backward from a tensor of shape {output.shape} needs its upstream gradient")
        gradient = np.ones(output.shape)
    if isinstance(gradient, Tensor) and (gradient.backend, gradient.dtype) == (output.backend, output.dtype):
        seed = gradient.data
    else:
        seed = output.backend.upload(np.asarray(gradient).astype(output.element))
    if seed.shape != output.shape:
        raise InputError(f"the upstream gradient has shape {seed.shape}, but the output has {output.shape}")
    return seed
