"""Loaded modules and their kernels: the checks of a launch, and running it."""

import ctypes
import functools
import math
from dataclasses import dataclass, field

import numpy as np

from . import cards, cubins, ptx
from .assembler import assemble
from .errors import EmulatorError
from .layout import TAG_SHIFT, align
from .library import Launch, Range, Space, Traffic, library

# A module is loaded again for each card and each test, and is the same every time.
_parse = functools.cache(ptx.parse)


@functools.cache
def _assemble(text, name):
    return assemble(_parse(text), name)


def demangle(name):
    if not name.startswith("_Z"):
        return name
    function = ctypes.CDLL("libstdc++.so.6")["__cxa_demangle"]
    function.restype = ctypes.c_char_p
    text = (function(name.encode(), None, None, None) or name.encode()).decode()
    # Without the result and the parameters, it reads as the name expression did.
    depth = 0
    for position in reversed(range(len(text))):
        depth += {")": 1, "(": -1}.get(text[position], 0)
        if depth == 0:
            return text[: position if text[position] == "(" else None].removeprefix("void ")
    return text


class Module:
    def __init__(self, image):
        self.is_cubin = image.startswith(cubins.ELF_MAGIC)
        self.text = cubins.ptx_of(image) if self.is_cubin else image.rstrip(b"\0").decode(errors="replace")
        if ".target" not in self.text:
            raise EmulatorError("bad module", "the image is neither a cubin nor PTX")
        self.register_counts = cubins.register_counts(image) if self.is_cubin else {}
        self.ptx = _parse(self.text)

    def runs_on(self, card):
        return card.runs_cubin_for(self.ptx.target) if self.is_cubin else self.ptx.target <= card.capability


@dataclass(frozen=True)
class Order:
    """The order in which blocks, the warps of a block and the atomics of a warp take their turns."""

    choice: str | int = "forward"

    def __post_init__(self):
        if self.choice not in ("forward", "reverse") and not isinstance(self.choice, int):
            raise ValueError(f'an order is "forward", "reverse" or a seed, not {self.choice!r}')

    def arrange(self, items):
        if self.choice == "forward":
            return items
        if self.choice == "reverse":
            return items[::-1].copy()
        return np.random.default_rng(self.choice).permutation(items)


@dataclass(frozen=True)
class CountedLaunch:
    kernel: str
    blocks: int
    threads: int
    registers: int
    shared_bytes: int
    traffic: Traffic = field(default_factory=Traffic)


