"""Finding and checking the tensors of a model's files."""

from contextlib import suppress
from pathlib import Path

import msgspec
import numpy as np

from gpudrop.backend.dtypes import HostArray
from gpudrop.backend.ops import NF4_BLOCK, Halves
from gpudrop.base.errors import InputError
from gpudrop.formats.hugging_face.folder import CONFIG, INDEX, WEIGHTS, Folder
from gpudrop.formats.hugging_face.four_bits import BESIDE, STATE, read_packed
from gpudrop.formats.hugging_face.layout import Layout
from gpudrop.model.quantized import Nf4
from gpudrop.model.tensors import TensorFile, Tensors

_LFS_POINTER = b"version https://git-lfs"


class _Index(msgspec.Struct):
    weight_map: dict[str, str] = {}


def weight_files(folder: Folder) -> list[Path]:
    shards = () if folder.has(WEIGHTS) else folder.read(INDEX, _Index).weight_map.values()
    for name in shards:
        if Path(name).name != name:
            raise InputError(f"{folder.path / INDEX} names {name!r}, which is not a file beside it")
    return [folder.weights_file(name) for name in sorted({*shards}) or [WEIGHTS]]


class Checkpoint:
    """Names, shapes and dtypes are checked at once, and the values come one tensor at a time."""

    def __init__(self, folder: Folder, layout: Layout) -> None:
        self._folder, self._layout = folder, layout
        stored = ((file, name) for file in map(opened, weight_files(folder)) for name in file)
        self._homes = {
            usual: (file, name) for file, name in stored if (usual := layout.family.usual_name(name))
        }
        self._packed = {theirs for theirs in layout.matrices if theirs + STATE in self._homes}
        codes = {theirs + suffix for theirs in self._packed for suffix in ("", *BESIDE)}
        for theirs, (file, name) in self._homes.items():
            if theirs not in codes:
                file.check_is_float(name)
        self._settle_tied_table()
        if extra := self._homes.keys() - layout.parts.keys() - codes:
            raise InputError(f"{folder} has the tensor {min(extra)}, for which its {CONFIG} has no place")
        shapes = {theirs: file.shapes[name] for theirs, (file, name) in self._homes.items()}
        for theirs in layout.parts:
            if theirs not in self._packed and shapes.get(theirs) != (shape := layout.their_shape(theirs)):
                found = f"has shape {shapes[theirs]}" if theirs in shapes else "is missing"
                raise InputError(f"{folder} is damaged: {theirs} {found}, and its {CONFIG} calls for {shape}")

    def weights(self) -> Tensors:
        """In floats, even those that are stored in 4 bits."""
        return self._layout.ours(self._tensor)

    def packed(self, name: str) -> Nf4 | None:
        """One of our weights, if it is stored in 4 bits."""
        if (theirs := self._layout.their_name(name)) not in self._packed:
            return None
        whole, sizes = self._read_packed(theirs), self._layout.sizes(theirs)
        first = sum([*sizes.values()][: [*sizes].index(name)])
        if first % NF4_BLOCK:
            raise InputError(f"cannot read {theirs} of {self._folder}: its parts do not begin with a block")
        return whole if len(sizes) == 1 else whole.part(first, sizes[name])

    def _tensor(self, theirs: str) -> HostArray:
        if theirs not in self._packed:
            file, name = self._homes[theirs]
            return file[name]
        upright = self._read_packed(theirs).weight(self._layout.matrix_shape(theirs), Halves())
        return upright.T if self._layout.family.stores_outputs_first else upright

    def _read_packed(self, theirs: str) -> Nf4:
        try:
            return read_packed(
                lambda key: TensorFile.raw(*self._homes[key]), theirs, self._layout.matrix_shape(theirs)[::-1]
            )
        except (KeyError, ValueError, msgspec.DecodeError) as error:
            cause = f"{error} is missing" if isinstance(error, KeyError) else error
            raise InputError(f"cannot read {theirs} of {self._folder}: {cause}") from None

    def _settle_tied_table(self) -> None:
        """It may be stored under either name, or both."""
        embedding, head = self._layout.their_name("embedding"), self._layout.their_name("head")
        if head in self._homes and head not in self._layout.parts:
            if embedding in self._homes and not np.array_equal(self._tensor(embedding), self._tensor(head)):
                raise InputError(
                    f"{self._folder} has its own {head}, though its {CONFIG} says that it is tied"
                )
            self._homes[embedding] = self._homes.pop(head)


def opened(path: Path) -> TensorFile:
    if _is_pointer(path):
        raise InputError(f"cannot read {path}: it is only a Git LFS pointer; run `git lfs pull`")
    return TensorFile(path)


def _is_pointer(path: Path) -> bool:
    """What `git clone` leaves in place of a large file, on a machine without Git LFS."""
    with suppress(OSError), path.open("rb") as file:
        return file.read(len(_LFS_POINTER)) == _LFS_POINTER
    return False
