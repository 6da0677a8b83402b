"""Finding, checking and reading the tensors of a model's files, in floats or in bitsandbytes' NF4."""

import math
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import msgspec
import numpy as np

from gpudrop.backend.array import Shape
from gpudrop.backend.dtypes import FLOAT32, HostArray
from gpudrop.backend.ops import NF4_BLOCK, NF4_NESTED, Halves
from gpudrop.base.errors import InputError
from gpudrop.base.records import Json
from gpudrop.formats.hugging_face.family import typed
from gpudrop.formats.hugging_face.folder import CONFIG, INDEX, WEIGHTS, Folder
from gpudrop.formats.hugging_face.layout import Layout
from gpudrop.model.nf4 import LEVELS, Nf4, tables_of
from gpudrop.model.quantized import Quantization
from gpudrop.model.tensors import TensorFile, Tensors

_LFS_POINTER = b"version https://git-lfs"

_IMPLEMENTED = "bitsandbytes' nf4"
_STATE = ".quant_state.bitsandbytes__nf4"
_BESIDE = (_STATE, ".absmax", ".quant_map", ".nested_absmax", ".nested_quant_map")  # a matrix's name


class Checkpoint:
    """Names, shapes and dtypes are checked at once, and the values come one tensor at a time."""

    def __init__(self, folder: Folder, layout: Layout) -> None:
        self._folder, self._layout = folder, layout
        self._homes: dict[str, tuple[TensorFile, str]] = {}  # by their usual names
        for file in map(opened, weight_files(folder)):
            for name in file:
                usual = layout.family.usual_name(name)
                if usual and not layout.family.ignores(usual, layout.config):
                    self._homes[usual] = file, name
        self._packed = {theirs for theirs in layout.matrices if theirs + _STATE in self._homes}
        codes = {theirs + suffix for theirs in self._packed for suffix in ("", *_BESIDE)}
        for theirs, (file, name) in self._homes.items():
            if theirs not in codes:
                file.check_is_float(name)
        self._settle_tied_table()
        extra = self._homes.keys() - layout.parts.keys() - codes
        if extra:
            raise InputError(f"{folder} has the tensor {min(extra)}, for which its {CONFIG} has no place")
        shapes = {theirs: file.shapes[name] for theirs, (file, name) in self._homes.items()}
        for theirs in layout.parts:
            shape = layout.their_shape(theirs)
            if theirs not in self._packed and shapes.get(theirs) != shape:
                found = f"has shape {shapes[theirs]}" if theirs in shapes else "is missing"
                raise InputError(f"{folder} is damaged: {theirs} {found}, and its {CONFIG} calls for {shape}")

    def weights(self) -> Tensors:
        """In floats, even those that are stored in 4 bits."""
        return self._layout.ours(self._tensor, self._columns)

    def packed(self, name: str) -> Nf4 | None:
        """One of our weights, if it is stored in 4 bits."""
        theirs = self._layout.their_name(name)
        if theirs not in self._packed:
            return None
        whole = self._read_packed(theirs)
        if len(self._layout.parts[theirs]) == 1:
            return whole
        inputs = self._layout.shapes[name][0]
        rows = np.arange(self._layout.matrix_shape(theirs)[1])[self._layout.columns(theirs)[name]]
        runs = np.split(rows, np.flatnonzero(np.diff(rows) != 1) + 1)
        if any(run[0] * inputs % NF4_BLOCK for run in runs):
            raise InputError(f"cannot read {theirs} of {self._folder}: its parts do not begin with a block")
        parts = [whole.part(run[0] * inputs, len(run) * inputs) for run in runs]
        return parts[0]._replace(
            codes=np.concatenate([part.codes for part in parts]),
            maxima=np.concatenate([part.maxima for part in parts]),
        )

    def _tensor(self, theirs: str) -> HostArray:
        if theirs not in self._packed:
            file, name = self._homes[theirs]
            return file[name]
        upright = self._read_packed(theirs).weight(self._layout.matrix_shape(theirs), Halves())
        return self._layout.turned(theirs, upright)

    def _columns(self, theirs: str, columns: slice) -> HostArray:
        file, name = self._homes[theirs]
        return file.columns(name, columns)

    def _read_packed(self, theirs: str) -> Nf4:
        shape = self._layout.matrix_shape(theirs)[::-1]
        try:
            return _nf4(lambda suffix: TensorFile.raw(*self._homes[theirs + suffix]), shape)
        except KeyError as error:
            raise InputError(f"cannot read {theirs} of {self._folder}: {error} is missing") from None
        except (ValueError, msgspec.DecodeError) as error:
            raise InputError(f"cannot read {theirs} of {self._folder}: {error}") from None

    def _settle_tied_table(self) -> None:
        """It may be stored under either name, or both."""
        embedding, head = self._layout.their_name("embedding"), self._layout.their_name("head")
        if head in self._homes and head not in self._layout.parts:
            if embedding in self._homes and not np.array_equal(self._tensor(embedding), self._tensor(head)):
                raise InputError(
                    f"{self._folder} has its own {head}, though its {CONFIG} says that it is tied"
                )
            self._homes[embedding] = self._homes.pop(head)


