"""What any stored model offers: its architecture, and values for the weights of a model made from it."""

import hashlib
import logging
import os
from abc import ABC, abstractmethod
from collections.abc import Mapping
from contextlib import suppress
from functools import cached_property
from pathlib import Path

import msgspec
import numpy as np

from gpudrop.backend.array import Shape
from gpudrop.backend.base import Backend
from gpudrop.backend.dtypes import HostArray
from gpudrop.backend.offload.parts import NO_PART, Offload
from gpudrop.backend.select import select
from gpudrop.base import checks
from gpudrop.base.checks import AnyPath
from gpudrop.base.disk import Held, failing_to
from gpudrop.base.errors import InputError
from gpudrop.checkpoints.folder import Run, read_validation
from gpudrop.data.corpus import Corpus
from gpudrop.data.tokenize.tokenizer import Tokenizer
from gpudrop.flags import Settings, check_setting
from gpudrop.formats.hugging_face.config import FAMILIES, family_for
from gpudrop.formats.hugging_face.family import Family
from gpudrop.formats.hugging_face.layout import Layout
from gpudrop.model import files
from gpudrop.model.architecture import Architecture, Base
from gpudrop.model.code import Code, GivenCode, Stamp, as_code
from gpudrop.model.config import DecoderConfig
from gpudrop.model.decoder import Decoder
from gpudrop.model.lora import NEW_ROWS, Adapter, LoRA
from gpudrop.model.network import Network
from gpudrop.model.nf4 import Nf4, Nf4Weight
from gpudrop.model.quantized import Quantization
from gpudrop.model.tensors import Tensors, grown
from gpudrop.model.weight import Values, first_values

LONGEST_ROW = 2**15  # that is taken unasked

_log = logging.getLogger(__name__)


