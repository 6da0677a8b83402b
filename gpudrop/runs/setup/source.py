"""What a run starts from: a shape, a tokenizer, and weights that are random or another model's."""

import logging
import os
from dataclasses import replace
from functools import cached_property
from typing import Any

from gpudrop.base.errors import InputError
from gpudrop.checkpoints.folder import Run, run_tokenizer
from gpudrop.checkpoints.models import open_again, open_model, open_tokenizer
from gpudrop.checkpoints.snapshots import folder_of
from gpudrop.checkpoints.stored import StoredModel
from gpudrop.data.read.files import Progress, unwatched
from gpudrop.data.read.records import Form
from gpudrop.data.tokenize.tokenizer import NoTokenizer, Tokenizer
from gpudrop.data.tokenize.vocabulary import for_ids, suited, train_bpe
from gpudrop.flags import DEFAULT_BPE_SIZE, Settings
from gpudrop.formats.hugging_face.folder import is_hub_id
from gpudrop.model import sizes
from gpudrop.model.architecture import Architecture
from gpudrop.model.code import Code
from gpudrop.model.config import PRESETS, DecoderConfig
from gpudrop.model.files import Adaptation, Base
from gpudrop.model.weight import Values, first_values
from gpudrop.runs.setup.adapting import as_asked, as_recorded
from gpudrop.runs.setup.splits import Files

_BPE_PRESETS = ("laptop", "production")

_log = logging.getLogger(__name__)


