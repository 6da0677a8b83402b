"""Writing an export: it overwrites nothing, appears only when whole, and a killed one blocks no retry."""

import itertools
import logging
import os
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import replace
from pathlib import Path

import msgspec

from gpudrop.backend import dtypes
from gpudrop.base import checks, disk
from gpudrop.base.checks import AnyPath
from gpudrop.base.errors import InputError
from gpudrop.checkpoints.card import CARD, card, loading_adapter, loading_merged
from gpudrop.checkpoints.models import open_model
from gpudrop.checkpoints.stored import StoredModel
from gpudrop.data.tokenize.template import end_of_turn
from gpudrop.data.tokenize.tokenizer import Tokenizer
from gpudrop.formats.gguf import ollama, quantizer
from gpudrop.formats.hugging_face.export import write_adapter, write_model
from gpudrop.formats.hugging_face.folder import ADAPTER_CONFIG, BASE, CONFIG
from gpudrop.formats.hugging_face.peft import to_peft
from gpudrop.model import files
from gpudrop.model.lora import Adapter
from gpudrop.model.tensors import Tensors

_log = logging.getLogger(__name__)


class Export:
    """A `stored` model on its way to a `target`. All that can be refused without writing is refused at once."""

    def __init__(
        self,
        model: AnyPath,
        target: Path,
        dtype: str,
        format: str | None,
        quantize: str | None,
        base: AnyPath | None = None,
    ) -> None:
        if quantize is not None:
            quantize = quantizer.kind_named(quantize)
        self.target, self._dtype, self._quantize = target, dtypes.parse(dtype), quantize
        self._format = _format(target, format, quantize)
        self._quantizer = None
        if quantize is not None and quantize not in quantizer.OURS:
            self._quantizer = quantizer.Quantizer(quantize)
        self.stored = open_model(model, base)
        _check_exportable(self.stored, Path(model), self._format)
        self._config = replace(self.stored.config, context=self.stored.full_context)
        tokenizer = self.stored.tokenizer()
        self._end_of_turn = end_of_turn(tokenizer)
        self._tokenizer = _ending_at(self._end_of_turn, tokenizer)
        self.for_ollama: list[str] = []  # the commands, once there is a Modelfile
        self._is_folder = self._format != "gguf"
        if self._is_folder:
            self._staging = disk.Staging(target, "export")
        else:
            self._staging = disk.Staging(target.parent, target.name)

    @property
    def is_exact(self) -> bool:
        """Whether it neither rounds, quantizes nor merges."""
        merges = self.stored.adapter is not None and self._format != "peft"
        return self._dtype.itemsize > 2 and self._quantize is None and not merges

    @property
    def leaves_quantizing(self) -> bool:
        """Whether it is an adapter that was trained on a quantized base, and that is not stored so."""
        if self._format != "peft" or self.stored.quantization is None:
            return False
        return self.stored.base.quantization is None

    def write(self) -> None:
        is_new = self._is_folder and not os.path.lexists(self.target)
        try:
            if not self._staging.is_unfinished:
                self._check_unused()
            with self._staging.held(f"{self.target} is in use: another process is exporting to it"):
                self._write(self._staging.folder)
                self._publish()
        except OSError as error:
            raise InputError(f"cannot export to {self.target}: {error.strerror or error}") from error
        finally:
            if is_new:
                with suppress(OSError):
                    self.target.rmdir()  # if nothing came of it

    def read_back(self) -> tuple[Tensors, Adapter | None]:
        """The weights that were written, and the adapter that they are, if they are one."""
        if self._format == "gguf":
            return self._gguf.read(self.target, is_ours=self._quantizer is None), None
        base = None
        if self._format == "peft" and not (self.target / BASE).is_dir():
            base = self.stored.base.address
        opened = open_model(self.target, base)
        return opened.weights(), opened.adapter

    def _write(self, folder: Path) -> None:
        stored, has_tokenizer = self.stored, self._tokenizer.description.kind != "none"
        if self._format == "gguf":
            self._write_gguf(folder / self.target.name)
            self._write_modelfile(folder)
            return
        if self._format == "peft":
            loading = self._write_adapter(folder, has_tokenizer)
        else:
            write_model(folder, self._config, stored.merged(), self._tokenizer, self._dtype, stored.family)
            loading = loading_merged(self.target, has_tokenizer)
        (folder / CARD).write_bytes(card(stored, self._format, loading).encode())

    def _write_gguf(self, file: Path) -> None:
        from gpudrop.formats.gguf.export import GgufModel  # the library is slow to import

        dtype, quantize = self._dtype, self._quantize
        writing: AbstractContextManager[Path] = nullcontext(file)
        if self._quantizer is not None:
            writing, quantize = self._quantizer.making(file), None
            if dtype == dtypes.FLOAT32:  # which would take twice the disk, for digits that are then lost
                dtype = dtypes.FLOAT16
        self._gguf = GgufModel(self._config, self._tokenizer, dtype, quantize, self.stored.family)
        with writing as path:
            self._gguf.write(path, self.stored.merged())

    def _write_modelfile(self, folder: Path) -> None:
        """One of an earlier export may have been edited, so it stays, and this one takes another name."""
        architecture = self._gguf.architecture
        if not architecture.suits_ollama(self._config):
            _log.warning(
                "%s gets no Modelfile for Ollama, as Ollama would not run this model correctly", self.target
            )
            return
        stops = [*self._tokenizer.stop_texts, *filter(None, [self._end_of_turn])]
        text = ollama.modelfile(self.target.name, self._tokenizer, stops, self._config.context)
        if text is None:
            return
        stem = self.target.name.removesuffix(".gguf")
        file, numbers = self.target.with_name(f"{stem}.Modelfile"), itertools.count(2)
        while os.path.lexists(file) and not (file.is_file() and file.read_bytes() == text.encode()):
            _log.warning(
                "%s exists with other contents, so it is left as it is and this model's gets another name",
                file,
            )
            file = self.target.with_name(f"{stem}.{next(numbers)}.Modelfile")
        (folder / file.name).write_bytes(text.encode())
        self.for_ollama = ollama.commands(self.target, file, text, architecture.name)

    def _write_adapter(self, folder: Path, has_tokenizer: bool) -> list[str]:
        """It returns the lines that load it."""
        stored, base, config = self.stored, self.stored.base, self._config
        assert stored.adapter is not None
        if files.holds_saved_model(Path(base.address)):  # which PEFT cannot read
            whole = replace(base.config, context=config.context)
            write_model(folder / BASE, whole, base.weights(), base.tokenizer(), dtypes.FLOAT32, base.family)
            name = (self.target / BASE).as_posix()
            if not self.target.is_absolute():  # with the dot, no path is taken for a Hub id
                name = f"./{name}"
        else:
            name = self._typed_name(base.address)
        layout, kind = base.layout(config), stored.quantization.kind if stored.quantization else None
        adapter = to_peft(stored.adapter, stored.weights(), layout, name, quantize=kind)
        rows = None
        if config.vocab_size != base.config.vocab_size:
            rows = config.vocab_size
        nf4 = self.leaves_quantizing and kind == "nf4"  # int8's adapters belong on the original weights
        write_adapter(folder, adapter, config.context, self._tokenizer, self._dtype)
        return loading_adapter(self.target, adapter, has_tokenizer, nf4=nf4, rows=rows)

    def _typed_name(self, address: str) -> str:
        """A name for the base that leads to it from the working folder, and tells only what the user has typed."""
        if not os.path.isabs(address):  # it is on the Hub
            return address
        stored = self.stored
        if stored.typed_base is not None:
            return stored.typed_base
        paths = [*stored.base_names, stored.typed, self.target, os.pardir]
        known = {part for path in paths if path for part in Path(path).parts}
        leaf = Path(address).name
        with suppress(ValueError):  # Windows has no way from one drive to another
            relative = Path(os.path.relpath(address))
            if known.issuperset(relative.parent.parts):
                return relative.as_posix()
        _log.warning(
            "%s names its base only as %s, to keep the path %s private; load it from the folder "
            "that holds the base, or export with --base and that path",
            *(self.target, leaf, address),
        )
        return leaf

    def _publish(self) -> None:
        """A retry may find files in place, and takes them for its own only if they have the same bytes."""
        ours = {self._staging.work.name, *os.listdir(self._staging.folder)}
        if self._is_folder and set(os.listdir(self.target)) - ours:
            raise self._in_use()
        last = [self.target.name]
        if self._is_folder:
            last = [CONFIG, ADAPTER_CONFIG]  # a config is what makes a folder a model
        try:
            self._staging.publish(last)
        except FileExistsError:
            raise self._in_use() from None

    def _check_unused(self) -> None:
        is_empty_folder = self._is_folder and self.target.is_dir() and not os.listdir(self.target)
        if self.target.exists() and not is_empty_folder:
            raise self._in_use()

    def _in_use(self) -> InputError:
        place = "a new or empty folder" if self._is_folder else "a new name"
        return InputError(f"{self.target} is already in use; export to {place}")


