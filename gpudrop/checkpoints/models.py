"""What a `MODEL` names: a run, a snapshot, a saved model, or a model or an adapter of Hugging Face's."""

import base64
import copy
import os
import zlib
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import msgspec

from gpudrop.base.checks import AnyPath
from gpudrop.base.errors import InputError
from gpudrop.base.records import Strict
from gpudrop.checkpoints.folder import BEST, SNAPSHOTS, Run, find_run, moved_with, run_tokenizer
from gpudrop.checkpoints.snapshots import Snapshots, find_snapshot, folder_of
from gpudrop.checkpoints.stored import StoredModel
from gpudrop.data.tokenize.tokenizer import ByteTokenizer, Conventions, NoTokenizer, Tokenizer
from gpudrop.data.tokenize.vocabulary import JsonTokenizer
from gpudrop.flags import DEFAULT_TUNING_CONTEXT
from gpudrop.formats.hugging_face.config import read_config
from gpudrop.formats.hugging_face.folder import (
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    BASE,
    CONFIG,
    TOKENIZER,
    Folder,
    is_hub_id,
)
from gpudrop.formats.hugging_face.layout import Layout
from gpudrop.formats.hugging_face.peft import read_adapter, read_adapter_config
from gpudrop.formats.hugging_face.tokenizer import read_tokenizer
from gpudrop.formats.hugging_face.weights import Checkpoint, weight_files
from gpudrop.model import files
from gpudrop.model.architecture import Base
from gpudrop.model.config import DecoderConfig
from gpudrop.model.decoder import Decoder
from gpudrop.model.nf4 import Nf4
from gpudrop.model.tensors import Tensors

_GIVE_BASE = "; say where it is with --base"


class _Saved(StoredModel):
    def __init__(self, folder: Path, run: Run | None, base: AnyPath | None) -> None:
        self._base_given = base
        self._adapted_by: _Saved | None = None  # a kept snapshot has no run, and this has its tokenizer
        self._folder, self.run, self.address = folder, run, str(folder.absolute())
        self.config, self.code, adapted, _, self._tokenizer = files.read(folder)
        self._frozen_base = None
        if run is not None and run.record.base is not None:
            self.family = run.record.base.family
        if adapted is not None:
            self.adapter, self.quantization, self._frozen_base = (
                adapted.adapter,
                adapted.quantization,
                adapted.base,
            )
        if self._frozen_base is not None:
            self.family, self.base_names = self._frozen_base.family, (base, self._frozen_base.address)
        if run is not None:
            self.base_names = base, run.record.flags.get("base"), run.record.flags.get("model")

    @cached_property
    def base(self) -> StoredModel:
        if self._frozen_base is not None:
            need = f"{self._folder} is an adapter, which needs its base"
            base = open_again(self._frozen_base, need, self.run or self._folder, self._base_given).base
            if isinstance(base, _Saved) and (self.run is not None or self._tokenizer is not None):
                base._adapted_by = self
            return base
        if self.adapter is None:
            return self
        rest = copy.copy(self)  # the file holds both
        rest.adapter = None
        return rest

    @property
    def usual_context(self) -> int:
        """An adapter that `Decoder.save` wrote has the whole context of its base, and no run's."""
        if self.run is None and self._frozen_base is not None:
            return min(self.config.context, self.base.usual_context)
        return self.config.context

    def tokenizer(self) -> Tokenizer:
        if self.run is not None:
            return run_tokenizer(self.run)
        if self._tokenizer is not None:
            return unpack(self._tokenizer, self._folder / files.FILE)
        if self._frozen_base is not None:
            return self.base.tokenizer()
        if self._adapted_by is not None and self._adapted_by.config.vocab_size == self.config.vocab_size:
            return self._adapted_by.tokenizer()
        if self.config.vocab_size == 256:
            return ByteTokenizer()
        return NoTokenizer(self.config.vocab_size, str(self._folder))

    def weights(self) -> Tensors:
        _, _, adapted, stored, _ = files.read(self._folder)
        own = (name for name in stored if not adapted or adapted.adapter.owns(name) == bool(self.adapter))
        return Tensors({name: stored.shapes[name] for name in own}, stored.__getitem__)

    def _weight_files(self) -> list[Path]:
        return [self._folder / files.FILE]


class _Imported(StoredModel):
    def __init__(self, folder: Folder) -> None:
        self._folder, self.address, self._described = folder, folder.address, read_config(folder)
        self.config, self.family = self._described.config, self._described.family.model_type
        self.dropouts = self._described.dropouts
        if self._described.four_bits is not None:
            self.quantization = self._described.four_bits.quantization(self.layout(self.config))

    def layout(self, config: DecoderConfig) -> Layout:
        return Layout(self._described.family, config, self._described.within)

    @property
    def usual_context(self) -> int:
        return min(self.config.context, DEFAULT_TUNING_CONTEXT)

    def tokenizer(self) -> Tokenizer:
        if not self._folder.has(TOKENIZER):
            return NoTokenizer(self.config.vocab_size, f"{self._folder}, which lacks a {TOKENIZER},")
        return read_tokenizer(self._folder)

    def weights(self) -> Tensors:
        return self._checkpoint.weights()

    def packed(self, name: str) -> Nf4:
        packed = self._checkpoint.packed(name)
        if packed is None:
            raise InputError(
                f"{self._folder} is damaged: its {CONFIG} says that {name} is in 4 bits, and it is not"
            )
        return packed

    @cached_property
    def _checkpoint(self) -> Checkpoint:
        return Checkpoint(self._folder, self.layout(self.config))

    def _weight_files(self) -> list[Path]:
        return weight_files(self._folder)


