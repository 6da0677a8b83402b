"""Tokenizers that have a vocabulary: any `tokenizer.json`, and one that is trained on some data or suited to it."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from msgspec.structs import replace

from gpudrop.backend.dtypes import HostArray
from gpudrop.base import checks
from gpudrop.base.errors import InputError
from gpudrop.data.chat.messages import DEFAULT, Chat
from gpudrop.data.read.files import DataFile, Progress, through
from gpudrop.data.read.formats import read_ids
from gpudrop.data.read.records import Completion, Content, Form, Pair
from gpudrop.data.read.text import Seen, read_whole, unseen
from gpudrop.data.tokenize.template import PLAIN
from gpudrop.data.tokenize.tokenizer import (
    BYTES,
    END,
    LEAD,
    Conventions,
    Description,
    NoTokenizer,
    Piece,
    Tokenizer,
    split_text,
    trained_json,
)

MOST_IDS = 2**24
_USUAL_ENDS = (END, "<|end_of_text|>", "</s>", "<eos>", "[EOS]", "<|im_end|>", "[SEP]")
_RAW_BYTE = re.compile(r"<0x([0-9A-F]{2})>")

SAMPLE_CHARACTERS = 2**24  # the most that a vocabulary is trained on


class JsonTokenizer(Tokenizer):
    """Truncation, padding and BPE dropout that the file may hold are turned off."""

    def __init__(
        self,
        source: str,
        conventions: Conventions,
        name: str = "the tokenizer",
        template_file: Path | None = None,
    ) -> None:
        import tokenizers

        self._name, self._template_file = name, template_file
        self.template_name = f"the chat template of {name}"
        if template_file:
            self.template_name = f"the chat template in {template_file}"
        with self._failing("is not a tokenizer.json"):
            self._library = library = tokenizers.Tokenizer.from_str(source)
        dropout = getattr(library.model, "dropout", None)
        unwanted = library.truncation or library.padding or dropout
        library.no_truncation()
        library.no_padding()
        if dropout:
            library.model.dropout = None
        new = [text for text in conventions.specials.values() if library.token_to_id(text) is None]
        library.add_special_tokens(new)
        self._added = {number: token.content for number, token in library.get_added_tokens_decoder().items()}
        self.added = tuple(sorted(self._added))
        usual = [text for text in _USUAL_ENDS if text in self._added.values()]
        if usual:
            conventions = replace(conventions, specials={"eos_token": usual[0]} | conventions.specials)
        self.conventions = conventions
        self.vocab_size = max(library.get_vocab().values(), default=-1) + 1
        if not 0 < self.vocab_size <= MOST_IDS:
            raise InputError(f"{name} has {self.vocab_size:,} ids, and gpudrop takes 1 to {MOST_IDS:,}")
        # A source that needs no change is kept as it is, so that its hash outlasts the library's way of writing it.
        self._source = source
        if unwanted or new:
            self._source = library.to_str()
        self._byte_level = "ByteLevel" in f"{library.pre_tokenizer} {library.decoder}"

        plain = (n for n in range(self.vocab_size) if n not in self._added and library.decode([n]).strip())
        self._anchor = next(plain, 0)  # any token that is text by itself

        # The post-processor is asked once what it puts first, and then dropped, as it also moves offsets.
        with self._failing("cannot encode text"):
            probe = library.encode(library.decode([self._anchor]))
        if probe.special_tokens_mask[:1] == [1]:
            self.opening = (probe.ids[0],)
        library.post_processor = None

    @classmethod
    def read(cls, path: Path, conventions: Conventions, template_file: Path | None = None) -> JsonTokenizer:
        return cls(read_whole(path), conventions, str(path), template_file)

    @property
    def description(self) -> Description:
        return Description(kind="json", identity=identity(self._source), conventions=self.conventions)

    @property
    def added_texts(self) -> tuple[str, ...]:
        return tuple(self._added.values())

    def encode_pieces(self, pieces: Sequence[Piece]) -> list[HostArray]:
        encoded = self._ids([LEAD + piece.text if piece.continues else piece.text for piece in pieces])
        continuing = [index for index, piece in enumerate(pieces) if piece.continues]
        if continuing:
            [lead] = self._ids([LEAD])
            for index in continuing:
                if encoded[index][: len(lead)] == lead:
                    del encoded[index][: len(lead)]
                else:
                    [encoded[index]] = self._ids([pieces[index].text])
        return [np.array(ids, np.uint32) for ids in encoded]

    def encode_with_ends(self, texts: Sequence[str]) -> list[tuple[HostArray, HostArray]]:
        with self._failing("cannot encode the text"):
            encodings = self._library.encode_batch(texts)
        return [
            (np.array(one.ids, np.uint32), np.array([end for _, end in one.offsets], int))
            for one in encodings
        ]

    def spelling(self, token: int) -> bytes:
        if token in self._added:
            return str(self._added[token]).encode()
        name = self._library.id_to_token(token) or ""
        if self._byte_level and all(character in BYTES for character in name):
            return bytes(BYTES[character] for character in name)
        raw = _RAW_BYTE.fullmatch(name)
        if raw:
            return bytes.fromhex(raw[1])
        # Only after another token does a decoder show whether this one begins with a space.
        alone, both = (self._library.decode(ids) for ids in ([self._anchor], [self._anchor, token]))
        return str(both[len(alone) :]).encode()

    def special(self, role: str) -> int | None:
        text = self.conventions.specials.get(role)
        return None if text is None else self._library.token_to_id(text)

    def as_json(self) -> str:
        return self._source

    def following(self, conventions: Conventions) -> Tokenizer:
        return JsonTokenizer(self._source, conventions, self._name, self._template_file)

    def _ids(self, texts: list[str]) -> list[list[int]]:
        with self._failing("cannot encode the text"):
            return [encoding.ids for encoding in self._library.encode_batch_fast(texts)]

    @contextmanager
    def _failing(self, failure: str) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            # The library raises plain `Exception`, and for some damaged files a panic, which is not even that.
            if type(error) is not Exception and type(error).__name__ != "PanicException":
                raise
            raise InputError(f"{self._name} {failure}: {error}") from None


def identity(source: str) -> str:
    return hashlib.sha256(source.encode()).hexdigest()[:32]


def suited(tokenizer: Tokenizer, files: Sequence[DataFile]) -> Tokenizer:
    """Records need an end token, and chats a template."""
    needed = tokenizer.conventions
    if tokenizer.end is None and any(file.has_records for file in files):
        needed = replace(needed, specials=needed.specials | {"eos_token": END})
    if needed.template is None and any(map(_has_chats, files)):
        needed = replace(needed, template=PLAIN)
    if needed == tokenizer.conventions:
        return tokenizer
    return tokenizer.following(needed)


def templated(tokenizer: Tokenizer, file: object, options: object) -> Tokenizer:
    """Under `--chat-template`, which takes the place of all its own, and `--template-option`."""
    wanted, name = tokenizer.conventions, tokenizer.template_name
    if file is not None:
        path = Path(checks.path("--chat-template", file))
        wanted = replace(wanted, template=read_whole(path), named_templates={})
        name = f"the chat template in {path}"
        if "messages" not in wanted.templates[DEFAULT] or path.suffix == ".json":
            raise InputError(
                f"--chat-template takes a Jinja file that uses `messages`, and {path} is not one"
            )
    if options is not None:
        given = checks.template_options(options)
        names = set(re.findall(r"\w+", " ".join(wanted.templates.values())))
        for option in given:
            if option not in names:
                raise InputError(f"{name} has no option {option!r}; check its spelling, or leave it out")
        wanted = replace(wanted, template_options=wanted.template_options | given)
    if wanted == tokenizer.conventions:
        return tokenizer
    changed = tokenizer.following(wanted)
    changed.template_name = name
    return changed


def train_bpe(files: Sequence[DataFile], size: int, progress: Progress) -> Tokenizer:
    sample = _even_sample(piece.text for text in _texts(files, progress) for piece in split_text(text))
    texts = (part for text in sample for part in text.split(END))
    return JsonTokenizer(trained_json(texts, size, [END]), Conventions())


def for_ids(files: Sequence[DataFile], least: int, progress: Progress) -> Tokenizer:
    """No tokenizer, but a vocabulary that holds every id of some token files."""
    pieces = (
        ids for file, seen in through(files, progress) for ids, _ in read_ids(file.path, MOST_IDS, seen)
    )
    return NoTokenizer(max(least, max(int(ids.max()) + 1 for ids in pieces)))


def _has_chats(file: DataFile) -> bool:
    return file.has_answers and any(isinstance(record, Chat) for record in _contents(file))


def _contents(file: DataFile, seen: Seen = unseen) -> Iterator[Content]:
    for _, record in file.records(seen):
        if isinstance(record, Pair):
            yield from record
        else:
            yield record


def _texts(files: Sequence[DataFile], progress: Progress) -> Iterator[Iterable[str]]:
    for file, seen in through(files, progress):
        if file.form == Form.TOKENS:
            raise InputError(f"{file.path} is already tokens; give --tokenizer the one that made it")
        if not file.has_records:
            yield file.text(seen)
            continue
        for record in _contents(file, seen):
            if isinstance(record, str):
                yield [record]
            elif isinstance(record, Completion):
                yield record
            else:
                yield (f"{message['role']}:\n{message.get('content', '')}\n" for message in record.messages)


def _even_sample(texts: Iterable[str]) -> list[str]:
    """Every text, or every second, or every fourth: as many as fit, in one pass."""
    kept, size, stride = [], 0, 1
    for index, text in enumerate(texts):
        if index % stride == 0:
            kept.append(text)
            size += len(text)
        if size > SAMPLE_CHARACTERS:
            kept, stride = kept[::2], stride * 2
            size = sum(map(len, kept))
    return kept
