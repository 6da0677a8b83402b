"""The decoder with dropout at every site against transformers and PEFT, whose dropouts are given the tickets' masks.

Only the masks come from gpudrop. Where they go, and their scale, is PyTorch's side's own doing.
"""

from contextlib import contextmanager
from unittest.mock import patch

import numpy as np
import pytest

import gpudrop as gd
from gpudrop.formats.hugging_face.config import FAMILIES
from gpudrop.formats.hugging_face.layout import Layout
from gpudrop.model.tensors import Tensors
from tests.formats.families import BATCH, DISTINCT, write_family
from tests.formats.tools import edit_weights
from tests.peers.test_families import load, their_shapes
from tests.peers.test_peft import in_peft, pairs, their_loss
from tests.support import backward, random_batch, shaken

pytestmark = pytest.mark.peers

# No two are equal, so a probability tells which kind of site asks for a mask.
RESIDUAL, ATTENTION, EMBEDDING, ADAPTER = 0.1, 0.2, 0.3, 0.25
LORA = gd.LoRA(16, alpha=8, dropout=ADAPTER)
# Sizes that the kernels for tensor cores take, and rows of more than one of attention's tiles.
TUNED = {"hidden_size": 64, "intermediate_size": 96, "head_dim": 32, "max_position_embeddings": 128}
LONG_BATCH = random_batch(0, 2, 75, 40)
# The most that a gradient may be off, as a share of its norm.
TOLERANCES = {"float32": 1e-4, "float16": 5e-3, "bfloat16": 4e-2}


def everywhere(**options):
    return gd.Dropout(RESIDUAL, attention=ATTENTION, embedding=EMBEDDING, seed=3, **options)


def load_with_dropout(folder):
    """GPT-2 has every site. The other families have attention's, and get the rest as hooks."""
    import torch

    def drop_after(module, p):
        module.register_forward_hook(lambda _, __, output: torch.nn.functional.dropout(output, p))

    def drop_attended(_, __, outputs):
        """A hook on `o_proj` would stay with the base layer, and miss its adapter."""
        return torch.nn.functional.dropout(outputs[0], RESIDUAL), *outputs[1:]

    model = load(folder).train()
    if model.config.model_type == "gpt2":
        model.transformer.drop.p = EMBEDDING
        for block in model.transformer.h:
            block.attn.attn_dropout.p = ATTENTION
            block.attn.resid_dropout.p = block.mlp.dropout.p = RESIDUAL
        return model
    drop_after(model.model.embed_tokens, EMBEDDING)
    for block in model.model.layers:
        parts = dict(block.named_children())
        if "self_attn" in parts:
            block.self_attn.attention_dropout = ATTENTION
        if "post_feedforward_layernorm" in parts:  # Gemma's branches end in a norm
            ends = "post_attention_layernorm", "post_feedforward_layernorm"
        elif "post_ffn_norm" in parts:  # and LFM3's
            ends = "post_operator_norm", "post_ffn_norm"
        else:
            ends = "linear_attn", "conv", "mlp", "shared_mlp", "feed_forward"
            if "self_attn" in parts:
                block.self_attn.register_forward_hook(drop_attended)
        for name in parts.keys() & ends:
            drop_after(parts[name], RESIDUAL)
    return model


def masks_of(tickets):
    return [(ticket.p, ticket.mask()) for ticket in tickets]


@contextmanager
def dropping_by(masks):
    """Each of PyTorch's dropouts takes the next mask that has its probability, and none may be left over."""
    import torch

    waiting = {p: [] for p in (RESIDUAL, ATTENTION, EMBEDDING, ADAPTER)}
    for p, mask in masks:
        waiting[p].append(mask)

    def dropout(x, p, training=True, inplace=False):
        if p == 0:
            return x
        mask = waiting[p].pop(0)
        assert mask.shape == x.shape
        return x * torch.tensor(mask) / (1 - p)

    with patch("torch.nn.functional.dropout", dropout):
        yield
    assert not any(waiting.values())


def their_backward(model, batch, masks):
    model.zero_grad()
    with dropping_by(masks):
        loss = their_loss(model, batch)
    loss.backward()
    return loss.item()


def worst_error(gradients):
    """Of pairs of ours and theirs. Keys' biases may have a gradient of zero but for rounding, hence the floor."""
    errors = []
    for found, expected in gradients:
        expected = expected.numpy()
        difference = np.linalg.norm(found.astype(np.float32) - expected)
        errors.append(difference / max(np.linalg.norm(expected), 1e-3))
    return np.max(errors)