class _Peft(StoredModel):
    def __init__(self, folder: Folder, given: AnyPath | None) -> None:
        self._folder, self.address, keys = folder, folder.address, read_adapter_config(folder)
        self.base_names, named = (given, keys.base), keys.base
        if Path(named).name == BASE and folder.has(f"{BASE}/{CONFIG}"):  # it went out with the adapter
            named = str((folder.path / BASE).absolute())
        try:
            self._base = base = _open_base(given or named)
        except InputError as error:
            if given is not None:
                raise
            raise InputError(
                f"{folder} is an adapter, which needs the base that its {ADAPTER_CONFIG} gives as "
                f"base_model_name_or_path, and {error}{_GIVE_BASE}"
            ) from error
        config, self.code, self.family = base.config, base.code, base.family
        self.adapter, self._weights, vocab_size, quantize, long_rope = read_adapter(
            folder, keys, base.layout(config), base.weights
        )
        self.quantization = base.quantized(quantize)
        if long_rope and config.rope_scaling is not None:
            scaling = replace(config.rope_scaling, short_factors=config.rope_scaling.long_factors)
            reach = max(config.context, round(scaling.original_context * scaling.factor))
            config = replace(config, rope_scaling=scaling, context=reach)
        self.config = replace(config, vocab_size=vocab_size)

    @property
    def base(self) -> StoredModel:
        return self._base

    @property
    def usual_context(self) -> int:
        return self._base.usual_context

    def tokenizer(self) -> Tokenizer:
        """PEFT saves no generation config, which is what has a model's end tokens and its settings for sampling."""
        of_base = self._base.tokenizer()
        if not self._folder.has(TOKENIZER):
            return of_base
        return read_tokenizer(self._folder, usual=of_base.conventions)

    def weights(self) -> Tensors:
        return self._weights

    def _weight_files(self) -> list[Path]:
        return [self._folder.weights_file(ADAPTER_WEIGHTS)]


class Bases:
    """Those that a stored `run` has noted. One that is `given` is its adapter's base, or else its first weights."""

    def __init__(self, run: Run | None, given: AnyPath | None) -> None:
        self.run, self._given = run, given
        if given is not None and (run is None or run.record.base is None):
            raise InputError("the run began from no stored model, so leave --base out")

    @cached_property
    def frozen(self) -> StoredModel | None:
        if self.run is None or self.run.record.adaptation is None or self.run.record.adaptation.base is None:
            return None
        need = "the run trains an adapter, which needs its base"
        return open_again(self.run.record.adaptation.base, need, self.run, self._given).base

    def first(self) -> StoredModel:
        assert self.run is not None
        assert self.run.record.base is not None
        base, adaptation = self.run.record.base, self.run.record.adaptation
        need = "the run's first updates need the model that it began from"
        if adaptation is None or adaptation.base is None or adaptation.base.identity == base.identity:
            return open_again(base, need, self.run, self._given)
        adapter = open_again(base, need, self.run)  # which the run trains further
        return open_model(adapter.address, self.frozen and self.frozen.address)


def open_again(base: Base, need: str, holder: Run | Path, given: AnyPath | None = None) -> StoredModel:
    """The model that was there when a `holder` noted its `base`: the one that is `given`, or any with its hash."""
    if given is not None:
        return _as_noted(base, given, f"{need}, and --base {given} has other weights than it had")
    cause = f"{base.address} is not a folder now"
    for place in dict.fromkeys(_places(base, holder)):
        try:
            return _as_noted(base, place, f"{base.address} has other weights now")
        except InputError as error:
            if place == base.address:
                cause = str(error)
    raise InputError(f"{need}, and {cause}{_GIVE_BASE}")


def _places(base: Base, holder: Run | Path) -> Iterator[AnyPath]:
    folder = Path(holder).absolute()
    places: list[AnyPath | None] = [files.kept_base(folder, base), files.kept_base(folder.parent, base)]
    if isinstance(holder, Run):
        places.append(holder.record.settings.base)
    places += [base.address, *moved_with(folder, base.address), files.last_seen(base)]
    return (place for place in places if place and (os.path.isdir(place) or is_hub_id(place)))


def _as_noted(base: Base, place: AnyPath, refusal: str) -> StoredModel:
    model = _open(place, adapters=True)
    if model.reference.identity != base.identity:
        raise InputError(refusal)
    if model.run is None and model.family is None:  # a snapshot's copy has no run to tell of these
        model.family = base.family
        model.reference = msgspec.structs.replace(base, address=model.address)
    return model


