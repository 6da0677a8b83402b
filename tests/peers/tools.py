"""Holding an export to transformers."""

import logging
import warnings
from contextlib import contextmanager
from logging.handlers import BufferingHandler

import numpy as np

import gpudrop as gd
from gpudrop.checkpoints.models import open_model
from gpudrop.data.tokenize.template import ChatTemplate

TEXT = " The café's 123 ships,\n\n  日本語 🙂 ."
MESSAGES = [{"role": "user", "content": "Hi é"}]


@contextmanager
def no_warnings():
    logger, kept = logging.getLogger("transformers"), BufferingHandler(capacity=1000)
    logger.addHandler(kept)
    try:
        with warnings.catch_warnings(action="error"):
            yield
    finally:
        logger.removeHandler(kept)
    assert [record.getMessage() for record in kept.buffer] == []


def their_logits(model, ids):
    import torch

    with torch.no_grad():
        return model(torch.tensor(np.array(ids)).long()).logits.numpy()


def assert_same_in_transformers(source, exported, atol, model_type="llama"):
    """The export loads silently, and gives the source's ids, chat prompt and logits."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    with no_warnings():
        model, theirs = (
            AutoModelForCausalLM.from_pretrained(exported),
            AutoTokenizer.from_pretrained(exported),
        )
    assert model.config.model_type == model_type
    ours = open_model(source).tokenizer()
    ids = theirs(TEXT).input_ids
    assert ids == [*ours.opening, *ours.encode(TEXT).tolist()]
    assert theirs.decode(ids, skip_special_tokens=True) == TEXT
    assert (len(theirs), theirs.eos_token_id) == (ours.vocab_size, ours.end)
    assert model.generation_config.eos_token_id == ours.end
    if ours.conventions.template:
        prompt = ours.encode(ChatTemplate(ours).render(MESSAGES, for_answer=True))
        assert theirs.apply_chat_template(MESSAGES, add_generation_prompt=True).input_ids == prompt.tolist()
    logits = gd.load(source, device="cpu").logits([ids]).numpy()
    np.testing.assert_allclose(logits, their_logits(model, [ids]), atol=atol, rtol=0)
