"""Exporting a stored model, and measuring what that cost it."""

import logging
from collections.abc import Callable
from pathlib import Path

from gpudrop.backend.select import select
from gpudrop.base.checks import AnyPath
from gpudrop.base.errors import GpudropError
from gpudrop.checkpoints.export import Export
from gpudrop.checkpoints.stored import StoredModel
from gpudrop.data.read.files import Progress, unwatched
from gpudrop.data.tokenize.tokenizer import Tokenizer
from gpudrop.inference.evaluation import score
from gpudrop.memory.budget import available_memory
from gpudrop.model.lora import Adapter
from gpudrop.model.quantized import Quantization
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
    validate_16_bit: Callable[[float, float], object] | None = None,
    device: str = "auto",
    progress: Progress | None = None,
    base: AnyPath | None = None,
    ollama: Callable[[list[str]], object] | None = None,
) -> Path:
    """Write a model and its tokenizer: as a folder for transformers, or for llama.cpp if the name ends in .gguf.

    An adapter is merged into its base, unless the `format` is "peft". If the export rounds, merges or quantizes a
    run's weights, `validate` gets the validation loss of what was written, and the run's. Of an adapter that was
    trained with `quantize`, `validate_16_bit` gets the loss on its own base, and the run's. Those are computed
    on the `device`, while `progress` gets the targets done and their total. A GGUF file comes with a Modelfile,
    and `ollama` gets the commands that use it.
    """
    job = Export(model, Path(folder), dtype, format, quantize, base)
    run = job.stored.run
    listeners = []  # each with the quantization of the base in the model that it hears of
    if run is not None and run.record.validation and not job.stored.holds_out_prompts:
        if validate is not None and not job.is_exact:
            listeners.append((validate, job.stored.quantization))
        if validate_16_bit is not None and job.leaves_quantizing:
            listeners.append((validate_16_bit, None))
    if listeners:
        select(device)  # a wrong one is refused before the work
    job.write()
    if ollama is not None and job.for_ollama:
        ollama(job.for_ollama)
    if not listeners:
        return job.target
    try:
        weights, adapter = job.read_back()
        written = [_Written(job.stored, weights, adapter, quantization) for _, quantization in listeners]
        own, *losses = _losses([job.stored, *written], device, progress or unwatched)
    except (GpudropError, MemoryError, OSError) as error:
        _log.warning("%s was written, but its loss was not measured: %s", job.target, error)
    else:
        for (listener, _), loss in zip(listeners, losses, strict=True):
            listener(loss, own)
    return job.target


class _Written(StoredModel):
    """A run's model with the weights of its export. An `adapter` has the run's base, in that `quantization`."""

    def __init__(
        self,
        source: StoredModel,
        weights: Tensors,
        adapter: Adapter | None,
        quantization: Quantization | None,
    ) -> None:
        self.config, self.family = source.config, source.family
        self.address, self.run = source.address, source.run
        self.adapter = adapter
        if adapter is not None:
            self.quantization = quantization
        self._source, self._weights = source, weights

    @property
    def base(self) -> StoredModel:
        if self.adapter:
            return self._source.base
        return self

    def tokenizer(self) -> Tokenizer:
        return self._source.tokenizer()

    def weights(self) -> Tensors:
        return self._weights

    def _weight_files(self) -> list[Path]:
        return []


def _losses(models: list[StoredModel], device: str, progress: Progress) -> list[float]:
    """All in one dtype, so that only their weights differ."""
    settings, backend = models[0].settings, select(device)
    dtype = backend.dtype(models[0].dtype_on(backend, None))
    if settings and settings.dtype in ("float32", "float64"):
        dtype = backend.dtype(settings.dtype)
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