def open_model(name: AnyPath, base: AnyPath | None = None) -> StoredModel:
    """A run stands for its newest whole snapshot. `base` says where an adapter's is now."""
    if isinstance(name, StoredModel):
        return name
    model = _open(name, base, adapters=True)
    model.typed = os.fspath(name)
    if base is not None and model.base.address == model.address:
        raise InputError(f"{model.typed} has no separate base model, so leave --base out")
    return model


def base_address(name: str) -> str:
    """`--base` as a run stores it."""
    if is_hub_id(name):
        return name
    return os.path.abspath(name)


def _open_base(name: AnyPath) -> StoredModel:
    """One file of ours may hold a base together with an adapter."""
    model = _open(name, adapters=False)
    if model.base.address != model.address:
        raise _stacked(name)
    return model.base


def _stacked(name: object) -> InputError:
    return InputError(
        f"{name} is an adapter too, and cannot be a base; export it, which merges it, and name that"
    )


def _open(name: AnyPath, base: AnyPath | None = None, *, adapters: bool) -> StoredModel:
    if not isinstance(name, str | os.PathLike):
        fix = "; `save` it to one first" if isinstance(name, Decoder) else ""
        raise InputError(f"the model must be a folder or a Hub id, not a {type(name).__name__}{fix}")
    if is_hub_id(name):
        return _of_hugging_face(Folder.fetch(os.fspath(name)), adapters, base)
    found = find_snapshot(name)
    if found is not None:
        run, step = found
        return _Saved(Snapshots(run).path(step), run, base)
    folder = Path(name)
    if not os.path.isdir(folder):
        if os.path.isdir(folder_of(name)):
            raise InputError(f"{folder_of(name)} is not a run, so leave {BEST} out")
        if folder.suffix.lower() == ".gguf":
            raise InputError(
                f"{folder} is for llama.cpp: gpudrop writes GGUF but cannot read it; "
                "name the run or model that it came from"
            )
        raise InputError(
            f"{folder} is not a folder; give the folder of a run or of a model, or a Hub id such as owner/name"
        )
    has_config = any(os.path.exists(folder / name) for name in (CONFIG, ADAPTER_CONFIG))
    if has_config and not files.holds_saved_model(folder):
        return _of_hugging_face(Folder(folder), adapters, base)
    above = folder.resolve().parent
    if above.name == SNAPSHOTS:  # one that was set aside
        return _Saved(folder, find_run(above.parent), base)
    return _Saved(folder, None, base)


def _of_hugging_face(folder: Folder, adapters: bool, base: AnyPath | None) -> StoredModel:
    """A folder may hold a model beside an adapter, which then can be its own base."""
    if adapters and folder.has(ADAPTER_CONFIG):
        return _Peft(folder, base)
    if folder.has(ADAPTER_CONFIG) and not folder.has(CONFIG):
        raise _stacked(folder)
    return _Imported(folder)


def open_tokenizer(name: str) -> Tokenizer:
    """Bytes, a `tokenizer.json`, or that of a run or of any model of Hugging Face's, whatever its architecture."""
    if name == "bytes":
        return ByteTokenizer()
    path = folder_of(name)
    if os.path.isfile(path):
        return read_tokenizer(Folder(path.parent), path.name)
    if os.path.isdir(path):
        run = find_run(path)
        if run is not None:
            return run_tokenizer(run)
    if files.holds_saved_model(path):
        packed = files.read(path).tokenizer
        if packed:
            return unpack(packed, path / files.FILE)
    if not os.path.isdir(path) and not is_hub_id(name):
        raise InputError(
            f"--tokenizer must be one of 'bytes', 'bpe', a {TOKENIZER}, a model's folder or a Hub id, not {name!r}"
        )
    folder = Folder.fetch(name) if is_hub_id(name) else Folder(path)
    if not folder.has(TOKENIZER):
        raise InputError(f"{folder} has no {TOKENIZER}")
    return read_tokenizer(folder)


class _Packed(Strict, frozen=True):
    """A tokenizer in the header of a saved model's file, so that the two are written together or not at all."""

    conventions: Conventions
    source: str | None  # a `tokenizer.json`, which plain bytes do without


def pack(tokenizer: Tokenizer) -> str | None:
    """Compressed, as a header may have 100 MB and the largest vocabularies have a third of that."""
    kind = tokenizer.description.kind
    if kind == "none":
        return None
    packed = _Packed(tokenizer.conventions, tokenizer.as_json() if kind == "json" else None)
    return base64.b64encode(zlib.compress(msgspec.json.encode(packed), level=1)).decode()


def unpack(text: str, path: Path) -> Tokenizer:
    try:
        packed = msgspec.json.decode(zlib.decompress(base64.b64decode(text)), type=_Packed)
    except (ValueError, zlib.error, msgspec.DecodeError) as error:
        raise InputError(f"{path} is damaged: its tokenizer cannot be read ({error})") from error
    if packed.source is None:
        return ByteTokenizer(packed.conventions)
    return JsonTokenizer(packed.source, packed.conventions, str(path))
