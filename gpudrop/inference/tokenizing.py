"""A model's tokenizer and chat template, for users' own data, objectives and rewards."""

import os
from collections.abc import Iterable, Sequence

from gpudrop.autograd.tokens import as_ids, check_ids
from gpudrop.base import checks
from gpudrop.base.checks import AnyPath, TemplateOptions
from gpudrop.base.errors import InputError
from gpudrop.checkpoints.models import open_tokenizer
from gpudrop.data.chat.messages import Message
from gpudrop.data.read.turns import as_list, read_messages
from gpudrop.data.tokenize.template import ChatTemplate
from gpudrop.data.tokenize.vocabulary import templated


class Tokenizer:
    """That of a run, a model's folder or a Hub id; or a `tokenizer.json`, or "bytes". It reads no weights.

    `opening` are the ids that begin a plain text, `stops` those that end an answer, and `template` is the Jinja.
    """

    def __init__(
        self,
        model: AnyPath,
        *,
        chat_template: AnyPath | None = None,
        template_option: TemplateOptions | None = None,
    ) -> None:
        self._name = os.fspath(checks.path("the model", model))
        self._own = own = templated(open_tokenizer(self._name), chat_template, template_option)
        self.vocab_size, self.opening, self.stops = own.vocab_size, own.opening, own.stops
        self.template = own.conventions.template

    def encode(self, text: str) -> list[int]:
        """With no token added."""
        checks.instance("the text", text, str)
        return [int(token) for token in self._own.encode(text)]

    def decode(self, ids: Iterable[int]) -> str:
        checked = as_ids("ids", list(ids)).reshape(-1)
        check_ids("ids", checked, self.vocab_size)
        return "".join(self._own.decode(checked.tolist()))

    def render(self, messages: Sequence[Message], *, for_answer: bool = False) -> str:
        """A chat as text. `for_answer` adds what comes before the assistant's next words."""
        return ChatTemplate(self._own).render(self._chat(messages), for_answer=for_answer)

    def prompt(self, messages: Sequence[Message]) -> list[int]:
        """The ids after which the assistant speaks. No message's words become a special token."""
        return [int(token) for token in ChatTemplate(self._own).prompt(self._chat(messages))]

    def _chat(self, messages: Sequence[Message]) -> list[Message]:
        if self.template is None:
            raise InputError(f"{self._name} has no chat template; give one as `chat_template`")
        return list(read_messages(as_list(messages, "messages"), ()))
