"""A tokenizer, its special tokens and its chat template, in the several files that hold them."""

import json
import logging
import re
from functools import partial
from typing import Any

import msgspec
from msgspec import UNSET, UnsetType

from gpudrop.data.chat.messages import DEFAULT
from gpudrop.data.read.text import read_whole
from gpudrop.data.tokenize.template import assignment
from gpudrop.data.tokenize.tokenizer import Conventions, Tokenizer
from gpudrop.data.tokenize.vocabulary import JsonTokenizer
from gpudrop.formats.hugging_face.folder import (
    CONFIG,
    GENERATION,
    MORE_TEMPLATES,
    PROCESSOR_TEMPLATE,
    SPECIAL_TOKENS,
    TEMPLATE,
    TOKENIZER,
    TOKENIZER_CONFIG,
    Folder,
)
from gpudrop.model.decoding import Sampling

_log = logging.getLogger(__name__)


class _Token(msgspec.Struct):
    content: str


class _Template(msgspec.Struct):
    name: str
    template: str


class _Specials(msgspec.Struct):
    bos_token: str | _Token | UnsetType | None = UNSET
    eos_token: str | _Token | UnsetType | None = UNSET
    pad_token: str | _Token | UnsetType | None = UNSET
    unk_token: str | _Token | UnsetType | None = UNSET

    def texts(self) -> dict[str, str | None]:
        """Of the roles that the file names. With None it says that there is no such token."""
        texts: dict[str, str | None] = {}
        for role in _Specials.__struct_fields__:
            token = getattr(self, role)
            if isinstance(token, _Token):
                texts[role] = token.content
            elif token is not UNSET:
                texts[role] = token
        return texts


class _TokenizerConfig(_Specials):
    chat_template: str | list[_Template] | None = None
    added_tokens_decoder: Any = UNSET


class _Stops(msgspec.Struct):
    eos_token_id: int | list[int] | None = None
    text_config: "_Stops | None" = None  # of a model that also sees


def read_tokenizer(folder: Folder, name: str = TOKENIZER, usual: Conventions | None = None) -> Tokenizer:
    """The files beside a `tokenizer.json` belong to it. One of another name stands alone.

    Where they give no end tokens or no settings for sampling, the `usual` ones hold.
    """
    read = partial(JsonTokenizer.read, folder.path / name)
    if name != TOKENIZER:
        return read(Conventions(), None)
    conventions, holder = _conventions(folder, usual or Conventions()), None
    if conventions.template:
        holder = folder.path / _holder(folder)
    tokenizer = read(conventions, holder)
    stops = conventions.stops
    if conventions.specials or conventions.template or len(stops) != 1 or stops[0] >= tokenizer.vocab_size:
        return tokenizer
    # GPT-2's files name no special token, and give only the id of the one that ends a text.
    named = read(
        msgspec.structs.replace(conventions, specials={"eos_token": "".join(tokenizer.decode(stops))})
    )
    if named.end in stops:
        return named
    return tokenizer


def _conventions(folder: Folder, usual: Conventions) -> Conventions:
    config = folder.read(TOKENIZER_CONFIG, _TokenizerConfig)
    templates = _templates(folder)
    listed = folder.read(GENERATION if folder.has(GENERATION) else CONFIG, _Stops)
    stops = listed.eos_token_id
    if stops is None and listed.text_config is not None:
        stops = listed.text_config.eos_token_id
    if isinstance(stops, int):
        stops = [stops]
    specials = config.texts()
    # transformers reads the map only beside this older form of config.
    if config.added_tokens_decoder is UNSET:
        specials |= folder.read(SPECIAL_TOKENS, _Specials).texts()
    return Conventions(
        specials={role: text for role, text in specials.items() if text},
        stops=tuple(stops or usual.stops),
        sampling=_sampling(folder) or usual.sampling,
        template=templates.pop(DEFAULT, None),
        named_templates=templates,
    )


