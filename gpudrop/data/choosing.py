"""A tokenizer to suit some data: trained on it, or given the end token and the template that it needs."""

from collections.abc import Iterable, Iterator, Sequence

from msgspec.structs import replace

from gpudrop.base.errors import InputError
from gpudrop.data import bytelevel
from gpudrop.data.chat import PLAIN
from gpudrop.data.cutting import cut
from gpudrop.data.files import DataFile
from gpudrop.data.layouts import Form
from gpudrop.data.progress import Progress, through
from gpudrop.data.records import Completion
from gpudrop.data.templates.chats import Chat
from gpudrop.data.tokenfiles import read_ids
from gpudrop.data.tokenizer import END, Conventions, NoTokenizer, Tokenizer
from gpudrop.data.vocabulary import MOST_IDS, JsonTokenizer

SAMPLE_CHARACTERS = 2**24


def suited(tokenizer: Tokenizer, files: Sequence[DataFile]) -> Tokenizer:
    """Records need an end token, and chats a template."""
    needed = tokenizer.conventions
    if tokenizer.end is None and any(file.has_records for file in files):
        needed = replace(needed, specials=needed.specials | {"eos_token": END})
    if needed.template is None and any(map(_has_chats, files)):
        needed = replace(needed, template=PLAIN)
    return tokenizer if needed == tokenizer.conventions else tokenizer.following(needed)


def train_bpe(files: Sequence[DataFile], size: int, progress: Progress) -> Tokenizer:
    sample = _even_sample(piece.text for text in _texts(files, progress) for piece in cut(text))
    texts = (part for text in sample for part in text.split(END))
    return JsonTokenizer(bytelevel.trained(texts, size, [END]), Conventions())


def for_ids(files: Sequence[DataFile], least: int, progress: Progress) -> Tokenizer:
    """No tokenizer, but a vocabulary that holds every id of some token files."""
    pieces = (
        ids for file, seen in through(files, progress) for ids, _ in read_ids(file.path, MOST_IDS, seen)
    )
    return NoTokenizer(max(least, max(int(ids.max()) + 1 for ids in pieces)))


def _has_chats(file: DataFile) -> bool:
    """A prompt may be a list of messages."""
    return file.has_answers and isinstance(next(file.records())[1], Chat)


def _texts(files: Sequence[DataFile], progress: Progress) -> Iterator[Iterable[str]]:
    for file, seen in through(files, progress):
        if file.form == Form.TOKENS:
            raise InputError(f"{file.path} is already tokens; give --tokenizer the one that made it")
        if not file.has_records:
            yield file.text(seen)
            continue
        for _, record in file.records(seen):
            if isinstance(record, str | Completion):
                yield [record] if isinstance(record, str) else record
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
