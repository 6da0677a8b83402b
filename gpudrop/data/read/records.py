"""What a record holds: a text, a prompt and its completion, a chat, or a pair of a chosen and a rejected one.

Each record is read by itself, by the names of its fields. A field whose role is known reaches the model, or the record
is refused with the flag that settles it. Any other field is passed over.
"""

import re
from collections.abc import Collection, Iterable, Sequence
from enum import StrEnum
from functools import lru_cache
from typing import Any, NamedTuple

from gpudrop.base import shell
from gpudrop.base.errors import InputError
from gpudrop.data.chat.messages import REASONING, Chat, Message
from gpudrop.data.read import turns
from gpudrop.data.read.turns import KINDS, MEDIA, SYSTEMS, as_object, as_text, said, unpacked

# The usual names of each part, in the order in which they are looked for.
_CHATS = ("messages", "conversations", "conversation")
_QUESTIONS = ("prompt", "question", "query", "problem")
_PROMPTS = (*_QUESTIONS, "instruction", "input")
_ANSWERS = ("completion", "output", "response", "answer", "solution", "chosen")
_REJECTED = ("rejected", "rejected_response")
_TOOLS = ("tools", "functions")
_LABELS = ("label", "kto_tag")
_OPTIONS = "chat_template_kwargs"
_MEDIA = frozenset(name for name, kind in KINDS.items() if kind in MEDIA)
# A prompt that has any of these beside it is a user's turn, as only a chat has a place for them.
_BESIDE = (*SYSTEMS, *REASONING, "instruction", "input", "context", "history", "tools")
_CONTENTS = frozenset(("text", *_CHATS, *_PROMPTS, *_ANSWERS))
_KNOWN = frozenset((*_CONTENTS, *_BESIDE, *_TOOLS, *_LABELS, *_MEDIA, _OPTIONS, *_REJECTED))
ANSWERING = (*_CHATS, *_ANSWERS)  # a record that has none of these is a text
ASKING = "grpo"  # the objective for which a model gives the answers, so that a record needs only its prompt

MOST_MESSAGES = 1024
EMPTY_ANSWER = "have an empty answer, which is not learned"
_EMPTY_PROMPT = "have an empty prompt, and are not learned"
_LABELLED_BAD = "are labelled false, and are not learned"
_SHORT = 8  # characters of a prompt, with which an answer may begin by chance
_ID_NAME = re.compile(r"(.*[\W_])?(id|uid|uuid|hash)")
_FIGURE = re.compile(
    r"true|false|[-+#$€£]?([a-z_-]*\d[\w.,:/-]*)?( [\d:]+| ?[%€])?", re.ASCII
)  # or a date, or an id
_OFF, _ON = ("0", "0.0", "false"), ("1", "1.0", "true")


class Form(StrEnum):
    """What a file holds. All but the first two are records."""

    TEXT = "text"
    TOKENS = "tokens"
    DOCUMENTS = "documents"
    COMPLETIONS = "completions"  # the answer goes straight on from its prompt
    INSTRUCTIONS = "instructions"  # the prompt is a user's turn
    PAIRS = "pairs"  # instructions if the tokenizer has a chat template, and else completions
    CHATS = "chats"


class Fields(NamedTuple):
    """What a person says of the records: the fields that they name, what to `ignore`, and their `objective`.

    The data of a run that began under other rules is `settled`: it is read as well as may be, and no flag is asked for.
    """

    text: str | None = None
    prompt: str | None = None
    completion: str | None = None
    ignore: tuple[str, ...] = ()
    objective: str | None = None
    settled: bool = False

    @property
    def named(self) -> dict[str, str]:
        parts = {"text": self.text, "prompt": self.prompt, "completion": self.completion}
        return {part: name for part, name in parts.items() if name}

    def unnamed(self) -> "Fields":
        return self._replace(text=None, prompt=None, completion=None)

    def may_use(self, name: str) -> bool:
        name = _folded(name)
        if turns.is_ignored(name, self.ignore) or (self.text and name != _folded(self.text)):
            return False
        return name in _KNOWN or name in map(_folded, self.named.values())


