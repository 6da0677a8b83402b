"""Talking to a stored model."""

import logging
from collections.abc import Iterator
from contextlib import suppress
from functools import partial

from gpudrop.backend.dtypes import HostArray
from gpudrop.backend.offload.parts import GivenOffload
from gpudrop.base import checks
from gpudrop.base.checks import AnyPath, TemplateOptions
from gpudrop.base.errors import InputError
from gpudrop.base.rng import check_word
from gpudrop.base.shell import code_flags, command_line
from gpudrop.checkpoints.models import open_model
from gpudrop.data.chat.sandbox import STAND_IN
from gpudrop.data.read.text import check_characters
from gpudrop.data.tokenize.template import ChatError, ChatTemplate, end_of_turn
from gpudrop.data.tokenize.tokenizer import Tokenizer
from gpudrop.data.tokenize.vocabulary import templated
from gpudrop.flags import DEFAULT_ANSWER_TOKENS
from gpudrop.inference.loading import decoder_for, generating
from gpudrop.inference.sampling import until
from gpudrop.model.cache import common_length
from gpudrop.model.code import GivenCode
from gpudrop.model.decoder import Decoder
from gpudrop.model.decoding import Sampling
from gpudrop.model.generation import Prompt, Stream, TextGenerator

_FIRST_CAPACITY = 2048
_AT_ONCE = 256  # tokens of a long message, which bounds the scratch memory

_log = logging.getLogger(__name__)


class Conversation:
    """Make one with `gpudrop.chat`. Its `messages` may be edited between turns.

    Each turn renders them all, and computes from the first token that the cache does not already hold.
    """

    def __init__(
        self,
        model: Decoder,
        tokenizer: Tokenizer,
        system: str | None,
        sampling: Sampling,
        seed: int,
        max_tokens: int,
    ) -> None:
        self.messages: list[dict[str, str]] = []
        if system:
            self.messages.append({"role": "system", "content": system})
        self._tokenizer, self._max_tokens, self._turns = tokenizer, max_tokens, 0
        self._template, self._end = ChatTemplate(tokenizer), end_of_turn(tokenizer)
        self._context = model.config.context
        make = partial(
            TextGenerator,
            model.network,
            sampling,
            lambda ids: ids[-1] in tokenizer.stops,
            at_once=_AT_ONCE,
            recalls=True,
        )
        self._stream = Stream(make, _FIRST_CAPACITY, self._context, seed)
        self._goes_back = all(kept.each_token and not kept.window for kept in model.network.kept or ())

    def say(self, text: str) -> Iterator[str]:
        """The answer, in pieces as it is made. As much of it as is read stays in the `messages`."""
        question = {"role": "user", "content": _text("a message", text)}
        kept, ids = self._fitted([*self.messages, question])
        answer = {"role": "assistant", "content": ""}
        prompt = Prompt(ids, self._max_tokens, self._turns, stable=self._stable(kept, ids))
        self.messages[:], self._turns = [*kept, answer], self._turns + 1

        def pieces() -> Iterator[str]:
            for piece in until(self._end, self._tokenizer.decode(self._stream.after(prompt))):
                answer["content"] += piece
                yield piece

        return pieces()

    def clear(self) -> None:
        """Forget all but the system message."""
        self.messages[:] = [message for message in self.messages[:1] if message["role"] == "system"]

    def _fitted(self, messages: list[dict[str, str]]) -> tuple[list[dict[str, str]], HostArray]:
        """The oldest turns make room for an answer: half of them at once, so that the cache is seldom filled anew."""
        room, count = self._context - min(self._max_tokens, self._context // 4), len(messages)
        while True:
            ids = self._template.prompt(messages)
            questions = [index for index, message in enumerate(messages) if message["role"] == "user"]
            if len(ids) <= room or len(questions) == 1:
                break
            messages = messages[: questions[0]] + messages[questions[len(questions) // 2] :]
        if not len(ids):
            raise InputError(f"{self._tokenizer.template_name} writes nothing for this conversation")
        if len(ids) > self._context:
            _log.warning(
                "the message has %d tokens, and the model sees only the last %d", len(ids), self._context
            )
        elif len(messages) < count:
            _log.warning("the context of %d tokens is full, so the oldest turns are forgotten", self._context)
        return messages, ids[-self._context :]

    def _stable(self, messages: list[dict[str, str]], ids: HostArray) -> int:
        """How many of a prompt's ids the template will keep at the next turn. States are saved there, if need be."""
        later = [{"role": role, "content": STAND_IN} for role in ("assistant", "user")]
        if not self._goes_back:
            with suppress(ChatError):  # the next turn says so
                return common_length(ids, self._template.prompt([*messages, *later]))
        return 0


def chat(
    model: AnyPath,
    *,
    system: str | None = None,
    chat_template: AnyPath | None = None,
    template_option: TemplateOptions | None = None,
    max_tokens: int = DEFAULT_ANSWER_TOKENS,
    temperature: float | None = None,
    top_k: int | None = None,
    top_p: float | None = None,
    min_p: float | None = None,
    repetition_penalty: float | None = None,
    seed: int = 0,
    device: str = "auto",
    dtype: str | None = None,
    code: GivenCode | None = None,
    base: AnyPath | None = None,
    quantize: str | None = None,
    offload: GivenOffload = "auto",
    host_memory: str | int | None = None,
) -> Conversation:
    """A conversation with a model, by its chat template. `max_tokens` is the most of one answer.

    A setting for sampling that is None is the model's own, if it has one.
    """
    most = checks.whole("max_tokens", max_tokens)
    if system is not None:
        _text("the system message", system)
    stored = open_model(model, base)
    architecture = stored.architecture(code, quantize)
    tokenizer = templated(stored.tokenizer(), chat_template, template_option)
    sampling = (tokenizer.conventions.sampling or Sampling()).under(
        temperature=temperature, top_k=top_k, top_p=top_p, min_p=min_p, repetition_penalty=repetition_penalty
    )
    check_word("seed", seed)
    if tokenizer.conventions.template is None:
        tokenizer.encode("?")  # a model with no tokenizer is told so, as neither way below would work
        plain = command_line("sample", model, *code_flags(code))
        raise InputError(
            f"{stored.address} has no chat template; give one with --chat-template, train it on `messages`, "
            f"or have it go on with a text by `{plain}`"
        )
    if system:
        opening = [{"role": "system", "content": STAND_IN}, {"role": "user", "content": "?"}]
        if STAND_IN not in ChatTemplate(tokenizer).render(opening, for_answer=True):
            raise InputError(
                f"{tokenizer.template_name} drops the system message; "
                "give a template that does not with --chat-template FILE, or leave --system out"
            )
    architecture = architecture.for_inference(stored.full_context)
    use = generating(sampling, _FIRST_CAPACITY, _FIRST_CAPACITY, rows=1, at_once=_AT_ONCE, recalls=True)
    decoder = decoder_for(use, stored, architecture, device, dtype, offload, host_memory)
    return Conversation(decoder, tokenizer, system, sampling, seed, most)


def _text(name: str, given: object) -> str:
    if not isinstance(given, str):
        raise InputError(f"{name} must be text, not a {type(given).__name__}")
    return check_characters(given)