def full_gradients(ours, theirs):
    parameters = ours.parameters()
    family = FAMILIES[theirs.config.model_type]
    shapes = {name: weight.shape for name, weight in parameters.items()}
    # The layout takes Gemma's offset off a gain, so it is put on first.
    offsets = {name: family.gain_offset * name.endswith("_gain") for name in shapes}
    found = Layout(family, ours.config).theirs(
        Tensors(shapes, lambda name: parameters[name].grad.numpy().astype(float) + offsets[name])
    )
    return [(found[name], weight.grad) for name, weight in theirs.named_parameters()]


def adapter_gradients(ours, theirs):
    return [(turn(weight.grad.numpy()), expected.grad) for weight, expected, turn in pairs(ours, theirs)]


def write_tuned(folder):
    """Its matrices are small enough that 16 bits follow 32."""
    write_family(folder, "llama", their_shapes("llama", **TUNED), **TUNED)
    edit_weights(
        folder, lambda tensors: tensors.update({n: v / 3 for n, v in tensors.items() if v.ndim == 2})
    )
    return folder


def adapted_twins(folder, device, dtype):
    base = write_tuned(folder / "base")
    ours = shaken(gd.load(base, device=device, dtype=dtype, lora=LORA))
    return ours, in_peft(ours, load_with_dropout(base), folder, is_trainable=True).train()


@pytest.mark.parametrize("family", ["llama", *DISTINCT])
def test_each_family_has_the_loss_and_the_gradients_of_transformers(family, device, tmp_path):
    theirs = load_with_dropout(write_family(tmp_path, family))
    ours = gd.load(tmp_path, device=device, dtype="float32")
    dropout = everywhere()
    if family == "lfm2":  # whose attention has none in transformers
        dropout = gd.Dropout(RESIDUAL, embedding=EMBEDDING, seed=3)
    out = backward(ours, BATCH, dropout)
    assert float(out.loss) == pytest.approx(their_backward(theirs, BATCH, masks_of(out.tickets)), rel=1e-5)
    assert worst_error(full_gradients(ours, theirs)) < TOLERANCES["float32"]


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"], indirect=True)
def test_so_have_the_16_bit_kernels(device, dtype, tmp_path):
    theirs = load_with_dropout(write_tuned(tmp_path))
    ours = gd.load(tmp_path, device=device, dtype=dtype)
    out = backward(ours, LONG_BATCH, everywhere())
    expected = their_backward(theirs, LONG_BATCH, masks_of(out.tickets))
    assert float(out.loss) == pytest.approx(expected, rel=TOLERANCES[dtype] / 10)
    assert worst_error(full_gradients(ours, theirs)) < TOLERANCES[dtype]


@pytest.mark.parametrize("dtype", list(TOLERANCES), indirect=True)
def test_adapters_have_the_loss_and_the_gradients_of_peft(device, dtype, tmp_path):
    ours, theirs = adapted_twins(tmp_path, device, dtype)
    out = backward(ours, LONG_BATCH, everywhere())
    expected = their_backward(theirs, LONG_BATCH, masks_of(out.tickets))
    assert float(out.loss) == pytest.approx(expected, rel=TOLERANCES[dtype] / 10)
    assert worst_error(adapter_gradients(ours, theirs)) < TOLERANCES[dtype]


def test_a_trainer_follows_peft_through_graphs_and_recomputation(device, tmp_path):
    import torch

    ours, theirs = adapted_twins(tmp_path, device, "float32")
    trainer = gd.Trainer(ours, gd.SGD(ours.parameters(), lr=0.5), dropout=everywhere(), recompute="block")
    optimizer = torch.optim.SGD([weight for weight in theirs.parameters() if weight.requires_grad], lr=0.5)
    for step in range(4):
        batch = random_batch(step, 2, 19, 40)
        result = trainer.step(batch)
        expected = their_backward(theirs, batch, masks_of(result.tickets))
        optimizer.step()
        assert float(result.loss) == pytest.approx(expected, rel=1e-5)
    for weight, expected, turn in pairs(ours, theirs):
        np.testing.assert_allclose(turn(weight.numpy()), expected.detach().numpy(), atol=1e-5, rtol=0)


def test_any_one_mask_that_is_wrong_or_left_out_is_beyond_the_widest_tolerance(tmp_path):
    ours, theirs = adapted_twins(tmp_path, "cpu", "float32")
    masks = masks_of(backward(ours, LONG_BATCH, everywhere()).tickets)
    assert len(masks) == 1 + 2 * (3 + 7)
    their_backward(theirs, LONG_BATCH, masks)
    assert worst_error(adapter_gradients(ours, theirs)) < TOLERANCES["float32"]
    for number, (p, mask) in enumerate(masks):
        shifted, no_dropout = np.roll(mask, 1), np.full(mask.shape, 1 - p, np.float32)
        for wrong in (shifted, no_dropout):
            their_backward(theirs, LONG_BATCH, [*masks[:number], (p, wrong), *masks[number + 1 :]])
            assert worst_error(adapter_gradients(ours, theirs)) > 2 * max(TOLERANCES.values())
