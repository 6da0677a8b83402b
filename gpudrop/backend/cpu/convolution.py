"""The short causal convolution, some channels at a time.

The documents are laid end to end with a gap before each, which holds zeros or the state. No tap then needs a mask.
"""

from collections.abc import Sequence

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from gpudrop.backend.cpu.elementwise import sigmoid
from gpudrop.backend.cpu.precision import widen
from gpudrop.backend.cpu.threads import cut, piece_size, spread
from gpudrop.backend.dtypes import HostArray

_FEWEST_CHANNELS = 128  # of a piece. With fewer, NumPy's inner loops are too short.


class _Spaced:
    """Where the tokens that are not padding lie, once there are gaps between the documents."""

    def __init__(self, starts: HostArray, taps: int) -> None:
        self.gap = taps - 1
        index = np.arange(starts.shape[1])
        self.padding = starts > index
        self.rows, self.columns = np.nonzero(~self.padding)
        self.first = (starts == index)[self.rows, self.columns]
        self.places = np.arange(len(self.rows)) + self.gap * np.cumsum(self.first)
        self.size = len(self.rows) + self.gap * int(self.first.sum())

    def pieces(self, channels: int) -> Sequence[slice]:
        tokens = self.padding.size
        return cut(channels, max(piece_size(tokens * channels) // tokens, _FEWEST_CHANNELS))

    def take(self, x: HostArray, part: slice) -> HostArray:
        return widen(x[self.rows, self.columns, part])

    def put(self, x: HostArray, part: slice, values: HostArray) -> None:
        x[self.rows, self.columns, part] = values
        x[self.padding, part] = 0

    def spaced(self, values: HostArray) -> HostArray:
        """With a gap at the end too."""
        spaced = np.zeros((self.size + self.gap + 1, values.shape[1]), values.dtype)
        spaced[self.places] = values
        return spaced

    def windows(self, spaced: HostArray) -> HostArray:
        """`[place, channel, tap]`, from each place on."""
        return sliding_window_view(spaced, self.gap + 1, axis=0)

    def sums(self, spaced: HostArray, weight: HostArray, lead: int) -> HostArray:
        """For each token, that over the window which begins `lead` places before it."""
        sums = np.einsum("pct,tc->pc", self.windows(spaced), weight.T.copy())
        return np.asarray(sums[self.places - lead])


def _thirds(part: slice, channels: int) -> list[slice]:
    return [slice(part.start + n * channels, part.stop + n * channels) for n in range(3)]


def convolution(
    x: HostArray,
    weight: HostArray,
    positions: HostArray,
    starts: HostArray,
    out: HostArray,
    silu: bool,
    state: HostArray | None,
) -> None:
    (channels, taps), gated = weight.shape, x.shape != out.shape
    at = _Spaced(starts, taps)
    behind = np.arange(-at.gap, 0)
    first_rows, last = at.rows[at.first], np.diff(at.rows, append=-1) != 0
    known = (positions[first_rows, at.columns[at.first], None] + behind >= 0)[..., None]

    def work(part: slice) -> None:
        before, after, values = _thirds(part, channels)
        inputs = at.take(x, before)
        if gated:
            inputs *= at.take(x, values)
        spaced = at.spaced(inputs)
        if state is not None:
            spaced[at.places[at.first, None] + behind] = np.where(known, state[first_rows, :, part], 0)
            state[at.rows[last], :, part] = spaced[at.places[last, None] + behind + 1]
        result = at.sums(spaced, weight[part], at.gap)
        if silu:
            result *= sigmoid(result)
        if gated:
            result *= at.take(x, after)
        at.put(out, part, result)

    spread(work, at.pieces(channels))


def convolution_backward(
    dout: HostArray,
    x: HostArray,
    weight: HostArray,
    starts: HostArray,
    dx: HostArray,
    silu: bool,
    dweight: HostArray | None,
    add: bool,
) -> None:
    (channels, taps), gated = weight.shape, x.shape != dout.shape
    at = _Spaced(starts, taps)

    def work(part: slice) -> None:
        before, after, values = _thirds(part, channels)
        inputs, upstream = at.take(x, before), at.take(dout, part)
        others = at.take(x, values) if gated else None
        spaced = at.spaced(inputs if others is None else inputs * others)
        result = at.sums(spaced, weight[part], at.gap)
        if silu:
            slope = sigmoid(result)
            activated = result * slope
            result -= activated
            result += 1
            slope *= result
            result = activated
        if gated:
            at.put(dx, after, upstream * result)
            upstream *= at.take(x, after)
        if silu:
            upstream *= slope
        dsums = at.spaced(upstream)
        if dweight is not None:
            sums = np.einsum("pct,pc->tc", at.windows(spaced), dsums[at.gap :]).T
            dweight[part] = dweight[part] + sums if add else sums
        through = at.sums(dsums, weight[part, ::-1], 0)
        if others is not None:
            at.put(dx, values, through * inputs)
            through *= others
        at.put(dx, before, through)

    spread(work, at.pieces(channels))


def document_marks(positions: HostArray, starts: HostArray, marks: HostArray) -> None:
    present = starts <= np.arange(starts.shape[1])
    marks[...] = np.stack([positions, positions > 0, present]) * present
