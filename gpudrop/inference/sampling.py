"""Text from a stored model, up to the end of its turn."""

from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from gpudrop.backend.dtypes import HostArray
from gpudrop.backend.offload.parts import GivenOffload
from gpudrop.base import checks
from gpudrop.base.checks import AnyPath, TemplateOptions
from gpudrop.base.errors import InputError
from gpudrop.checkpoints.models import open_model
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
    asked = _question(tokenizer, prompt) if chat else _opening(tokenizer, prompt)
    architecture = stored.architecture(code, quantize).for_inference(stored.full_context)
    length, at_once = len(asked) + checks.whole("max_tokens", max_tokens, least=0), max(len(asked), 1)
    if length > architecture.config.context:  # when it is full, the model takes its later half at once
        at_once = max(at_once, architecture.config.context // 2)
    use = generating(sampling, at_once, max(length, 1), rows=1)
    ids = decoder_for(use, stored, architecture, device, dtype, offload, host_memory).generate(
        asked, max_tokens=max_tokens, seed=seed, stop=tokenizer.stops, **sampling.given
    )
    return until(end_of_turn(tokenizer), tokenizer.decode(ids))


def _opening(tokenizer: Tokenizer, prompt: str) -> HostArray:
    return np.append(
        np.array(tokenizer.opening, int),
        tokenizer.encode(prompt.removeprefix(tokenizer.opening_text) or "\n"),
    )


def _question(tokenizer: Tokenizer, prompt: str) -> HostArray:
    return ChatTemplate(tokenizer).prompt([{"role": "user", "content": prompt}])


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
