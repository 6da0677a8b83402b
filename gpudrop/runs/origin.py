"""What a new run starts from: a preset with random weights, a model to fine-tune, or the run that it branches off."""

import logging
import os
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property

import msgspec

from gpudrop.base.checks import flag
from gpudrop.base.errors import InputError
from gpudrop.base.records import Json
from gpudrop.checkpoints.folder import run_tokenizer
from gpudrop.checkpoints.models import Bases, open_model, open_tokenizer
from gpudrop.checkpoints.snapshots import folder_of
from gpudrop.checkpoints.stored import LONGEST_ROW, StoredModel
from gpudrop.data.corpus import Corpus
from gpudrop.data.read.files import Progress
from gpudrop.data.read.records import Form
from gpudrop.data.splits import Files
from gpudrop.data.tokenize.tokenizer import NoTokenizer, Tokenizer
from gpudrop.data.tokenize.vocabulary import for_ids, suited, templated, train_bpe
from gpudrop.flags import DEFAULT_BPE_SIZE, LORA, Settings
from gpudrop.formats.hugging_face.folder import is_hub_id
from gpudrop.model import sizes
from gpudrop.model.architecture import Adaptation, Architecture, Base
from gpudrop.model.code import Code
from gpudrop.model.config import PRESETS, DecoderConfig
from gpudrop.model.lora import Adapter, LoRA
from gpudrop.model.quantized import Quantization
from gpudrop.runs.branch import Branch
from gpudrop.runs.untrained import check_not_frozen, named, suspects, untrained, with_rows

_BPE_PRESETS = ("laptop", "production")

_log = logging.getLogger(__name__)


class Origin(ABC):
    """Nothing is read before it is asked for. `stored` is the model whose weights a fine-tune begins from."""

    stored: StoredModel | None = None

    def __init__(self, asked: Settings, code: Code | None, files: Files) -> None:
        self._asked, self._code, self._files = asked, code, files
        self.is_trained = asked.model not in PRESETS

    @cached_property
    @abstractmethod
    def tokenizer(self) -> Tokenizer: ...

    @cached_property
    @abstractmethod
    def architecture(self) -> Architecture: ...

    def foreseen(self) -> Architecture:
        """The architecture, as near as it can be had with no pass over the data."""
        return self.architecture

    @property
    def tokenizer_name(self) -> str | None:
        """`--tokenizer` with its default filled in. None stands for the base's own, or for bare ids."""
        return self._asked.tokenizer

    @property
    def base(self) -> Base | None:
        return None

    def adaptation(self, model: Architecture) -> Adaptation | None:
        return None

    def learning(self, model: Architecture, corpus: Corpus) -> Architecture:
        """The model with the rows that must train for it to learn this data, or a refusal."""
        return model

    def learning_at_most(self, model: Architecture, corpus: Callable[[], Corpus]) -> Architecture:
        """With all the rows that `learning` may add. It reads no weights, and the data only for an adapter."""
        return model

    @property
    def most_context(self) -> int:
        """That the data may make a row grow to: what the first weights were made for, if they were made for any."""
        return self.architecture.config.learned_positions or LONGEST_ROW

    @property
    def _has_no_data(self) -> bool:
        """Then a plan keeps the model's own vocabulary."""
        return not (self._files.data or self._asked.data or self._asked.tokenizer)

    def _suited(self, tokenizer: Tokenizer) -> Tokenizer:
        asked = self._asked
        return templated(suited(tokenizer, self._files.all), asked.chat_template, asked.template_option)

    def _built(
        self, config: DecoderConfig, adapter: Adapter | None, quantization: Quantization | None
    ) -> Architecture:
        if adapter is None:
            self._refuse_adapter_flags()
        model = Architecture(
            config, self._code, tuple(self._asked.freeze or ()), adapter=adapter, quantization=quantization
        )
        if self.stored is not None and self._code is None:
            model.check_code(self.stored.code, self._asked.model)
        if not model.trained:
            raise InputError("--freeze leaves no weight to train")
        return model

    def _lora(self, rank: int, usual_dropout: float = 0.0) -> LoRA:
        asked = self._asked
        dropout = usual_dropout if asked.lora_dropout is None else asked.lora_dropout
        return LoRA(rank, asked.lora_alpha, dropout, asked.lora_targets or ())

    def _refuse_adapter_flags(self) -> None:
        for name in LORA:
            if getattr(self._asked, name) is not None:
                refusal = f"{flag(name)} goes with --lora, as in `--lora 16`"
                if not self.is_trained:
                    refusal += ", and with a --model to adapt"
                raise InputError(refusal)


