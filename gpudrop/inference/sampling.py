"""Text from a stored model, up to the end of its turn."""

from collections.abc import Iterable, Iterator
from itertools import takewhile
from pathlib import Path

from gpudrop.backend.offload.parts import GivenOffload
from gpudrop.base import checks
from gpudrop.base.checks import AnyPath, TemplateOptions
from gpudrop.base.errors import InputError
from gpudrop.checkpoints.models import open_model
from gpudrop.data.questions import opened
from gpudrop.data.tokenize.template import ChatTemplate, end_of_turn
from gpudrop.data.tokenize.tokenizer import Tokenizer
from gpudrop.data.tokenize.vocabulary import templated
from gpudrop.flags import DEFAULT_SAMPLE_TOKENS
from gpudrop.inference.loading import decoder_for, generating
from gpudrop.model.code import GivenCode
from gpudrop.model.decoding import Sampling


def sample(
    model: AnyPath,
    prompt: str = "",
    *,
    max_tokens: int = DEFAULT_SAMPLE_TOKENS,
    temperature: float | None = None,
    top_k: int | None = None,
    top_p: float | None = None,
    min_p: float | None = None,
    repetition_penalty: float | None = None,
    seed: int = 0,
    chat: bool = False,
    chat_template: AnyPath | None = None,
    template_option: TemplateOptions | None = None,
    device: str = "auto",
    dtype: str | None = None,
    code: GivenCode | None = None,
    base: AnyPath | None = None,
    quantize: str | None = None,
    offload: GivenOffload = "auto",
    host_memory: str | int | None = None,
) -> Iterator[str]:
    """The text that follows a prompt, up to an end token or the end of a turn, in pieces as it is made.

    An empty prompt stands for a new line. With `chat` the prompt is a user's message, and the text the answer.
    A setting for sampling that is None is the model's own, if it has one.
    """
    stored = open_model(model, base)
    if not chat and (chat_template or template_option):
        raise InputError("--chat-template and --template-option go with --chat")
    tokenizer = templated(stored.tokenizer(), chat_template, template_option)
    sampling = (tokenizer.conventions.sampling or Sampling()).under(
        temperature=temperature, top_k=top_k, top_p=top_p, min_p=min_p, repetition_penalty=repetition_penalty
    )
    if chat and tokenizer.conventions.template is None:
        raise InputError(
            f"{Path(model)} has no chat template; leave --chat out, "
            "give one with --chat-template, or train it on `messages`"
        )
    if chat:
        asked = ChatTemplate(tokenizer).prompt([{"role": "user", "content": prompt}])
    else:
        asked = opened(tokenizer, prompt.removeprefix(tokenizer.opening_text) or "\n")
    architecture = stored.architecture(code, quantize).for_inference(stored.full_context)
    length, at_once = len(asked) + checks.whole("max_tokens", max_tokens, least=0), max(len(asked), 1)
    if length > architecture.config.context:  # when it is full, the model takes its later half at once
        at_once = max(at_once, architecture.config.context // 2)
    use = generating(sampling, at_once, max(length, 1), rows=1)
    ids = decoder_for(use, stored, architecture, device, dtype, offload, host_memory).generate(
        asked, max_tokens=max_tokens, seed=seed, stop=tokenizer.stops, **sampling.given
    )
    return until(end_of_turn(tokenizer), tokenizer.decode(ids))


class Turns:
    """Where a model's answer ends: at an end token, or at the tag with which its template closes a turn."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer, self._tag = tokenizer, end_of_turn(tokenizer)

    def is_over(self, ids: list[int]) -> bool:
        """With the last of these ids."""
        if ids[-1] in self._tokenizer.stops:
            return True
        if self._tag is None:
            return False
        tag = self._tag.encode()
        return tag in b"".join(map(self._tokenizer.spelling, ids[-len(tag) :]))

    def text(self, ids: Iterable[int]) -> str:
        said = takewhile(lambda token: token not in self._tokenizer.stops, ids)
        return "".join(until(self._tag, self._tokenizer.decode(said)))


def until(tag: str | None, pieces: Iterable[str]) -> Iterator[str]:
    """The text before a tag, which may come in several pieces. Whatever could begin it waits for the next."""
    if tag is None:
        yield from pieces
        return
    held = ""
    for piece in pieces:
        held, found, _ = (held + piece).partition(tag)
        if found:
            break
        sure = next(at for at in range(len(held) + 1) if tag.startswith(held[at:]))
        if sure:
            yield held[:sure]
        held = held[sure:]
    if held:
        yield held
