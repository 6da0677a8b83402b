"""Named tensors that move one at a time, so that no more than one of them is ever on the host."""

import json
import math
import weakref
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

import numpy as np
from safetensors import SafetensorError, safe_open

from gpudrop.autograd.parameter import Parameter
from gpudrop.backend.array import Shape
from gpudrop.backend.dtypes import BFLOAT16, FLOAT16, FLOAT32, FLOAT64, DType, HostArray, wide
from gpudrop.base.errors import InputError

_FLOATS = {"F64": FLOAT64, "F32": FLOAT32, "F16": FLOAT16, "BF16": BFLOAT16}  # by safetensors' names
_DTYPES = _FLOATS | {"U8": np.dtype(np.uint8), "BOOL": np.dtype(bool)}  # of 4-bit codes, and of masks
_WRITTEN_AT_ONCE = 2**24  # elements


class Tensors(Mapping[str, HostArray]):
    """Each is fetched when it is asked for, and is not kept."""

    def __init__(self, shapes: Mapping[str, Shape], fetch: Callable[[str], HostArray]) -> None:
        self.shapes, self._fetch = shapes, fetch

    @staticmethod
    def of(tensors: Mapping[str, HostArray]) -> "Tensors":
        if isinstance(tensors, Tensors):
            return tensors
        return Tensors({name: values.shape for name, values in tensors.items()}, tensors.__getitem__)

    def __getitem__(self, name: str) -> HostArray:
        if name not in self.shapes:
            raise KeyError(name)
        return self._fetch(name)

    def __contains__(self, name: object) -> bool:
        return name in self.shapes

    def __iter__(self) -> Iterator[str]:
        return iter(self.shapes)

    def __len__(self) -> int:
        return len(self.shapes)

    def map(self, change: Callable[[str, HostArray], HostArray]) -> "Tensors":
        """`change(name, values)` keeps the shape."""
        return Tensors(self.shapes, lambda name: change(name, self[name]))


def tensors_of(parameters: Mapping[str, Parameter]) -> Tensors:
    shapes = {name: parameter.shape for name, parameter in parameters.items()}
    return Tensors(shapes, lambda name: parameters[name].numpy())


def grown(values: HostArray, shape: Shape) -> HostArray:
    """A table with so many rows. A new one is the mean of the others, so its token is no likelier than theirs."""
    if len(values) >= shape[0]:
        return values[: shape[0]]
    mean = values.mean(axis=0, dtype=np.float64).astype(values.dtype)
    return np.vstack([values, np.tile(mean, (shape[0] - len(values), 1))])


class TensorFile(Tensors):
    """A safetensors file of floats. The library checks it, but would keep all that was read of it in memory.

    The file stays open, so a run that is still training may remove it meanwhile.
    """

    def __init__(self, path: Path) -> None:
        try:
            with safe_open(path, framework="numpy") as file:
                self.metadata: dict[str, str] = file.metadata() or {}
                parts = {name: file.get_slice(name) for name in file.offset_keys()}
                kinds = {name: part.get_dtype() for name, part in parts.items()}
                self.shapes = {name: tuple(part.get_shape()) for name, part in parts.items()}
            self._path, self._file = path, path.open("rb")
        except (OSError, SafetensorError) as error:
            raise InputError(f"cannot read {path}: {error}") from error
        weakref.finalize(self, self._file.close)
        self.dtypes = {name: _DTYPES[kind] for name, kind in kinds.items() if kind in _DTYPES}
        self._kinds = kinds
        for name in kinds.keys() - self.dtypes.keys():
            self.check_is_float(name)
        self._before_end, left = {}, 0  # the tensors fill the end of the file, with no gaps
        for name in reversed(kinds):
            left += math.prod(self.shapes[name]) * self.dtypes[name].itemsize
            self._before_end[name] = left

    def check_is_float(self, name: str) -> None:
        if self._kinds[name] not in _FLOATS:
            raise InputError(
                f"{self._path} holds {name} as {self._kinds[name]}; quantized weights must be bitsandbytes' nf4"
            )

    def __getitem__(self, name: str) -> HostArray:
        """In float32 or better."""
        values = self.raw(name)
        if values.itemsize > 2:
            return values
        return values.astype(FLOAT32)

    def columns(self, name: str, columns: slice) -> HostArray:
        """Of a matrix that is too large to read whole, in float32 or better."""
        try:
            start = self._file.seek(-self._before_end[name], 2)
            stored = np.memmap(self._file, self.dtypes[name], "r", start, self.shapes[name])
        except OSError as error:
            raise InputError(f"cannot read {self._path}: {error}") from error
        return np.array(stored[:, columns], wide(stored.dtype))

    def raw(self, name: str) -> HostArray:
        values = np.empty(self.shapes[name], self.dtypes[name])
        try:
            self._file.seek(-self._before_end[name], 2)
            self._file.readinto(values.reshape(-1).view(np.uint8).data)
        except OSError as error:
            raise InputError(f"cannot read {self._path}: {error}") from error
        return values


def write_tensors(
    path: Path,
    tensors: Tensors,
    dtype: DType,
    metadata: Mapping[str, str] | None = None,
    rounded: Callable[[str, HostArray], HostArray] = lambda name, values: values,
) -> None:
    """A safetensors file, which the library could only write from all the tensors at once.

    A large tensor is `rounded` and written in pieces, so that there is no second copy of it.
    """
    kind, end = next(name for name, its in _FLOATS.items() if its == dtype), 0
    header: dict[str, object] = {"__metadata__": metadata} if metadata else {}
    for name, shape in tensors.shapes.items():
        start, end = end, end + math.prod(shape) * dtype.itemsize
        header[name] = {"dtype": kind, "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for name in tensors:
            rows = np.atleast_1d(tensors[name])
            for piece in np.array_split(rows, rows.size // _WRITTEN_AT_ONCE + 1):
                file.write(np.ascontiguousarray(rounded(name, piece), dtype).reshape(-1).view(np.uint8).data)
            del rows, piece
