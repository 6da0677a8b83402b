"""Exporting a stored model, and measuring what that cost it."""

import logging
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from gpudrop.backend import dtypes
from gpudrop.backend.select import select
from gpudrop.base import checks
from gpudrop.base.checks import AnyPath
from gpudrop.base.errors import GpudropError, InputError
from gpudrop.checkpoints.destination import Destination
from gpudrop.checkpoints.models import open_model
from gpudrop.checkpoints.stored import StoredModel
from gpudrop.data.read.files import Progress, unwatched
from gpudrop.data.tokenize.tokenizer import Tokenizer
from gpudrop.formats.hugging_face.export import write_adapter, write_model
from gpudrop.formats.hugging_face.peft import adapter_config_json, adapter_notes, adapter_tensors
from gpudrop.inference.evaluation import score
from gpudrop.memory.machine import available_memory
from gpudrop.model import files
from gpudrop.model.config import DecoderConfig
from gpudrop.model.lora import Adapter
from gpudrop.model.tensors import Tensors

_log = logging.getLogger(__name__)


def export(
    model: AnyPath,
    folder: AnyPath,
    *,
    dtype: str = "float32",
    format: str | None = None,
    quantize: str | None = None,
    validate: Callable[[float, float], object] | None = None,
    device: str = "auto",
    progress: Progress | None = None,
) -> Path:
    """Write a model and its tokenizer: as a folder for transformers, or for llama.cpp if the name ends in .gguf.

    An adapter is merged into its base, unless the `format` is "peft". If the export rounds, merges or quantizes a
    run's weights, `validate` is told the validation loss of what was written, and the run's. Those are computed on the
    `device`, while `progress` is told the targets done and their total.
    """
    target, kind = Path(folder), dtypes.parse(dtype)
    format = _format(target, format, quantize)
    stored = open_model(model)
    _check_exportable(stored, Path(model), format)
    config, destination = (
        replace(stored.config, context=stored.full_context),
        Destination(target, format != "gguf"),
    )
    is_exact = kind.itemsize > 2 and quantize is None and (stored.adapter is None or format == "peft")
    if is_exact or not (stored.run and stored.run.record.validation):
        validate = None
    if validate is not None:
        select(device)  # a wrong one is refused before the work
    with destination.claimed():
        if format == "gguf":
            from gpudrop.formats.gguf.export import GgufModel

            file = GgufModel(config, stored.tokenizer(), kind, quantize, stored.family)
            file.write(destination.staging / target.name, stored.merged())
        elif format == "peft":
            _write_adapter(destination.staging, stored, config, kind)
        else:
            write_model(destination.staging, config, stored.merged(), stored.tokenizer(), kind, stored.family)
        destination.publish()
        if validate is not None:
            try:
                written = (
                    _Written(stored, file.read(target)) if format == "gguf" else _Written.at(target, stored)
                )
                losses = _losses([written, stored], device, progress or unwatched)
            except (GpudropError, MemoryError) as error:
                _log.warning("%s is whole, but its loss was not measured: %s", target, error)
            else:
                validate(*losses)
    return target


def _format(target: Path, asked: str | None, quantize: str | None) -> str:
    usual = "gguf" if target.suffix.lower() == ".gguf" else "transformers"
    format = usual if asked is None else checks.one_of("--format", asked, ["transformers", "peft", "gguf"])
    if quantize is not None:
        if quantize not in ("q8_0", "q4_0"):
            raise InputError(
                f"--quantize must be q8_0 or q4_0, not {quantize!r}; llama-quantize makes the others from an export"
            )
        if format != "gguf":
            refusal = f"--quantize is for GGUF, and {target} would be a folder for {format}"
            raise InputError(
                refusal
                + (
                    "; leave that or --format out"
                    if usual == "gguf"
                    else "; name a .gguf file, with no --format"
                )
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


def _write_adapter(folder: Path, stored: StoredModel, config: DecoderConfig, dtype: dtypes.DType) -> None:
    assert stored.adapter is not None
    own, layout, base = stored.weights(), stored.base.layout(config), stored.base.address
    keys = adapter_config_json(stored.adapter, own, layout, base)
    tensors, notes = (
        adapter_tensors(stored.adapter, own, layout),
        adapter_notes(quantized=stored.quantization is not None),
    )
    write_adapter(folder, keys, tensors, notes, config, stored.tokenizer(), dtype)
    if files.holds_saved_model(Path(base)):
        _log.warning(
            "PEFT cannot read the base, %s, which gpudrop saved; export that too, and give it to PEFT", base
        )


class _Written(StoredModel):
    """A run's model with the weights of its export. An exported `adapter` has the run's base, as the run saw it."""

    def __init__(self, source: StoredModel, weights: Tensors, adapter: Adapter | None = None) -> None:
        self.config, self.address, self.run, self.family = (
            source.config,
            source.address,
            source.run,
            source.family,
        )
        self.adapter, self.quantization = adapter, source.quantization if adapter else None
        self._source, self._weights = source, weights

    @classmethod
    def at(cls, folder: Path, source: StoredModel) -> "_Written":
        opened = open_model(folder)
        return cls(source, opened.weights(), opened.adapter)

    @property
    def base(self) -> StoredModel:
        return self._source.base if self.adapter else self

    def tokenizer(self) -> Tokenizer:
        return self._source.tokenizer()

    def weights(self) -> Tensors:
        return self._weights

    def _weight_files(self) -> list[Path]:
        return []


def _losses(models: list[StoredModel], device: str, progress: Progress) -> list[float]:
    """All in one dtype, so that only their weights differ."""
    settings, backend = models[0].settings, select(device)
    dtype = backend.dtype(settings.dtype if settings and settings.dtype in ("float32", "float64") else None)
    needed = models[0].config.parameter_count * dtype.itemsize
    if backend.name == "cpu" and needed > available_memory():  # the system would kill us, unannounced
        raise MemoryError(
            f"its weights take {needed / 2**30:.1f} GB in {dtype.name}, which is more than is free"
        )

    def loss(index: int) -> float:
        def show(done: int, total: int) -> None:
            progress(index * total + done, len(models) * total)

        return score(models[index], device=device, dtype=dtype.name, progress=show).loss

    return [loss(index) for index in range(len(models))]
