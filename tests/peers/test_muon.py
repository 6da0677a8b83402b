"""Muon against PyTorch's, which orthogonalizes in bfloat16 whatever the weights are."""

import numpy as np
import pytest

from tests.training.test_muon import SETTINGS, stepped

pytestmark = pytest.mark.peers


@pytest.mark.parametrize("shape", [(48, 48), (32, 100), (100, 32)])
def test_ten_steps_follow_pytorch_as_far_as_bfloat16_allows(shape, device):
    import torch

    start, *gradients = np.random.default_rng(0).normal(size=(11, *shape)).astype(np.float32)
    weight = torch.tensor(start, requires_grad=True)
    optimizer = torch.optim.Muon([weight], **SETTINGS, adjust_lr_fn="match_rms_adamw")
    for gradient in gradients:
        weight.grad = torch.tensor(gradient)
        optimizer.step()
    theirs, ours = weight.detach().numpy(), stepped(start, gradients, device, "float32", **SETTINGS)
    moved = theirs - start * (1 - SETTINGS["lr"] * SETTINGS["weight_decay"]) ** 10
    print(np.linalg.norm(ours - theirs) / np.linalg.norm(moved))
    assert np.linalg.norm(ours - theirs) < 0.01 * np.linalg.norm(moved)
