"""Records as prompts for a model to answer, each without the last answer that it came with."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from gpudrop.backend.dtypes import HostArray
from gpudrop.base.errors import InputError
from gpudrop.data.chat.messages import Chat
from gpudrop.data.read.files import DataFile
from gpudrop.data.read.records import ASKING, Completion, Form, Record
from gpudrop.data.read.turns import as_object, is_message, one_or_more, said, unpacked
from gpudrop.data.tokenize.template import ChatError, ChatTemplate
from gpudrop.data.tokenize.tokenizer import Tokenizer


@dataclass(frozen=True)
class Question:
    """`shown` is its prompt as a reward function gets it: messages if the record has those, and else a text."""

    file: DataFile
    line: int
    record: dict[str, Any]
    shown: str | list[Any]
    answer: str | None  # its own
    ids: HostArray

    @property
    def place(self) -> str:
        return f"{self.file}, {self.file.place(self.line)}"


def read_questions(files: Sequence[DataFile], tokenizer: Tokenizer) -> list[Question]:
    """The files were found for the objective `ASKING`. Each line of a plain text is a record's `prompt`."""
    questions = []
    for file in files:
        found = [(line, record, *_parted(file, line, record, tokenizer)) for line, record in _records(file)]
        chats = [(line, prompt) for line, _, prompt, *_ in found if isinstance(prompt, Chat)]
        try:
            of_chats = ChatTemplate(tokenizer).prompts(chats)
        except ChatError as error:
            raise file.refusal(error.line, error) from None
        encoded = iter(of_chats)
        for line, record, prompt, shown, answer in found:
            ids = next(encoded) if isinstance(prompt, Chat) else opened(tokenizer, prompt)
            if not len(ids):
                raise file.refusal(line, "its prompt has no tokens")
            questions.append(Question(file, line, record, shown, answer, ids))
    return questions


def opened(tokenizer: Tokenizer, text: str) -> HostArray:
    """The ids of a document that begins with this text."""
    return np.append(
        np.array(tokenizer.opening, int), tokenizer.encode(text.removeprefix(tokenizer.opening_text))
    )


def _records(file: DataFile) -> Iterator[tuple[int, Any]]:
    if file.form == Form.TOKENS:
        raise InputError(f"{file} holds token ids, and no prompts")
    if file.header is not None:  # a reward takes a column by its name, and a last delimiter makes none
        rows = ((line, as_object(row, "a row").items()) for line, row in file.values(lambda name: True))
        return ((line, {name.strip(): cell for name, cell in row if name or cell}) for line, row in rows)
    if file.has_records:
        return file.values(lambda name: True)
    lines = enumerate("".join(file.text()).split("\n"), 1)
    return ((number, {"prompt": line.removesuffix("\r")}) for number, line in lines if line.strip())


def _parted(
    file: DataFile, line: int, stored: object, tokenizer: Tokenizer
) -> tuple[str | Chat, str | list[Any], str | None]:
    """The prompt for the model, the same to show, and the record's own answer."""
    try:
        record = Record(stored, file.fields._replace(objective=ASKING))
        content, answer = record.content(), None
        if isinstance(content, Completion):
            content, answer = content
        elif isinstance(content, Chat):
            content, answer = _without_answer(content)
        if record.has_rival_answers:
            answer = None
        if not (content.messages if isinstance(content, Chat) else content):
            raise InputError("the record has no prompt")
    except InputError as error:
        raise file.refusal(line, error) from None
    if isinstance(content, str):
        if record.layout.form == Form.PAIRS and tokenizer.conventions.template is not None:
            return Chat([said("user", content)]), content, answer or None
        return content, content, answer or None
    prompt = as_object(stored, "a record")[record.layout.fields[0]]
    if any(is_message(unpacked(one)) for one in one_or_more(prompt)):
        return content, content.messages, answer or None
    return content, content.messages[-1]["content"], answer or None


def _without_answer(chat: Chat) -> tuple[Chat, str | None]:
    """All the assistant's last messages go, as one that works the answer out may come before one that names it."""
    messages, answers = list(chat.messages), []
    while messages and messages[-1]["role"] == "assistant":
        answers.append(messages.pop().get("content"))
    return Chat(messages, chat.tools, options=chat.options), next(iter(answers), None)
