"""A decoder on disk: one safetensors file, whose header holds the format version, the config and the code's stamp."""

import json
import os
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import msgspec
from safetensors import SafetensorError, safe_open

from gpudrop.backend.dtypes import DType
from gpudrop.base import disk
from gpudrop.base.errors import InputError
from gpudrop.base.records import Json, Strict, blaming, decode, version_of
from gpudrop.model.architecture import MOST_LAYERS, Adaptation, Architecture, Base
from gpudrop.model.code import Stamp
from gpudrop.model.config import DecoderConfig
from gpudrop.model.tensors import TensorFile, Tensors, write_tensors

FILE = "model.safetensors"
_KEY, _TOKENIZER = "gpudrop", "tokenizer"
_VERSION = 3
KEPT = "base-"  # begins the name of a folder in which a model keeps its own base


class _Header(Strict, frozen=True):
    """What an earlier version left out is as the defaults say."""

    version: int
    config: DecoderConfig
    code: Stamp | None = None
    adaptation: Adaptation | None = None


class Saved(NamedTuple):
    config: DecoderConfig
    code: Stamp | None
    adaptation: Adaptation | None
    weights: Tensors
    tokenizer: str | None


class Source(NamedTuple):
    """A `base` as it was opened, with a `name` that tells no more of this machine than its user typed.

    A run may delete its snapshots, so the file of one is `held`, for what is made from it to keep.
    """

    base: Base
    name: str
    held: disk.Held | None

    def keep_in(self, folder: Path) -> None:
        if self.held is not None and not kept_base(folder, self.base).is_dir():
            self.held.keep_in(kept_base(folder, self.base))


def kept_base(folder: Path, base: Base) -> Path:
    return folder / f"{KEPT}{base.identity[:16]}"


def last_seen(base: Base) -> str | None:
    """Where it lay when an adapter of it was saved on this machine, which the adapter's file does not say."""
    with suppress(OSError):
        return os.fsdecode(_note_of(base).read_bytes())
    return None


def _note(base: Base) -> None:
    with suppress(OSError):
        _note_of(base).parent.mkdir(parents=True, exist_ok=True)
        _note_of(base).write_bytes(os.fsencode(base.address))


def _note_of(base: Base) -> Path:
    return kept_base(disk.user_cache("bases"), base)


def save(
    folder: Path,
    model: Architecture,
    weights: Tensors,
    dtype: DType,
    source: Source | None = None,
    tokenizer: str | None = None,
) -> None:
    """The file appears whole or not at all, and lasts. Of two saves at once, the later one stays."""
    if source is not None and os.path.realpath(source.base.address) == os.path.realpath(folder):
        raise InputError(
            f"{folder} holds this adapter's base, which this would replace; save to another folder"
        )
    try:
        if _is_ours(folder) is False or (folder / f"{FILE}.index.json").exists():
            raise InputError(
                f"{folder} holds another program's model, which this would replace; save to another folder"
            )
        disk.make_folder(folder)
        with disk.taking_turns(folder / FILE):
            base = None
            if source is not None:
                disk.sweep(folder, f"{KEPT}*")
                source.keep_in(folder)
                _note(source.base)
                base = msgspec.structs.replace(source.base, address=source.name)
            with disk.whole_file(folder / FILE) as partial:
                write(partial, model, weights, dtype, base, tokenizer)
    except OSError as error:
        raise InputError(f"cannot save the model in {folder}: {error}") from error


def write(
    path: Path,
    model: Architecture,
    weights: Tensors,
    dtype: DType,
    base: Base | None = None,
    tokenizer: str | None = None,
) -> None:
    """The `tokenizer` is packed, and means nothing here."""
    header = _Header(_VERSION, model.config, model.stamp, Adaptation.of(model, base))
    metadata = {_KEY: json.dumps(msgspec.to_builtins(header), separators=(",", ":"))}
    if tokenizer:
        metadata[_TOKENIZER] = tokenizer
    write_tensors(path, weights, dtype, metadata)


def holds_saved_model(folder: Path) -> bool:
    return _is_ours(folder) is True


def read(folder: Path) -> Saved:
    """The tensors of a built-in decoder are checked against its config. Those of other code wait for that code."""
    path = folder / FILE
    if not path.is_file():
        raise InputError(f"{folder} holds no saved model: there is no {FILE} in it")
    file = TensorFile(path)
    if _KEY not in file.metadata:
        raise InputError(f"{path} was not saved by gpudrop")
    with blaming(path):
        stored = msgspec.convert(json.loads(file.metadata[_KEY]), Json)
        version_of(stored, _VERSION)
        header = decode(stored, _Header)
    config = header.config
    if any(dtype.itemsize < 4 for dtype in file.dtypes.values()):
        raise InputError(f"{path} is damaged: its weights are not float32 or float64")
    tokenizer = file.metadata.get(_TOKENIZER)
    if header.code is not None:
        return Saved(config, header.code, header.adaptation, file, tokenizer)
    adapted = header.adaptation
    model = Architecture(config, adapter=adapted.adapter if adapted else None)
    is_whole = adapted is None or adapted.base is None
    # The layer count is checked first, so that a damaged one cannot make us build a billion blocks.
    if config.layers < MOST_LAYERS and (config.layers < len(file) or not is_whole):
        weights = model.weights if is_whole else model.changing
        shapes = {name: weight.shape for name, weight in weights.items()}
        if shapes == file.shapes:  # in the model's order, whatever the file's
            return Saved(config, None, adapted, Tensors(shapes, file.__getitem__), tokenizer)
    raise InputError(f"{path} is damaged: its tensors do not match its config")


def _is_ours(folder: Path) -> bool | None:
    """None if there is no file that can be read."""
    with suppress(OSError, SafetensorError):
        if (folder / FILE).is_file():
            with safe_open(folder / FILE, framework="numpy") as file:
                return _KEY in (file.metadata() or {})
    return None