class _Index(msgspec.Struct):
    weight_map: dict[str, str] = {}


def weight_files(folder: Folder) -> list[Path]:
    if folder.has(WEIGHTS):
        return [folder.weights_file(WEIGHTS)]
    shards = folder.read(INDEX, _Index).weight_map.values()
    for name in shards:
        if Path(name).name != name:
            raise InputError(f"{folder.path / INDEX} names {name!r}, which is not a file beside it")
    return [folder.weights_file(name) for name in sorted(set(shards)) or [WEIGHTS]]


def opened(path: Path) -> TensorFile:
    """On a machine without Git LFS, `git clone` leaves a pointer in place of a large file."""
    start = b""
    with suppress(OSError), path.open("rb") as file:
        start = file.read(len(_LFS_POINTER))
    if start == _LFS_POINTER:
        raise InputError(f"cannot read {path}: it is only a Git LFS pointer; run `git lfs pull`")
    return TensorFile(path)


class FourBits(msgspec.Struct):
    """A config's `quantization_config`."""

    quant_method: str | None = None  # the first releases had only bitsandbytes, and did not say
    load_in_8bit: bool = False
    load_in_4bit: bool = False
    bnb_4bit_quant_type: str = "fp4"
    bnb_4bit_use_double_quant: bool = False
    llm_int8_skip_modules: list[str] | None = None

    @property
    def method(self) -> str:
        if self.quant_method not in (None, "bitsandbytes") or not (self.load_in_4bit or self.load_in_8bit):
            return self.quant_method or "a method that it does not name"
        if self.load_in_4bit:
            return f"bitsandbytes' {self.bnb_4bit_quant_type}"
        return "bitsandbytes' 8 bits"

    def quantization(self, layout: Layout) -> Quantization:
        """The parts of a fused matrix share their nested blocks, so theirs are made plain."""
        given = self.llm_int8_skip_modules or []
        skipped = {*given, *filter(None, map(layout.family.usual_name, given))}
        spared: list[str] = []
        plain: list[str] = []
        for theirs, names in layout.matrices.items():
            if any(f".{module}." in f".{theirs}" for module in skipped):
                spared += names
            elif len(names) > 1 or not self.bnb_4bit_use_double_quant:
                plain += names
        return Quantization(tuple(spared), tuple(plain))


def read_four_bits(keys: Json) -> FourBits | None:
    if keys.get("quantization_config") is None:
        return None
    settings: FourBits = typed(keys, "quantization_config", FourBits)
    if settings.method != _IMPLEMENTED:
        raise InputError(
            f"its weights are quantized by {settings.method}, and gpudrop implements only {_IMPLEMENTED}"
        )
    return settings


class _State(msgspec.Struct):
    shape: tuple[int, int]
    blocksize: int
    nested_blocksize: int | None = None
    nested_offset: float = 0.0


def _nf4(raw: Callable[[str], HostArray], shape: Shape) -> Nf4:
    """`raw` gives the matrix's tensor with some suffix, as it is stored, and `shape` is `[out, in]`."""
    state = msgspec.json.decode(raw(_STATE).tobytes(), type=_State)
    if state.blocksize != NF4_BLOCK or state.nested_blocksize not in (None, NF4_NESTED):
        raise InputError(f"it is quantized in blocks other than {NF4_BLOCK} and {NF4_NESTED}")
    size = math.prod(shape)
    blocks = -(-size // NF4_BLOCK)
    codes, maxima = raw("").reshape(-1).view(np.uint8), raw(".absmax")
    if state.nested_blocksize is None:
        nested, table = None, np.zeros(NF4_NESTED, FLOAT32)
        fits = maxima.dtype == FLOAT32
    else:
        nested, table = raw(".nested_absmax"), raw(".nested_quant_map")
        groups = -(-blocks // NF4_NESTED)
        fits = maxima.dtype == np.uint8 and (nested.shape, table.shape) == ((groups,), (NF4_NESTED,))
    if not fits or (state.shape, codes.shape, maxima.shape) != (shape, (-(-size // 2),), (blocks,)):
        raise InputError(f"its codes are not those of a matrix of shape {shape}")
    levels = raw(".quant_map").reshape(LEVELS.shape)
    return Nf4(codes, maxima, nested, tables_of(table, levels, state.nested_offset))
