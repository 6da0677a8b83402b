"""Text from a stored model."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from gpudrop.backend.dtypes import HostArray
from gpudrop.backend.offload.parts import GivenOffload
from gpudrop.base import checks
from gpudrop.base.checks import AnyPath
from gpudrop.base.errors import InputError
from gpudrop.checkpoints.models import open_model
from gpudrop.data.tokenize.template import ChatTemplate
from gpudrop.data.tokenize.tokenizer import Tokenizer
from gpudrop.flags import DEFAULT_SAMPLE_TOKENS
from gpudrop.inference.fitting import decoder_for, decoding
from gpudrop.inference.turns import end_of_turn, until
from gpudrop.model.code import GivenCode


def sample(
    model: AnyPath,
    prompt: str = "",
    *,
    max_tokens: int = DEFAULT_SAMPLE_TOKENS,
    temperature: float = 1.0,
    top_k: int | None = None,
    top_p: float | None = None,
    seed: int = 0,
    chat: bool = False,
    device: str = "auto",
    dtype: str | None = None,
    code: GivenCode | None = None,
    quantize: str | None = None,
    offload: GivenOffload = "auto",
    host_memory: str | int | None = None,
) -> Iterator[str]:
    """The text that follows a prompt, up to an end token or the end of a turn, in pieces as it is made.

    An empty prompt stands for a new line. With `chat` the prompt is a user's message, and the text the answer.
    """
    stored = open_model(model)
    tokenizer = stored.tokenizer()
    if chat and tokenizer.conventions.template is None:
        raise InputError(f"{Path(model)} has no chat template; leave --chat out, or train it on `messages`")
    asked = _question(tokenizer, prompt) if chat else _opening(tokenizer, prompt)
    architecture = stored.architecture(code, quantize).for_inference(stored.full_context)
    length, context = (
        len(asked) + checks.whole("max_tokens", max_tokens, least=0),
        architecture.config.context,
    )
    # When the context is full, the model takes its later half at once.
    use = decoding(max(len(asked), context // 2 if length > context else 1), max(length, 1))
    ids = decoder_for(use, stored, architecture, device, dtype, offload, host_memory).generate(
        asked,
        max_tokens=max_tokens,
        temperature=temperature,
        top_k=top_k,
        top_p=top_p,
        seed=seed,
        stop=tokenizer.stops,
    )
    return until(end_of_turn(tokenizer), tokenizer.decode(ids))


def _opening(tokenizer: Tokenizer, prompt: str) -> HostArray:
    return np.append(
        np.array(tokenizer.opening, int),
        tokenizer.encode(prompt.removeprefix(tokenizer.opening_text) or "\n"),
    )


def _question(tokenizer: Tokenizer, prompt: str) -> HostArray:
    messages = [{"role": "user", "content": prompt}]
    return tokenizer.encode(ChatTemplate(tokenizer).render(messages, for_answer=True))