class Preset(Origin):
    """Its vocabulary yields to the tokenizer's. With adapters it can be planned, but not trained."""

    def __init__(self, asked: Settings, code: Code | None, files: Files, progress: Progress) -> None:
        super().__init__(asked, code, files)
        self._progress = progress
        shape = dict(asked.shape or {})
        if "heads" in shape:  # by itself it gives each head its own keys and values
            shape.setdefault("kv_heads", shape["heads"])
        if asked.context:
            shape["context"] = asked.context
        self._config = DecoderConfig.preset(asked.model, **shape)
        self._vocab_size_asked: int = shape.get("vocab_size", 0)
        self._bpe_size = self._vocab_size_asked or max(self._config.vocab_size, DEFAULT_BPE_SIZE)

    @property
    def tokenizer_name(self) -> str | None:
        forms = {file.form for file in self._files.all}
        if self._asked.tokenizer or forms == {Form.TOKENS}:
            return self._asked.tokenizer
        if Form.TOKENS in forms:
            raise InputError(
                "token files and text go together only with the --tokenizer that made the tokens"
            )
        if self._asked.model in _BPE_PRESETS:
            return "bpe"
        return "bytes"

    @cached_property
    def tokenizer(self) -> Tokenizer:
        name = self.tokenizer_name
        if name is None:
            tokenizer = for_ids(self._files.all, self._vocab_size_asked, self._progress)
        elif name == "bpe":
            tokenizer = train_bpe(self._files.data, self._bpe_size, self._progress)
        else:
            tokenizer = open_tokenizer(name)
            if self._vocab_size_asked not in (0, tokenizer.vocab_size):
                _log.warning(
                    "the shape's vocab_size is replaced by the %s ids of the tokenizer %s; "
                    "--tokenizer bpe trains a tokenizer of the size asked for",
                    f"{tokenizer.vocab_size:,}",
                    name,
                )
        return self._suited(tokenizer)

    @cached_property
    def architecture(self) -> Architecture:
        return self._with_vocabulary(self.tokenizer.vocab_size)

    def foreseen(self) -> Architecture:
        """A BPE that is yet to be trained counts at its full size."""
        if self._has_no_data:
            return self._with_vocabulary(self._config.vocab_size)
        if self.tokenizer_name == "bpe":
            return self._with_vocabulary(self._bpe_size)
        return self.architecture

    def _with_vocabulary(self, size: int) -> Architecture:
        adapter, quantization = None, None
        if self._asked.lora:
            adapter = self._lora(self._asked.lora).adapter()
        if self._asked.quantize:
            quantization = Quantization.of(self._asked.quantize)
        return self._built(replace(self._config, vocab_size=size), adapter, quantization)


