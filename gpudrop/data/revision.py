"""The revision of the rules by which files become tokens. A run records the one that it began under."""

from gpudrop.data.read import formats
from gpudrop.data.read.files import DataFile
from gpudrop.data.read.records import Completion
from gpudrop.data.tokenize.tokenizer import Tokenizer

# Raise it with any change to the tokens of a file that was read before, and say below which files that can touch.
READING = 2


def may_read_otherwise(file: DataFile, tokenizer: Tokenizer, since: int) -> bool:
    """Whether a file can have given other tokens under an earlier revision, without having changed itself.

    Revision 1 took tables and misnamed records for text, doubled first and end tokens, and misread some chats.
    """
    if since >= READING:
        return False
    tokens = [text for text in (tokenizer.opening_text, *tokenizer.stop_texts) if text]
    if not file.has_records:
        return formats.suffix(file.path) not in formats.TOKENS and next(file.text()).startswith(tuple(tokens))
    if formats.suffix(file.path) not in (*formats.JSON, *formats.COLUMNAR) or ".txt" in file.path.suffixes:
        return True
    return any(
        not isinstance(record, str | Completion) or any(token in "".join(record) for token in tokens)
        for _, record in file.records()
    )