class Layout(NamedTuple):
    """A form, and the `fields` that hold it. If it `has_pairs`, each record is read as two of that form."""

    form: Form
    fields: tuple[str, ...] = ()
    has_pairs: bool = False

    def __str__(self) -> str:
        if not self.fields:
            return str(self.form)
        kind = str(self.form)
        if self.form == Form.PAIRS and not self.has_pairs:  # the manual keeps that word for DPO
            kind = "prompts and answers" if len(self.fields) > 1 else "prompts"
        return f"{kind} in {' and '.join(map(repr, self.fields))}"


class Completion(NamedTuple):
    prompt: str
    completion: str

    def as_chat(self) -> Chat:
        chat = Chat([said("user", self.prompt), said("assistant", self.completion)])
        if not self.prompt.strip():
            return chat._replace(notes=(_EMPTY_PROMPT,))
        if self.completion.strip():
            return chat._replace(answers=(1,))
        return chat._replace(notes=(EMPTY_ANSWER,))


Content = str | Completion | Chat


class Pair(NamedTuple):
    chosen: Completion | Chat
    rejected: Completion | Chat


def has_layout(names: Collection[str], asked: Fields) -> bool:
    """Whether records with these fields can be read. A name may have capitals, and spaces round it."""
    found = set(map(_folded, names))
    if not found.issuperset(map(_folded, asked.named.values())):
        return False
    has_prompt = asked.prompt or found.intersection((*_PROMPTS, *_CHATS, "text", "rejected"))
    has_answer = asked.completion or found.intersection(_ANSWERS) or asked.objective == ASKING
    if asked.text or (has_prompt and has_answer):
        return True
    return not asked.named and not found.isdisjoint((*_CHATS, "text"))


def unknown(names: Collection[str], asked: Fields) -> InputError:
    """The refusal of fields that have no layout."""
    found = set(map(_folded, names))
    for name in asked.named.values():
        if _folded(name) not in found:
            return turns.missing(name, names)
    if asked.objective == ASKING:
        return InputError(f"{turns.missing('prompt', names)}; name the prompt's field with --prompt-field")
    has_prompt = asked.prompt or (not asked.completion and found.intersection(_PROMPTS))
    if has_prompt or asked.completion or found.intersection(_ANSWERS):
        part = "completion" if has_prompt else "prompt"
        return InputError(
            f"{turns.missing(part, names)}; name it with --{part}-field, or a field of plain text with --text-field"
        )
    return InputError(
        f"gpudrop cannot tell which field is which ({turns.listed(names)}); name the prompt and its answer "
        "with --prompt-field and --completion-field, or a field of plain text with --text-field"
    )