def _ending_at(tag: str | None, tokenizer: Tokenizer) -> Tokenizer:
    """Other programs stop only at end tokens, and a base model's files do not list the one that ends a turn."""
    if tag is None:
        return tokenizer
    token, conventions = int(tokenizer.encode(tag)[-1]), tokenizer.conventions
    if tokenizer.spelling(token) != tag.encode():
        return tokenizer
    return tokenizer.following(msgspec.structs.replace(conventions, stops=(token, *conventions.stops)))


def _format(target: Path, asked: str | None, quantize: str | None) -> str:
    is_named_gguf = target.suffix.lower() == ".gguf"
    if asked is not None:
        format = checks.one_of("--format", asked, ["transformers", "peft", "gguf"])
    elif is_named_gguf:
        format = "gguf"
    else:
        format = "transformers"
    if is_named_gguf and format != "gguf":
        raise InputError(
            f"{target} is named as a GGUF file, and --format {format} writes a folder; "
            "give that another name, or leave --format out"
        )
    if quantize is not None and format != "gguf":
        raise InputError(
            f"--quantize is for GGUF, and {target} would be a folder for {format}; name a .gguf file, with no --format"
        )
    return format


def _check_exportable(stored: StoredModel, name: Path, format: str) -> None:
    if stored.code is not None:
        reader = "llama.cpp" if format == "gguf" else "transformers"
        raise InputError(
            f"{name} was built by {stored.code.name}, which {reader} does not have; "
            "its weights are in a snapshot's model.safetensors, and gpudrop.load takes it with `code=`"
        )
    if format == "peft" and stored.adapter is None:
        raise InputError(f"{name} has no adapter; --format peft is for a model that was trained with --lora")