class ModelSource:
    """Nothing is read before it is asked for, and an `earlier` run needs its base only for the `weights`."""

    def __init__(
        self,
        asked: Settings,
        code: Code | None,
        files: Files,
        earlier: Run | None = None,
        progress: Progress = unwatched,
    ) -> None:
        self._asked, self._files, self._earlier, self._progress = asked, files, earlier, progress
        self._code = code
        self.fine_tunes = asked.model not in PRESETS

    @cached_property
    def architecture(self) -> Architecture:
        """A preset's vocabulary yields to the tokenizer's. A base's only grows, if the data needs an end token."""
        least = self._shape.vocab_size if self.fine_tunes else 0
        return self._with_vocabulary(max(least, self.tokenizer.vocab_size), self.tokenizer.vocab_size)

    def foreseen(self) -> Architecture:
        """The model without training a BPE, which counts at its full size. With no data it keeps its own vocabulary."""
        if not (self._files.data or self._asked.data or self._asked.tokenizer):
            return self._with_vocabulary(self._shape.vocab_size)
        if self.tokenizer_name == "bpe" and not self._earlier and not self.fine_tunes:
            return self._with_vocabulary(self._bpe_size)
        return self.architecture

    @cached_property
    def tokenizer(self) -> Tokenizer:
        if self._earlier is not None:
            return run_tokenizer(self._earlier)
        return suited(self._inherited() if self.fine_tunes else self._new(), self._files.all)

    @property
    def tokenizer_name(self) -> str | None:
        """`--tokenizer` with its default filled in. None stands for the base's own, or for bare ids."""
        forms = {file.form for file in self._files.all}
        if self._asked.tokenizer or self.fine_tunes or self._earlier or forms == {Form.TOKENS}:
            return self._asked.tokenizer
        if Form.TOKENS in forms:
            raise InputError(
                "token files and text go together only with the --tokenizer that made the tokens"
            )
        return "bpe" if self._asked.model in _BPE_PRESETS else "bytes"

    @cached_property
    def base(self) -> Base | None:
        if self._earlier is not None:
            return self._earlier.record.base
        if not self.fine_tunes:
            return None
        return self._model.reference

    @cached_property
    def adaptation(self) -> Adaptation | None:
        if self._earlier is not None:
            return self._earlier.record.adaptation
        if self.architecture.adapter is None:
            return None
        return Adaptation.of(self.architecture, self._model.base.reference)

    @property
    def tuned(self) -> StoredModel | None:
        """The model whose weights a fine-tune begins from."""
        return self._model if self.fine_tunes else None

    def weights(self) -> Values:
        if not self.fine_tunes:
            return first_values(self.architecture.weights, self._asked.seed)
        return self._model.values(
            self.architecture, self._asked.seed, may_add=self.architecture.adapter is None
        )

    def frozen_base(self) -> Values:
        """The weights that no snapshot holds."""
        if self.adaptation is None or self.adaptation.base is None:
            return ()
        base = open_again(self.adaptation.base, "the run trains an adapter, which needs its base").base
        return base.values(self.architecture, self._asked.seed)

    def _with_vocabulary(self, size: int, tokens: int = 0) -> Architecture:
        """`tokens` are the tokenizer's, of which a base may not know the last."""
        config = replace(self._shape, vocab_size=size)
        model = Architecture(config, self._code, tuple(self._asked.freeze or ()))
        if (earlier := self._earlier) is not None:
            model = as_recorded(model, earlier.record)
            model.check_code(earlier.record.code, earlier.folder)
            if self._code is not None and earlier.record.code is None:
                raise InputError(f"{earlier.folder} has the built-in decoder, so leave --code out")
        else:
            model = as_asked(model, self._asked, self._model if self.fine_tunes else None, tokens)
            if self.fine_tunes and self._code is None:
                model.check_code(self._model.code, self._asked.model)
        if not model.trained:
            raise InputError("--freeze leaves no weight to train")
        return model

    @cached_property
    def _shape(self) -> DecoderConfig:
        """The config before the tokenizer has its say."""
        context = self._asked.context
        if not self.fine_tunes:
            return _shaped(
                self._asked.model, (self._asked.shape or {}) | ({"context": context} if context else {})
            )
        if self._earlier is not None:
            return self._earlier.record.config
        config, shape = self._model.config, dict(self._asked.shape or {})
        context = context or shape.pop("context", None) or self._model.usual_context
        for field, size in shape.items():
            if field not in ("context", "vocab_size") and sizes.checked(field, size) != getattr(
                config, field
            ):
                raise InputError(
                    f"{self._asked.model} has a shape of its own, whose {field} is {getattr(config, field)} "
                    f"and not {size}; leave that out of the shape"
                )
        if shape.get("vocab_size") not in (None, config.vocab_size, self._first_vocab_size):
            raise InputError(
                f"{self._asked.model} has a shape of its own, whose vocab_size is {config.vocab_size} "
                f"and not {shape['vocab_size']}; leave that out of the shape"
            )
        return replace(config, context=context)

    @property
    def _vocab_size_asked(self) -> int:
        return int((self._asked.shape or {}).get("vocab_size", 0))

    @property
    def _first_vocab_size(self) -> int | None:
        """What the base's own run asked for, which its tokenizer may have overruled."""
        settings = self._model.settings
        return ((settings and settings.shape) or {}).get("vocab_size")

    @property
    def _bpe_size(self) -> int:
        return self._vocab_size_asked or max(self._shape.vocab_size, DEFAULT_BPE_SIZE)

    @cached_property
    def _model(self) -> StoredModel:
        name = self._asked.model
        if self._earlier is not None and (base := self._earlier.record.base) is not None:
            return open_again(base, "the run's first updates need the model that it began from")
        _check_name(name)
        return open_model(name)

    def _new(self) -> Tokenizer:
        match self.tokenizer_name:
            case None:
                return for_ids(self._files.all, self._vocab_size_asked, self._progress)
            case "bpe":
                return train_bpe(self._files.data, self._bpe_size, self._progress)
            case name:
                tokenizer = open_tokenizer(str(name))
        if self._vocab_size_asked not in (0, tokenizer.vocab_size):
            _log.warning(
                "the shape's vocab_size yields to the %s ids of the tokenizer %s; --tokenizer bpe trains one to size",
                f"{tokenizer.vocab_size:,}",
                name,
            )
        return tokenizer

    def _inherited(self) -> Tokenizer:
        own, name = self._model.tokenizer(), self._asked.tokenizer
        if name is None:
            return own
        given = None if name == "bpe" else open_tokenizer(name)
        if given is None or not (isinstance(own, NoTokenizer) or given.description == own.description):
            raise InputError(
                f"{self._asked.model} was trained with its own tokenizer, so leave --tokenizer out"
            )
        return given


def _check_name(name: str) -> None:
    if not is_hub_id(name) and not os.path.isdir(folder_of(name)):
        raise InputError(
            f"--model must be one of {', '.join(map(repr, PRESETS))}, the folder of a run or of a model, "
            f"or a Hub id such as owner/name, not {name!r}"
        )


def _shaped(preset: str, shape: dict[str, Any]) -> DecoderConfig:
    """A shape that sets the heads alone gives each its own keys and values."""
    return DecoderConfig.preset(preset, **({"kv_heads": shape["heads"]} if "heads" in shape else {}) | shape)