class StoredModel(ABC):
    """Only the `config` is read at once. The `address` names these same weights from any working folder."""

    config: DecoderConfig
    address: str
    typed: str | None = None  # the name by which a user opened it
    base_names: tuple[AnyPath | None, ...] = ()  # what users have typed for an adapter's base
    code: Stamp | None = None
    run: Run | None = None
    family: str | None = None  # the `model_type` that it was imported as, or that its base was
    adapter: Adapter | None = None
    quantization: Quantization | None = None
    dropouts: Mapping[str, float] = {}  # those that its config names, by their settings

    def __fspath__(self) -> str:
        """It serves wherever a model's name does, and stays the same weights while its run trains on."""
        return self.address

    @abstractmethod
    def tokenizer(self) -> Tokenizer: ...

    @abstractmethod
    def weights(self) -> Tensors:
        """Of an adapter, only its own."""

    @abstractmethod
    def _weight_files(self) -> list[Path]: ...

    @property
    def base(self) -> "StoredModel":
        """What an adapter adapts. Any other model is its own."""
        return self

    def packed(self, name: str) -> Nf4 | None:
        """A weight that is stored in 4 bits."""
        return None

    def layout(self, config: DecoderConfig) -> Layout:
        return Layout(family_for(config, self.family), config)

    @property
    def usual_context(self) -> int:
        """The length of a row, unless one is asked for."""
        return self.config.context

    @property
    def full_context(self) -> int:
        """A fine-tune on shorter rows still has its base's context."""
        if self.run is None or self.run.record.base is None:
            return self.config.context
        return max(self.config.context, self.run.record.base.context)

    @property
    def most_context(self) -> int:
        """That examples may make a row grow to. A model that a run made from the start has no limit but its table's."""
        if self.run is not None and self.run.record.base is None:
            return self.config.learned_positions or LONGEST_ROW
        return self.full_context

    @property
    def settings(self) -> Settings | None:
        """Those that it was trained with, if it is a run's."""
        if self.run is None:
            return None
        return self.run.record.settings

    def dtype_on(self, backend: Backend, asked: str | None) -> str:
        """By default the backend's own, unless that would overflow, as only weights from elsewhere are known to."""
        dtype, family = backend.dtype(asked).name, self.family
        if family is None and dtype == "float16" and (self.run is None or self.run.record.base is not None):
            with suppress(InputError):  # a saved model does not say where it came from
                family = family_for(self.config).model_type
        if asked is None and _overflows(family, dtype):
            return "float32"
        return dtype

    @property
    def holds_out_prompts(self) -> bool:
        """Whether its run validated by the reward of its own answers."""
        if self.run is None or self.run.record.validation is None:
            return False
        return self.run.record.recipe.objective.kind == "grpo"

    def validation(self) -> Corpus | None:
        """To take the cross-entropy of, which prompts with no answers do not have."""
        if self.run is None or self.run.record.recipe.objective.kind == "grpo":
            return None
        return read_validation(self.run)

    @cached_property
    def reference(self) -> Base:
        """With a hash of the weights as they are stored."""
        hashed = hashlib.sha256()
        for path in self._weight_files():
            with failing_to("read", path), path.open("rb") as file:
                hashed.update(hashlib.file_digest(file, "sha256").digest())
        return Base(self.address, hashed.hexdigest()[:32], self.full_context, self.family)

    @property
    def typed_base(self) -> str | None:
        """A name that a user has typed for its base, and that leads there from the working folder."""
        for name in filter(None, self.base_names):
            with suppress(OSError):
                if os.path.samefile(name, self.base.address):
                    return os.fspath(name)
        return None

    def source(self, typed: str | None = None) -> files.Source:
        """Itself as a base, perhaps by a name that was `typed` for it earlier."""
        folder = Path(self.address)
        if not folder.is_absolute():  # it is on the Hub
            return files.Source(self.reference, self.address, None)
        if self.run is not None or folder == files.kept_base(folder.parent, self.reference):
            name = files.kept_base(Path(), self.reference).name
            return files.Source(self.reference, f"./{name}", Held(folder / files.FILE))
        # With the dot, no path is taken for a Hub id.
        name = os.path.join(".", self.typed or typed or folder.name)
        return files.Source(self.reference, name.replace(os.sep, "/"), None)  # which every system reads

    def architecture(self, code: GivenCode | None, quantize: str | None = None) -> Architecture:
        model = Architecture(
            self.config, as_code(code), adapter=self.adapter, quantization=self.quantized(quantize)
        )
        model.check_code(self.code, self.address)
        return model

    def quantized(self, quantize: str | None) -> Quantization | None:
        """As asked, or else as it is stored or was trained."""
        if quantize is None:
            return self.quantization
        check_setting("quantize", quantize)
        for known in (self.quantization, self.base.quantization):
            if known is not None and known.kind == quantize:
                return known
        return Quantization.of(quantize)

    def adapted(self, lora: LoRA, code: Code | None) -> Adapter:
        """Its own adapter, which goes on being trained, or a new one. Any weights that the `code` adds join it."""
        checks.instance("lora", lora, LoRA)
        asked = _with_our_targets(lora.adapter(), FAMILIES.get(self.family or "", Family()))
        if code is not None:
            asked = msgspec.structs.replace(asked, added=self._added_by(code) or None)
        own = self.adapter
        if own is None:
            return asked
        differences = {
            "--lora": asked.rank != own.rank,
            "--lora-alpha": lora.alpha not in (None, own.alpha),
            "--lora-targets": asked.targets and {*asked.targets} != {*own.targets},
        }
        flags = " and ".join(flag for flag, differs in differences.items() if differs)
        if flags:
            raise InputError(
                f"{self.address} is an adapter of rank {own.rank} and alpha {own.alpha:g}; leave {flags} out to "
                "train it further, or export it, which merges it, and adapt that"
            )
        return msgspec.structs.replace(own, dropout=asked.dropout, added=asked.added or own.added)

    def values(self, model: Architecture, seed: int, *, may_add: bool = False) -> Values:
        """A new adapter has its first values. So has whatever other code adds, if it `may_add` any."""
        base, own = self.base.weights(), Tensors.of({})
        if self.adapter:
            own = self.weights()
        for name, shape in {**base.shapes, **own.shapes}.items():
            if name not in model.weights or not _holds(model, name, shape):
                raise InputError(
                    f"{self.address} has {name} of shape {shape}, for which the model has no place"
                )
        new = {name: weight for name, weight in model.weights.items() if name not in base and name not in own}
        lacking = new.keys() - model.adapter_weights.keys()
        if lacking and not may_add:
            raise InputError(f"the code's model has {min(lacking)}, and {self.address} does not")
        base, own = base.map(self.base._finite), own.map(self._finite)
        return self._values(model, base, {**own}, first_values(new, seed))

    def decoder(
        self, model: Architecture, device: str, dtype: str | None, seed: int = 0, offload: Offload = NO_PART
    ) -> Decoder:
        backend = select(device)
        values, network = (
            self.values(model, seed),
            Network.on(model, backend, self.dtype_on(backend, dtype), offload),
        )
        warn_of_float16(self.family, network.dtype.name)
        if model.adapter is None or not model.trains:
            decoder = Decoder.around(network, values)
            decoder.read_from = self.address
            return decoder
        return Decoder.around(network, values, self.base.source(self.typed_base))

    def merged(self) -> Tensors:
        """Every weight in floats. An adapter is added to its base's own, or to NF4's if it learned from those."""
        adapter = self.adapter
        if adapter is None:
            return self.weights()
        base, own, model = self.base.weights(), self.weights(), self.architecture(None)

        def fetch(name: str) -> HostArray:
            values, weight = grown(base[name], model.shapes[name]), model.weights[name]
            if isinstance(weight, Nf4Weight) and self.base.quantization is None:
                values = Nf4.of(values, weight.halves).weight(weight.shape, weight.halves)
            return adapter.merged(name, values, own)

        return Tensors({name: model.shapes[name] for name in base}, fetch)

    def _added_by(self, code: Code) -> tuple[str, ...]:
        """The names of a built-in base's weights follow from its config, so that a plan fetches none."""
        held = Architecture(self.base.config).shapes
        if self.base.code is not None:
            held = dict(self.base.weights().shapes)
        return tuple(name for name in Architecture(self.config, code).weights if name not in held)

    def _finite(self, name: str, values: HostArray) -> HostArray:
        if not np.isfinite(values).all():
            raise InputError(
                f"{self.address} is damaged: its weight {name} has values that are NaN or infinite"
            )
        return values

    def _values(self, model: Architecture, base: Tensors, own: dict[str, HostArray], first: Values) -> Values:
        for name in base:
            if isinstance(model.weights[name], Nf4Weight) and self.base.quantization is not None:
                yield name, self.base.packed(name)
                continue
            values = grown(base[name], model.weights[name].shape)
            yield name, values
            rows = f"{name}.{NEW_ROWS}"
            if model.adapter and rows in model.adapter_weights:
                begun = values[model.adapter.tokens]
                if self.adapter and rows in own:  # of which the model may have more
                    begun[np.searchsorted(model.adapter.tokens, self.adapter.tokens)] = own[rows]
                own[rows] = begun
        yield from first
        yield from own.items()


