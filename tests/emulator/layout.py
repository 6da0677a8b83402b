"""Where a kernel's registers and variables are, and what its addresses look like.

The top 16 bits of a generic address are a tag. They name the window of a state space, or the array argument
from which the pointer came, and are zero in any other pointer. Inside a window the variables lie far apart.
So a stray index lands in no region at all, never in a neighbour.
"""

import ctypes
from typing import NamedTuple

from .library import Range, Space

TAG_SHIFT = 48
WINDOWS = {
    "shared": 0x7FF1 << TAG_SHIFT,
    "local": 0x7FF2 << TAG_SHIFT,
    "param": 0x7FF3 << TAG_SHIFT,
    "const": 0x7FF4 << TAG_SHIFT,
}
VARIABLE_SPACING = 1 << 22
DYNAMIC_SHARED = VARIABLE_SPACING  # the first slot of the shared window

SPECIAL_REGISTERS = [
    *(f"%{name}.{axis}" for name in ("tid", "ctaid", "ntid", "nctaid") for axis in "xyz"),
    "%laneid",
    "%warpid",
    "%lanemask_lt",
    "%dynamic_smem_size",
]


class Symbol(NamedTuple):
    """A variable: its window, and its address inside the window."""

    window: int
    address: int
    is_generic: bool = False  # whether taking its address gives the window too


def align(offset, alignment):
    return -(-offset // alignment) * alignment


class Rows:
    """Hands out the rows of a warp's register file."""

    def __init__(self):
        self.count = len(SPECIAL_REGISTERS)
        self.constants = []  # (row, 32 bits)
        self._row_of_constant = {}

    def new(self, count):
        self.count += count
        return self.count - count

    def constant(self, value):
        """The first of two rows, so that the constant serves at any width."""
        value %= 2**64
        if value not in self._row_of_constant:
            row = self._row_of_constant[value] = self.new(2)
            self.constants += [(row, value % 2**32), (row + 1, value >> 32)]
        return self._row_of_constant[value]


class Variables:
    """Gives addresses to the variables of one kernel."""

    def __init__(self, parameters):
        self.ranges = []
        self.static_shared_bytes = 0
        self.local_bytes = 0
        self._buffers = []

        self.parameter_offsets, self.parameter_bytes = [], 0
        for parameter in parameters:
            self.parameter_offsets.append(align(self.parameter_bytes, parameter.alignment))
            self.parameter_bytes = self.parameter_offsets[-1] + parameter.size

    def parameter(self, index):
        return Symbol(WINDOWS["param"], self.parameter_offsets[index])

    def place(self, variable):
        slot = DYNAMIC_SHARED + VARIABLE_SPACING * (1 + len(self.ranges))
        if variable.space == "shared":
            if variable.size is None:
                return Symbol(WINDOWS["shared"], DYNAMIC_SHARED)
            offset = align(self.static_shared_bytes, variable.alignment)  # aligned as if they were packed
            self.static_shared_bytes = offset + variable.size
            return self._add(variable, "shared", slot + offset, Space.SHARED)
        if variable.space in ("local", "param"):  # a call passes its arguments through local memory
            self.local_bytes += variable.size
            return self._add(variable, "local", slot, Space.LOCAL)
        self._buffers.append(ctypes.create_string_buffer(variable.initial, variable.size))
        symbol = self._add(variable, "const", slot, Space.READ_ONLY, ctypes.addressof(self._buffers[-1]))
        return symbol._replace(is_generic=variable.space == "global")

    def launch_ranges(self, parameters, dynamic_shared_bytes):
        """The ranges of a launch other than its arrays, given the buffer with its parameters."""
        dynamic = WINDOWS["shared"] + DYNAMIC_SHARED
        return [
            Range(
                WINDOWS["param"],
                len(parameters),
                ctypes.addressof(parameters),
                b"the parameters",
                Space.READ_ONLY,
            ),
            Range(dynamic, dynamic_shared_bytes, None, b"dynamic shared memory", Space.SHARED),
            *self.ranges,
        ]

    def _add(self, variable, window, address, space, data=None):
        name = f"{variable.space} variable {variable.name}".encode()
        self.ranges.append(Range(WINDOWS[window] + address, variable.size, data, name, space))
        return Symbol(WINDOWS[window], address)