class Record:
    """An `InputError` says what is wrong with it, and the caller adds where it is."""

    def __init__(self, stored: object, asked: Fields) -> None:
        self._stored, self._asked = as_object(stored, "a record"), asked
        self._names: dict[str, str] = {}  # as they are spelt, and with those that are null
        self._values: dict[str, Any] = {}
        for spelt, name in _in_use(tuple(self._stored), asked):
            value = self._stored[spelt]
            if value is None or value != value:  # pandas writes a gap as NaN
                self._names.setdefault(name, spelt)
            else:
                self._names[name], self._values[name] = spelt, value
        self._filled = {name for name, value in self._values.items() if value not in ("", [], {})}
        for name in self._filled.intersection(_QUESTIONS[1:]):
            if str(self._values[name]).isspace():
                self._filled.remove(name)
        self._form, self._prompt, self._answer = self._find()

    @property
    def layout(self) -> Layout:
        names = [self._prompt, self._answer]
        if self._is_compared and self._answer == "chosen":
            names.append("rejected")
        return Layout(self._form, tuple(self._names[name] for name in names if name), len(names) > 2)

    @property
    def lacks_chosen(self) -> bool:
        return "rejected" in self._values and "chosen" not in self._filled

    @property
    def has_rival_answers(self) -> bool:
        if self._asked.completion or self._is_pair or not self._answer:
            return False
        return bool(self._rival(self._answer, _ANSWERS))

    @property
    def may_be_whole(self) -> bool:
        """Whether its answer begins with its prompt, and only a person can say if a model is to repeat that."""
        asked = self._asked
        if asked.completion or asked.settled or asked.objective == ASKING or self._has_whole_texts:
            return False
        return not self._is_pair and self._repeats(self._answer)

    @property
    def shares_its_prompt(self) -> bool:
        """Whether it is two texts, and their prompt is taken to be what they have in common."""
        return not self._prompt and self._answer == "chosen" and not self._turns("chosen", "assistant")

    def unread_texts(self) -> list[str]:
        """The fields beside a pair that may be its prompt. Ids, numbers and dates are not."""
        found = []
        for spelt in self._given():
            name, value = _folded(spelt), self._stored[spelt]
            if name in ("chosen", "rejected", *_LABELS) or _ID_NAME.fullmatch(name):
                continue
            is_text = isinstance(value, str) and not _FIGURE.fullmatch(_folded(value))
            if is_text or (isinstance(value, list) and any(map(turns.is_message, value))):
                found.append(spelt)
        return found

    def pair(self) -> Pair | None:
        """The rejected answer is read as the chosen one would be in its place. None if either is not there to learn."""
        if "rejected" not in self._filled:
            return None
        chosen, rejected = self._names["chosen"], self._names["rejected"]
        swapped = {**self._stored, chosen: self._stored[rejected], rejected: self._stored[chosen]}
        first, second = self.content(), Record(swapped, self._asked).content()
        if isinstance(first, str) or isinstance(second, str):
            return None
        if type(first) is not type(second):
            raise InputError(f"{chosen!r} and {rejected!r} must both be texts, or both be messages")
        return Pair(first, second)

    def content(self) -> Content:
        """Of a pair, the chosen one."""
        if self._form == Form.DOCUMENTS:
            return self._document()
        self._check_media()
        self._check_rejected()
        if self._form == Form.CHATS:
            found: Content = self._conversation()
        else:
            found = self._exchange()
        if isinstance(found, Chat) and not found.messages:
            return ""
        return found

    # Which fields hold what.

    def _find(self) -> tuple[Form, str, str]:
        """A text or a chat is in the place of the prompt. An empty field counts only if no other will do."""
        asked = self._asked
        if asked.text:
            return Form.DOCUMENTS, self._named(asked.text), ""
        if self._names.keys() == {"text"} and not (asked.prompt or asked.completion):
            return Form.DOCUMENTS, "text", ""
        prompt, answer = self._first(_PROMPTS), self._first(_ANSWERS)
        if asked.completion:
            answer = self._named(asked.completion)
        elif self._is_pair:
            answer = "chosen"
        if asked.prompt:
            prompt = self._named(asked.prompt)
        elif prompt == answer:
            prompt = self._first(name for name in _PROMPTS if name != answer)
        if not asked.prompt and not (asked.completion and prompt):
            for name in _CHATS:
                if name in self._filled and isinstance(self._unpacked(name), list):
                    return Form.CHATS, name, self._answer_to(name, answer)

        if not answer and (prompt or self._names.keys().isdisjoint((*_PROMPTS, *_CHATS))):
            answer = next((name for name in _ANSWERS if name in self._names), "")
        if answer and not prompt:
            given = (name for name in ("text", *_PROMPTS) if name in self._values and name != answer)
            prompt = next(iter(sorted(given, key=lambda name: name not in self._filled)), "")
        if answer and answer != prompt and (prompt or answer == "chosen"):
            return self._form_of(prompt, answer), prompt, answer

        if prompt and not answer and asked.objective == ASKING:
            return self._form_of(prompt, ""), prompt, ""

        if not asked.named:
            if "text" in self._filled or (self._filled.isdisjoint(_CONTENTS) and "text" in self._names):
                return Form.DOCUMENTS, "text", ""
            if self._filled.isdisjoint(_CONTENTS) and has_layout(self._names, asked):
                return Form.DOCUMENTS, "", ""  # an empty record
            if self._first(_CHATS):
                return Form.CHATS, self._first(_CHATS), ""  # to be refused, as it is no list
        raise unknown(self._given(), asked)

    def _answer_to(self, chat: str, answer: str) -> str:
        """Beside a chat that ends with its own answer, another field only repeats or grades that."""
        if not answer or self._asked.completion or self._is_pair:
            return answer
        if any(map(turns.is_answer, self._values[chat][-1:])):
            return ""
        return answer

    def _form_of(self, prompt: str, answer: str) -> Form:
        is_usual = prompt in (*_PROMPTS, "text") and answer in _ANSWERS
        is_pair = self._is_compared or (self._is_pair and self._asked.objective == ASKING)
        goes_on = prompt == "prompt" and (answer == "completion" or is_pair)  # as trl has them
        if not prompt or (goes_on and self._values.keys().isdisjoint(_BESIDE)):
            return Form.COMPLETIONS
        if is_usual or prompt in (*_QUESTIONS[1:], "instruction"):
            return Form.INSTRUCTIONS
        return Form.PAIRS

    @property
    def _is_pair(self) -> bool:
        return "rejected" in self._values and "chosen" in self._filled and not self._asked.completion

    @property
    def _is_compared(self) -> bool:
        return self._is_pair and self._asked.objective is None and not self._asked.settled

    def _first(self, names: Iterable[str]) -> str:
        for name in names:
            if name in self._filled:
                return name
        return ""

    def _named(self, name: str) -> str:
        if _folded(name) not in self._names:
            raise turns.missing(name, self._given())
        return _folded(name)

    def _given(self) -> list[str]:
        names = (name for name, value in self._stored.items() if value is not None)
        return [name for name in names if not turns.is_ignored(_folded(name), self._asked.ignore)]

    # What they hold.

    def _document(self) -> str:
        value = self._values.get(self._prompt, "")
        if isinstance(value, list | dict) and value:
            raise InputError(
                f"the field {self._names[self._prompt]!r} must be a string, not {turns.type_name(value)}"
            )
        if self._prompt not in self._filled:
            return ""
        text = self._text(self._prompt)
        if len(self._filled) > 1 and not self._asked.text:
            self._check_media()
            for name in (*_PROMPTS, *SYSTEMS, "context"):
                if name in self._filled and not _holds(text, self._text(name)):
                    self._ask(
                        f"the record has {self._names[name]!r} beside its text, and no answer; give "
                        f"--prompt-field {self._quoted(name)} --completion-field {self._quoted('text')} if the text is "
                        f"the answer, or --text-field {self._quoted('text')} to learn it alone"
                    )
        return text

    def _conversation(self) -> Chat:
        """A prompt or a text beside a chat is a copy of it, as in many sets."""
        messages = turns.as_list(self._values[self._prompt], self._names[self._prompt])
        if self._is_compared and any(map(turns.is_answer, messages[-1:])):  # it is the whole chosen chat
            messages = messages[:-1]
        if self._answer:
            chat = self._answered(messages)
        else:
            chat = self._chat([], messages)
        if len(self._filled) > 1:
            self._check_held(chat, ("context", *REASONING))
        return chat

    def _exchange(self) -> Content:
        prompt, answer = self._prompt, self._answer
        if len(self._filled) > 2:
            self._check_rivals()
        if not prompt and not self._turns(answer, "assistant"):
            return self._completion(*self._parted())
        asking = self._turns(prompt, "user")
        if asking:
            chat = self._answered(asking)
            self._check_held(chat, ("context",))
            return chat
        question = self._question()
        is_alone = self._values.keys() & _BESIDE <= {prompt, answer} and question == self._text(prompt)
        if is_alone and self._form != Form.INSTRUCTIONS and not self._turns(answer, "assistant"):
            return self._completion(question, self._own_words())
        if question.strip() or self._asked.settled:
            return self._answered([said("user", question)])
        chat = self._answered([])
        if chat.messages[-2:-1] and not turns.is_answer(chat.messages[-2]):  # such as a system message
            return chat
        if self._asked.objective == ASKING:
            return ""
        return self._answered([said("user", "")])._replace(answers=(), notes=(_EMPTY_PROMPT,))

    @property
    def _has_whole_texts(self) -> bool:
        """A completion goes on from its prompt, and two answers differ after it, so neither would say it again."""
        if self._asked.settled:
            return False
        if self._answer == "chosen" and "rejected" in self._filled:
            return self._repeats("chosen") and self._repeats("rejected")
        return (self._prompt, self._answer) == ("prompt", "completion") and self._repeats("completion")

    def _repeats(self, name: str) -> bool:
        """Whether a text is the prompt and more. "10" is not "1" and more."""
        prompt, text = self._values.get(self._prompt), self._values.get(name)
        if not (
            isinstance(prompt, str) and isinstance(text, str) and prompt.strip() and text.startswith(prompt)
        ):
            return False
        rest = text[len(prompt) :]
        return bool(rest.strip()) and (len(prompt) >= _SHORT or not prompt[-1].isalnum() or rest[0].isspace())

    def _own_words(self, *, as_turn: bool = False) -> str:
        text = self._text(self._answer)
        if not self._has_whole_texts:
            return text
        rest = text.removeprefix(self._text(self._prompt))
        return rest.lstrip() if as_turn else rest

    def _completion(self, prompt: str, completion: str) -> Content:
        if self._is_bad():
            return ""  # to be left out and counted, as an empty text is
        return Completion(prompt, completion)

    def _question(self) -> str:
        """The prompt between its instruction and its inputs. A `text` that is no copy of the whole is one of these."""
        prompt, answer = self._prompt, self._answer
        inputs = ["input", "context"]
        if "text" in self._filled and prompt in _PROMPTS:
            text = self._text("text")
            if not (_holds(text, self._text(prompt)) and _holds(text, self._text(answer))):
                inputs.append("text")
            if "text" in inputs and not (answer or self._asked.prompt) and self._asked.objective == ASKING:
                self._ask(
                    f"the field {self._names['text']!r} may be the answer, or part of the prompt; choose with "
                    f"--completion-field {self._quoted('text')} or --prompt-field {self._quoted(prompt)}"
                )
        names = [prompt, *inputs]
        if prompt != "prompt":
            names.insert(0, "instruction")
        parts = [self._text(name) for name in dict.fromkeys(names) if name in self._filled and name != answer]
        if len(parts) == 1:
            return parts[0]
        return "\n\n".join(filter(str.strip, parts))

    def _parted(self) -> tuple[str, str]:
        """Two texts that have no prompt of their own have it in common, up to a space."""
        if "rejected" not in self._values:
            raise unknown(self._given(), self._asked)
        chosen = self._text(self._answer)
        shared = chosen[: _in_common(chosen, self._text("rejected"))]
        end = len(shared[: max(shared.rfind(" "), shared.rfind("\n"), 0)].rstrip())
        return chosen[:end], chosen[end:]

    def _answered(self, prompt: list[Any]) -> Chat:
        answer = self._turns(self._answer, "assistant") or [said("assistant", self._own_words(as_turn=True))]
        is_whole_chat = self._answer == "chosen" and len(answer) > 1 and not turns.is_answer(answer[0])
        if is_whole_chat:
            rejected = self._turns("rejected", "assistant") or answer[: len(prompt)]
            shared = _in_common(answer[:-1], rejected)
            adds_system = self._is_compared and shared and prompt[1:] == answer[:shared]
            if not adds_system:
                prompt = answer[:shared]
            answer = answer[shared:]
        reasoning = self._first(name for name in REASONING if name not in (self._prompt, self._answer))
        if reasoning:
            last = as_object(unpacked(answer[-1]), "an answer")
            answer = [*answer[:-1], {"reasoning_content": self._text(reasoning)} | last]
        return self._chat(prompt, answer)

    def _chat(self, prompt: list[Any], rest: list[Any]) -> Chat:
        """No message of the `prompt` is learned. Those of an Alpaca `history` are, unless the record is a pair."""
        history, ignore = self._history(), self._asked.ignore
        count = len(history) + len(prompt) + len(rest)
        if count > MOST_MESSAGES:
            raise InputError(f"the record has {count:,} messages, and the most is {MOST_MESSAGES:,}")
        messages: list[Message] = []
        answers, notes = [], []
        for given, learns in ((history, not self._is_pair), (prompt, False), (rest, True)):
            if not given:
                continue
            for message in turns.read_messages(given, ignore, len(messages) + 1):
                is_on = len(message) == 2 or self._is_on(message)
                if learns and is_on and message["role"] == "assistant":
                    if turns.is_empty(message):
                        notes = [EMPTY_ANSWER]
                    else:
                        answers.append(len(messages))
                messages.append(message)
        chat = Chat(messages, answers=tuple(answers), notes=tuple(notes))
        if len(self._filled) == 1:
            return chat
        if self._is_bad():
            chat = chat._replace(answers=(), notes=(_LABELLED_BAD,))
        if _OPTIONS in self._filled:
            chat = chat._replace(options=as_object(self._unpacked(_OPTIONS), f"the field {_OPTIONS!r}"))
        return self._with_system(chat)._replace(tools=self._tools())

    def _with_system(self, chat: Chat) -> Chat:
        """Its words go before those of any system message that the chat has."""
        for name in reversed(SYSTEMS):
            if name not in self._filled or name in (self._prompt, self._answer):
                continue
            *_, system = turns.read_messages([said("system", self._values[name])], self._asked.ignore)
            if not chat.messages or chat.messages[0]["role"] != "system":
                answers = tuple(number + 1 for number in chat.answers)
                chat = chat._replace(messages=[system, *chat.messages], answers=answers)
            elif not _holds(chat.messages[0].get("content", ""), system["content"]):
                words = filter(None, (system["content"], chat.messages[0].get("content")))
                chat.messages[0] = {**chat.messages[0], "content": "\n\n".join(words)}
        return chat

    def _history(self) -> list[Any]:
        if "history" not in self._filled or self._prompt == "history":
            return []
        messages = []
        for one in turns.one_or_more(self._values["history"]):
            if turns.is_message(one):
                messages.append(one)
            elif isinstance(one, list) and len(one) == 2:
                messages += map(said, ("user", "assistant"), one)
            else:
                self._ask(
                    "the field 'history' must be a list of messages, or of pairs of a question and its answer; "
                    "to leave it out, give --ignore history"
                )
        return messages

    def _tools(self) -> list[Any] | None:
        name = self._first(_TOOLS)
        if not name:
            return None
        tools = turns.read_tools(self._values[name])
        if tools is None:
            self._ask(
                f"the field {self._names[name]!r} must be a list of objects; to leave it out, give --ignore tools"
            )
        return tools or None

    def _turns(self, name: str, role: str) -> list[Any] | None:
        """The messages that a field holds, or one of this `role` for its typed parts. None if it is a text."""
        if name not in self._filled:
            return None
        value = self._values[name]
        given = turns.one_or_more(value)
        if isinstance(value, list):
            given = list(map(unpacked, given))
        if any(map(turns.is_message, given)):
            return given
        if isinstance(value, list) and turns.has_parts(value):
            return [said(role, value)]
        return None

    def _text(self, name: str) -> str:
        if name not in self._filled:
            return ""
        return as_text(self._values[name], self._names[name])

    def _unpacked(self, name: str) -> object:
        self._values[name] = unpacked(self._values[name])
        return self._values[name]

    # What only a person can settle.

    def _is_on(self, message: Message) -> bool:
        is_on = True
        for name, value in message.items():
            if name in _MEDIA and value:
                self._ask(turns.unreadable(f"a message's field {name!r}", name))
            elif name in turns.SWITCHES and _folded(str(value)) in _OFF:
                is_on = False
            elif name in turns.SWITCHES and _folded(str(value)) not in _ON and message["role"] == "assistant":
                self._ask(
                    f"an answer's {name!r} is {str(value)[:40]}, and gpudrop takes only 0 or 1; "
                    f"to learn every answer in full, give --ignore {name}"
                )
        return is_on

    def _is_bad(self) -> bool:
        """A set for KTO labels each answer as true or false."""
        name = self._first(name for name in _LABELS if name not in (self._prompt, self._answer))
        label = _folded(str(self._values.get(name)))
        if label not in _OFF or self._asked.objective == ASKING:
            return False
        if label == "false":
            return True
        self._ask(
            f"the field {self._names[name]!r} is 0, which may mark a bad answer or name a class; "
            f"write false for an answer that is not to be learned, or give --ignore {name} to learn all"
        )
        return False

    def _check_media(self) -> None:
        for name in sorted(self._filled & _MEDIA):
            if name not in (self._prompt, self._answer):
                self._ask(turns.unreadable(f"the field {self._names[name]!r}", name))

    def _check_rejected(self) -> None:
        """A rejected answer suggests DPO, which knows a pair only by its usual names."""
        name, asked = self._first(_REJECTED), self._asked
        if name and "chosen" not in self._names and not (asked.objective or asked.completion):
            self._ask(
                f"the record has {self._names[name]!r} and no 'chosen'; for DPO, call the two answers 'chosen' "
                "and 'rejected', or to learn only the better one, give --objective sft"
            )

    def _check_held(self, chat: Chat, names: Iterable[str]) -> None:
        """Messages leave no place for these fields, which may only repeat them."""
        for name in names:
            if name not in self._filled or name in (self._prompt, self._answer):
                continue
            parts = (str(message.get(part)) for message in chat.messages for part in ("content", *REASONING))
            if not _holds(" ".join(parts), self._text(name)):
                self._ask(
                    f"the messages have no place for the field {self._names[name]!r} beside them; "
                    f"put it in one of them, or give --ignore {name}"
                )

    def _check_rivals(self) -> None:
        """Two fields that differ may each be the prompt, or the answer."""
        asked, rivals = self._asked, dict[str, tuple[str, Iterable[str]]]()
        if not asked.prompt and self._prompt != "prompt":
            rivals["prompt"] = self._prompt, _QUESTIONS
        elif not asked.prompt and not (asked.objective == ASKING and self._turns("prompt", "user")):
            rivals["prompt"] = self._prompt, (*_QUESTIONS, "instruction")
        if self.has_rival_answers and asked.objective != ASKING:  # whose rewards get them all
            rivals["completion"] = self._answer, _ANSWERS
        for part, (chosen, others) in rivals.items():
            name = self._rival(chosen, others)
            if name:
                self._ask(
                    f"either {self._names[chosen]!r} or {self._names[name]!r} may be the {part}; choose with "
                    f"--{part}-field {self._quoted(chosen)} or --{part}-field {self._quoted(name)}"
                )

    def _rival(self, chosen: str, others: Iterable[str]) -> str:
        """The first that says something else."""
        for name in others:
            is_other = name in self._filled and name not in (self._prompt, self._answer)
            if is_other and self._text(name).strip() != self._text(chosen).strip():
                return name
        return ""

    def _quoted(self, name: str) -> str:
        return shell.quoted(self._names[name].strip())

    def _ask(self, question: str) -> None:
        if not self._asked.settled:
            raise InputError(question)


@lru_cache(256)
def _in_use(names: tuple[str, ...], asked: Fields) -> list[tuple[str, str]]:
    """Each as it is spelt, and folded. Of those that fold alike, the one that is meant comes last."""
    pairs = [(spelt, _folded(spelt)) for spelt in names if asked.may_use(spelt)]
    return sorted(pairs, key=lambda pair: (pair[0] in asked.named.values(), pair[0] == pair[1]))


def _in_common(one: Sequence[object], other: Sequence[object]) -> int:
    """How far both begin alike."""
    differences = (number for number, (a, b) in enumerate(zip(one, other, strict=False)) if a != b)
    return next(differences, min(len(one), len(other)))


def _holds(whole: str, part: str) -> bool:
    """A copy may be spaced otherwise."""
    return part.strip() in whole or " ".join(part.split()) in " ".join(whole.split())


def _folded(name: str) -> str:
    return name.strip().lower()