class Kernel:
    def __init__(self, module, lowered_name):
        self.module, self.lowered_name, self.name = module, lowered_name, demangle(lowered_name)
        self.declaration = module.ptx.functions[lowered_name]
        self.assembled = _assemble(module.text, lowered_name)
        self.variables = self.assembled.variables
        self.registers = module.register_counts.get(lowered_name, 0)  # unknown without a cubin
        self.max_dynamic_shared_bytes = cards.DEFAULT_SHARED_BYTES - self.variables.static_shared_bytes

    @property
    def max_threads(self):
        # Each of a multiprocessor's four partitions gives registers to whole warps, eight a thread at a time.
        warps = cards.REGISTERS_PER_BLOCK // 4 // (32 * align(max(self.registers, 1), 8)) * 4
        return min(32 * warps, self.declaration.max_threads or cards.MAX_THREADS)

    def allow_dynamic_shared(self, card, size):
        if not 0 <= size <= (room := card.max_shared_bytes - self.variables.static_shared_bytes):
            self._refuse(f"{size} bytes of dynamic shared memory were asked for, and {card.name} has {room}")
        self.max_dynamic_shared_bytes = size

    def check_launch(self, card, grid, block, shared_bytes):
        if self.module.is_cubin and not self.module.runs_on(card):
            self._refuse(f"it was compiled for sm_{self.module.ptx.target}, and the card is {card.name}")
        for name, shape, limits in [("grid", grid, cards.MAX_GRID), ("block", block, cards.MAX_BLOCK)]:
            if not all(1 <= size <= limit for size, limit in zip(shape, limits, strict=False)):
                self._refuse(f"the {name} {shape} is not between (1, 1, 1) and {limits}")
        if math.prod(block) > self.max_threads:
            self._refuse(
                f"the block {block} has more than the {self.max_threads} threads that the card, the launch "
                f"bounds and {self.registers} registers a thread allow"
            )
        allowed = min(
            self.max_dynamic_shared_bytes, card.max_shared_bytes - self.variables.static_shared_bytes
        )
        if shared_bytes > allowed:
            self._refuse(
                f"{shared_bytes} bytes of dynamic shared memory exceed the {allowed} that "
                f"max_dynamic_shared_size_bytes and {card.name} allow"
            )

    def check_arguments(self, arguments):
        """CUDA checks none of this: it would read each parameter's size from whatever is there."""
        parameters = self.declaration.parameters
        if len(arguments) != len(parameters):
            self._refuse(f"it takes {len(parameters)} arguments and was given {len(arguments)}")
        for index, (argument, parameter) in enumerate(zip(arguments, parameters, strict=True)):
            if argument.size not in (None, parameter.size):
                self._refuse(
                    f"argument {index} has {argument.size} bytes, and its parameter {parameter.size}"
                )

    def read_parameters(self, pointers):
        """Copies the values from the array of pointers that cuLaunchKernel takes."""
        values = ctypes.create_string_buffer(self.variables.parameter_bytes)
        sources = ctypes.cast(pointers, ctypes.POINTER(ctypes.c_void_p))
        for index, offset in enumerate(self.variables.parameter_offsets):
            ctypes.memmove(
                ctypes.byref(values, offset), sources[index], self.declaration.parameters[index].size
            )
        return values

    def tag_arrays(self, parameters, arguments, pinned):
        """Marks each array's pointer with where it came from, and returns the arrays' ranges.

        `pinned` has the block for each extent that lies in pinned host memory, whose twin the kernel reads.
        """
        ranges = {}  # an array passed twice gets one tag, so that its two pointers stay equal
        for index, argument in enumerate(arguments):
            if argument.extent:
                begin, size = argument.extent
                data, name, space = begin, f"argument {index}", Space.GLOBAL
                if block := pinned.get(argument.extent):
                    data, name, space = begin + block.shift, f"pinned {name}", Space.READ_ONLY
                own = Range(((index + 1) << TAG_SHIFT) + data, size, data, name.encode(), space)
                pointer = ctypes.c_uint64.from_buffer(parameters, self.variables.parameter_offsets[index])
                pointer.value += ranges.setdefault(argument.extent, own).begin - begin
        return list(ranges.values())

    def counted(self, grid, block, shared_bytes):
        shared_bytes += self.variables.static_shared_bytes
        return CountedLaunch(self.name, math.prod(grid), math.prod(block), self.registers, shared_bytes)

    def run(self, grid, block, shared_bytes, parameters, arrays, blocks, order, traffic, touched):
        ranges = arrays + self.variables.launch_ranges(parameters, shared_bytes)
        blocks = order.arrange(blocks)
        warps = order.arrange(np.arange(-(-math.prod(block) // 32), dtype=np.uint32))
        lanes = order.arrange(np.arange(32, dtype=np.uint32))
        launch = Launch(
            ctypes.pointer(self.assembled.program),
            (Range * len(ranges))(*ranges),
            *(indices.ctypes.data for indices in (blocks, warps, lanes)),
            len(ranges),
            len(blocks),
            grid,
            block,
            shared_bytes,
            traffic and ctypes.pointer(traffic),
            touched and ctypes.pointer(touched),
        )
        if report := library().launch(launch):
            fault = report.contents
            where = f", at `{self.assembled.sources[fault.instruction]}`" if fault.instruction >= 0 else ""
            raise EmulatorError(
                fault.kind.decode(),
                fault.detail.decode() + where,
                kernel=self.name,
                block=coordinates(fault.block, grid) if fault.block >= 0 else None,
                thread=coordinates(fault.thread, block) if fault.thread >= 0 else None,
            )

    def _refuse(self, detail):
        raise EmulatorError("illegal launch", detail, kernel=self.name)


def coordinates(index, shape):
    return index % shape[0], index // shape[0] % shape[1], index // (shape[0] * shape[1])


def chosen_blocks(grid, choice):
    """The linear indices of the blocks that only_blocks lets run."""
    count = math.prod(grid)
    if choice is None:
        return np.arange(count, dtype=np.uint64)
    if callable(choice):
        return np.array(
            [index for index in range(count) if choice(coordinates(index, grid), grid)], np.uint64
        )
    indices = set()
    for block in choice:
        position, shape = (
            ((*block, 0, 0)[:3], grid) if isinstance(block, tuple) else ((block, 0, 0), (count, 1, 1))
        )
        if all(-size <= index < size for index, size in zip(position, shape, strict=True)):
            indices.add(np.ravel_multi_index(position, shape, mode="wrap", order="F"))
    return np.array(sorted(indices), np.uint64)