def _holder(folder: Folder) -> str:
    """The file that has the default template. A processor's counts only if the tokenizer has none."""
    if folder.has(TEMPLATE):
        return TEMPLATE
    if folder.has(PROCESSOR_TEMPLATE) and not folder.read(TOKENIZER_CONFIG, _TokenizerConfig).chat_template:
        return PROCESSOR_TEMPLATE
    return TOKENIZER_CONFIG


def _templates(folder: Folder) -> dict[str, str]:
    """By name. Files of their own come before the config."""
    files = {path.stem: path for path in sorted((folder.path / MORE_TEMPLATES).glob("*.jinja"))}
    holder, config = _holder(folder), _TokenizerConfig()
    if holder == TEMPLATE:
        files.setdefault(DEFAULT, folder.path / TEMPLATE)
    else:
        config = folder.read(holder, _TokenizerConfig)
    templates = {name: read_whole(path) for name, path in files.items()}
    if isinstance(config.chat_template, str):
        templates.setdefault(DEFAULT, config.chat_template)
    elif not files:
        templates = {one.name: one.template for one in config.chat_template or ()}
    return {name: text for name, text in templates.items() if text}


def _sampling(folder: Folder) -> Sampling | None:
    """A setting that cannot be used is no reason not to train the model."""
    usable: dict[str, Any] = {}
    for name, value in folder.read(GENERATION, dict[str, Any]).items():
        if name in Sampling.__struct_fields__:
            try:
                usable |= msgspec.convert({name: value}, Sampling).given
            except msgspec.ValidationError:
                _log.warning("%s gives %s as %r, which is left out", folder.path / GENERATION, name, value)
    if not usable:
        return None
    return Sampling(**usable)


def tokenizer_files(tokenizer: Tokenizer, context: int) -> dict[str, str]:
    """The text of each file, by its name."""
    texts = {}
    source = tokenizer.as_json()
    if source is not None:
        config = {
            "tokenizer_class": "PreTrainedTokenizerFast",  # takes the file as it is, in transformers 4 and 5
            **tokenizer.conventions.specials,
            "model_input_names": ["input_ids", "attention_mask"],
            "model_max_length": context,
            "clean_up_tokenization_spaces": False,
        }
        texts[TOKENIZER] = _adding_only(tokenizer.opening, source)
        texts[TOKENIZER_CONFIG] = json.dumps(config, indent=2)
    # The files have no place for options, so each template sets those that it is not given.
    options = tokenizer.conventions.template_options.items()
    defaults = "".join(
        f"{{%- if {n} is not defined %}}{assignment(n, v)}{{%- endif %}}\n" for n, v in options
    )
    for name, template in tokenizer.conventions.templates.items():
        file = f"{MORE_TEMPLATES}/{re.sub(r'[^A-Za-z0-9_-]', '_', name)}.jinja"
        texts[TEMPLATE if name == DEFAULT else file] = defaults + template
    return texts


def _adding_only(opening: tuple[int, ...], source: str) -> str:
    """It must add to a text only what training did. A prompt that got an end token would not be continued."""
    from tokenizers import Tokenizer as Library
    from tokenizers.processors import TemplateProcessing

    library = Library.from_str(source)
    if tuple(library.encode("").ids) == opening:
        return source
    first = [{"id": "first", "ids": [token], "tokens": [library.id_to_token(token)]} for token in opening]
    library.post_processor = TemplateProcessing("first $A", "first $A $B", first) if first else None
    return library.to_str()


def special_ids_json(tokenizer: Tokenizer) -> dict[str, Any]:
    """None is written out, or transformers would take Llama's own 1 and 2, which here may be any tokens."""
    stops = tokenizer.stops
    return {
        "bos_token_id": tokenizer.special("bos_token"),
        "eos_token_id": stops[0] if len(stops) == 1 else list(stops) or None,
        "pad_token_id": tokenizer.special("pad_token"),
    }


def generation_json(tokenizer: Tokenizer) -> str:
    sampling = tokenizer.conventions.sampling or Sampling()
    return json.dumps(special_ids_json(tokenizer) | sampling.given, indent=2)