class FineTune(Origin):
    """Its vocabulary only grows, if the data needs an end token. A model that is an adapter goes on being trained."""

    stored: StoredModel

    def __init__(self, asked: Settings, code: Code | None, files: Files) -> None:
        super().__init__(asked, code, files)
        if not is_hub_id(asked.model) and not os.path.isdir(folder_of(asked.model)):
            raise InputError(
                f"--model must be one of {', '.join(map(repr, PRESETS))}, the folder of a run or of a model, "
                f"or a Hub id such as owner/name, not {asked.model!r}"
            )
        self.stored = open_model(asked.model, asked.base)
        shape = dict(asked.shape or {})
        context = shape.pop("context", None)
        self._check_shape(shape)
        self._config = replace(
            self.stored.config, context=asked.context or context or self.stored.usual_context
        )

    @cached_property
    def tokenizer(self) -> Tokenizer:
        own, name = self.stored.tokenizer(), self._asked.tokenizer
        if name is None:
            return self._suited(own)
        if name != "bpe":
            given = open_tokenizer(name)
            if isinstance(own, NoTokenizer) or given.description.of_reading == own.description.of_reading:
                return self._suited(given)
        raise InputError(f"{self._asked.model} was trained with its own tokenizer, so leave --tokenizer out")

    @cached_property
    def architecture(self) -> Architecture:
        return self._for_tokens(self.tokenizer.vocab_size)

    def foreseen(self) -> Architecture:
        if self._has_no_data:
            return self._for_tokens(0)
        return self.architecture

    @property
    def most_context(self) -> int:
        return self.stored.most_context

    @property
    def base(self) -> Base:
        return self.stored.reference

    def adaptation(self, model: Architecture) -> Adaptation | None:
        if model.adapter is None:
            return None
        return Adaptation.of(model, self.stored.base.reference)

    def learning(self, model: Architecture, corpus: Corpus) -> Architecture:
        if model.adapter is None and not any(model.weights[name].role == "table" for name in model.frozen):
            return model
        tokens = untrained(model, self.stored.base, self._suspects(corpus))
        model = with_rows(model, tokens)
        check_not_frozen(model, tokens, self.tokenizer)
        return model

    def learning_at_most(self, model: Architecture, corpus: Callable[[], Corpus]) -> Architecture:
        if model.adapter is None or not self._files.data:
            return model
        return with_rows(model, self._suspects(corpus()))

    def _suspects(self, corpus: Corpus) -> list[int]:
        """An adapter that goes on being trained may have taught some."""
        tokens = suspects(self.stored.base, self.tokenizer, corpus)
        if self.stored.adapter is None:
            return tokens
        return sorted({*tokens} - {*self.stored.adapter.tokens})

    def _for_tokens(self, tokens: int) -> Architecture:
        """The run's tokenizer has so many, of which the base may not know the last."""
        stored, asked = self.stored, self._asked
        config = replace(self._config, vocab_size=max(self._config.vocab_size, tokens))
        if stored.adapter is not None:
            adapter = stored.adapted(
                self._lora(asked.lora or stored.adapter.rank, stored.adapter.dropout), self._code
            )
        elif asked.lora:
            adapter = stored.adapted(self._lora(asked.lora), self._code)
        else:
            return self._built(config, None, None)
        if tokens:
            adapter = adapter.with_tokens(range(stored.tokenizer().vocab_size, tokens))
        return self._built(config, adapter, stored.quantized(asked.quantize))

    def _check_shape(self, shape: Json) -> None:
        """It may repeat what the model has, or the vocabulary that its run asked for and its tokenizer overruled."""
        settings = self.stored.settings
        for field, size in shape.items():
            own = getattr(self.stored.config, field)
            was_asked = field == "vocab_size" and settings and size == (settings.shape or {}).get(field)
            if field in ("mixers", "full_layers"):  # which a config fills out
                size = getattr(replace(self.stored.config, **{field: size}), field)
            if sizes.checked(field, size) != own and not was_asked:
                raise InputError(
                    f"{self._asked.model} has a shape of its own, whose {field} is {own} and not {size}; "
                    "leave that out of the shape"
                )


class Inherited(Origin):
    """The parent's model, with those changes that leave its weights in place."""

    def __init__(
        self, asked: Settings, code: Code | None, files: Files, branch: Branch, bases: Bases
    ) -> None:
        super().__init__(asked, code, files)
        self._parent, self._names_data, self._bases = branch.run, branch.names_data, bases
        if branch.names_data and suited(self.tokenizer, files.all) is not self.tokenizer:
            raise InputError(
                f"these records need an end token or a chat template that {self._parent.folder} lacks; "
                "fine-tune it with --model in place of --from"
            )

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return run_tokenizer(self._parent)

    @cached_property
    def architecture(self) -> Architecture:
        model = self._parent.record.recipe.model
        config = replace(model.config, context=self._asked.context or model.config.context)
        model = msgspec.structs.replace(model, config=config, adaptation=self._adaptation)
        return model.architecture(self._code, self._parent.folder)

    @property
    def most_context(self) -> int:
        if self.base is None:
            return super().most_context
        return self.base.context

    @property
    def base(self) -> Base | None:
        return self._parent.record.base

    def adaptation(self, model: Architecture) -> Adaptation | None:
        return self._adaptation

    def learning(self, model: Architecture, corpus: Corpus) -> Architecture:
        """A branch has its parent's weights, and can gain no rows."""
        if not self._names_data or model.adapter is None:
            return model
        base = self._bases.frozen
        if base is None:
            return model
        frozen = {*suspects(base, self.tokenizer, corpus)} - {*model.adapter.tokens}
        tokens = untrained(model, base, sorted(frozen))
        if tokens:
            raise InputError(
                f"this data uses {named(tokens, self.tokenizer)}, which {self._parent.folder} was never taught, "
                "and whose embeddings its adapter does not train; fine-tune it with --model in place of --from"
            )
        return model

    @property
    def _adaptation(self) -> Adaptation | None:
        adaptation, dropout = self._parent.record.adaptation, self._asked.lora_dropout
        if dropout is None:
            return adaptation
        if adaptation is None:
            raise InputError(f"{self._parent.folder} has no adapter, so leave --lora-dropout out")
        return msgspec.structs.replace(
            adaptation, adapter=msgspec.structs.replace(adaptation.adapter, dropout=dropout)
        )
