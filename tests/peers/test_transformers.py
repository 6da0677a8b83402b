"""The decoder and its training against transformers' Llama under PyTorch's AdamW, from the same weights."""

import numpy as np
import pytest

import gpudrop as gd
from gpudrop.formats.hugging_face.config import FAMILIES
from gpudrop.formats.hugging_face.layout import Layout
from gpudrop.model.tensors import tensors_of
from tests.support import random_batch

pytestmark = pytest.mark.peers


def their_weights(model):
    return dict(Layout(FAMILIES["llama"], model.config).theirs(tensors_of(model.parameters())))


def twins(device, **changes):
    import torch
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"vocab_size": 101, "width": 36, "layers": 3, "ffn_width": 52, "context": 48}
    config = gd.DecoderConfig(**sizes, heads=6, kv_heads=2, head_size=8, **changes)
    ours = gd.Decoder(config, seed=1, device=device, dtype="float32")
    theirs = LlamaForCausalLM(
        LlamaConfig(
            vocab_size=101,
            hidden_size=36,
            num_hidden_layers=3,
            intermediate_size=52,
            num_attention_heads=6,
            num_key_value_heads=2,
            head_dim=8,
            rms_norm_eps=config.norm_eps,
            rope_parameters={"rope_type": "default", "rope_theta": config.rope_base},
            tie_word_embeddings=config.tied,
        )
    )
    values = their_weights(ours)
    with torch.no_grad():
        for name, parameter in theirs.named_parameters():
            parameter.copy_(torch.from_numpy(values[name]))
    return ours, theirs


def test_logits_match_with_an_untied_head_and_other_constants(device):
    import torch

    ours, theirs = twins(device, tied=False, rope_base=300, norm_eps=0.01)
    inputs = random_batch(0, 2, 48, 101).inputs
    expected = theirs(torch.tensor(inputs).long()).logits.detach().numpy()
    np.testing.assert_allclose(ours.logits(inputs).numpy(), expected, atol=1e-5)


def test_twenty_float32_updates_follow_pytorch(device):
    import torch

    ours, theirs = twins(device)
    schedule, settings = gd.CosineSchedule(4, 20, 3e-3, 3e-4), {"betas": (0.9, 0.99), "weight_decay": 0.1}
    gains = [name for name in ours.parameters() if name.endswith("gain")]
    trainer = gd.Trainer(
        ours, gd.AdamW(ours.parameters(), no_decay=gains, **settings), schedule=schedule, clip=1
    )
    matrices, vectors = ([p for p in theirs.parameters() if p.ndim == rank] for rank in (2, 1))
    optimizer = torch.optim.AdamW([{"params": matrices}, {"params": vectors, "weight_decay": 0}], **settings)
    for step in range(1, 21):
        batch = random_batch(step % 3, 3, 40, 101)
        logits = theirs(torch.tensor(batch.inputs).long()).logits
        loss = torch.nn.functional.cross_entropy(
            logits.flatten(0, 1), torch.tensor(batch.targets).long().flatten()
        )
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(theirs.parameters(), 1)
        for group in optimizer.param_groups:
            group["lr"] = schedule(step)
        optimizer.step()
        optimizer.zero_grad()
        result = trainer.step(batch)
        assert (float(result.loss), result.grad_norm) == pytest.approx((loss.item(), norm.item()), rel=1e-5)
    found = their_weights(ours)
    for name, parameter in theirs.named_parameters():
        np.testing.assert_allclose(found[name], parameter.detach().numpy(), atol=2e-5, err_msg=name)