def _with_our_targets(adapter: Adapter, family: Family) -> Adapter:
    """PEFT's names for the targets serve too. Its "all-linear" is our default, but for a family's small layers."""
    if "all-linear" in adapter.targets and family.settings is not None:
        return msgspec.structs.replace(adapter, targets=("*",))
    targets = [
        [ours for ours, theirs in family.names.items() if f".{theirs}".endswith(f".{target}")] or [target]
        for target in adapter.targets
        if target != "all-linear"
    ]
    return msgspec.structs.replace(adapter, targets=tuple(name for names in targets for name in names))


def _holds(model: Architecture, name: str, shape: Shape) -> bool:
    """A table may have more rows than are stored, as may an adapter's own. An adapter may also cut a table short."""
    weight = model.weights[name]
    if weight.role == "table" and model.adapter:
        return weight.shape[1:] == shape[1:]
    if weight.role == "table" or name.endswith(f".{NEW_ROWS}"):
        return weight.shape[1:] == shape[1:] and weight.shape[:1] >= shape[:1]
    return weight.shape == shape


def _overflows(family: str | None, dtype: str) -> bool:
    return dtype == "float16" and family in FAMILIES and FAMILIES[family].overflows_float16


def warn_of_float16(family: str | None, dtype: str) -> None:
    if _overflows(family, dtype):
        _log.warning(
            "the activations of a %s model overflow float16, so expect NaNs; use --dtype float32, "
            "or bfloat16 on a card that has it",
            family,
        )
