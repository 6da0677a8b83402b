"""What each launch of the convolution and of the delta rule costs, for `profiling.modelled`.

The bytes are all that its blocks read and write, as if there were no cache. Only products of 16-bit values count as
FLOPs. All else, float32 products too, counts as instructions, which are taken to go no faster than integer ones.
"""

from typing import Any

from gpudrop.backend.array import Array
from gpudrop.backend.cuda.recurrent import RUN
from gpudrop.backend.ops import DELTA_CHUNK as C
from gpudrop.backend.ops import WIDEST_DELTA_HEAD as KEYS

Cost = tuple[int, int, int]  # FLOPs, bytes and instructions

# A thread's, in one turn of each kernel's main loop, from the 16-bit machine code with its paths for ragged ends.
# The convolution's are for four taps, and those of `delta_gradients` for a head of 128 values.
INSTRUCTIONS = {
    "convolution": 480,
    "convolution_backward": 680,
    "delta_prepare": 3500,
    "delta_scan": 2100,
    "delta_gradients": 6000,
}


def cost(function: str, blocks: int, threads: int, arguments: tuple[Any, ...]) -> Cost:
    instructions = blocks * threads * INSTRUCTIONS[function]
    if function.startswith("convolution"):
        return _convolution(function == "convolution_backward", instructions, arguments)
    *arrays, _, _, key_heads, heads, key_size, value_size, slices, _, span = arguments
    chunks, size, group = arrays[0].shape[0] * span, arrays[0].dtype.itemsize, heads // key_heads
    # The bytes of the launch's part of each array.
    keys, values = chunks * C * 2 * key_heads * key_size * size, chunks * C * heads * value_size * size
    units, squares = chunks * key_heads * 2 * C * KEYS * size, chunks * heads * 2 * C * C * size
    gate, trace = chunks * heads * C * max(size, 4), chunks * heads * slices * 64 * (KEYS + C) * size
    if function == "delta_prepare":
        flops = blocks * 4 * C * C * KEYS
        nbytes = keys + 2 * units + squares + 10 * gate
    elif function == "delta_scan":
        *_, out, traces, entering, leaving = arrays
        sides = 1 if out is None else 2  # K and T, or Q and P too
        flops = blocks * span * 64 * 2 * C * ((1 + sides) * KEYS + sides * C)
        nbytes = sides * (values + slices * (group * units + squares) // 2) + slices * 8 * gate
        nbytes += (traces is not None) * trace + _bytes(entering, leaving)
        instructions *= span
    else:
        flops = blocks * group * 2 * C * (value_size * (3 * KEYS + 2 * C) + 4 * C * KEYS)
        nbytes = values + keys + units + 2 * trace + 10 * gate
        instructions *= group * -(-value_size // 128)
    if size > 2:
        return 0, nbytes, instructions + flops  # a load for each FMA, at most
    return flops, nbytes, instructions


def _convolution(backward: bool, instructions: int, arguments: tuple[Any, ...]) -> Cost:
    """A run also reads the tokens just before it and, backward, just after it."""
    most = 4 if arguments[-5] <= 4 else 8  # taps
    read = _bytes(*arguments[: 1 + backward]) * (1 + backward) * (most - 1) // RUN
    return 0, _bytes(*arguments[:6]) + read, instructions * (RUN + backward * (most - 1)) * most // 4


def _bytes(*arrays: Array | None) -> int:
    return sum(array.nbytes for array in arrays if array is not None)
