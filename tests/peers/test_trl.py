"""Given the same pairs, or the same samples and rewards, DPO and GRPO have trl's loss and gradients."""

import json
import runpy

import numpy as np
import pytest
from safetensors.numpy import load_file

import gpudrop as gd
from tests.runs.objectives import PAIRS, PROMPTS, settings_of
from tests.runs.tools import journal, snapshot

pytestmark = [pytest.mark.peers, pytest.mark.filterwarnings("ignore")]

# With no momentum and no clipping, AdamW's mean is the gradient.
PLAIN = {"beta1": 0, "clip": 0, "dtype": "float32", "val_fraction": 0, "steps": 2, "eval_every": 0}
THEIRS = {"use_cpu": True, "bf16": False, "report_to": [], "gradient_checkpointing": False}


def two_updates(settings, folder):
    """The run, and in transformers its model after the first update, which is no longer the reference."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    run = gd.train(**settings | PLAIN, out=folder / "run", stop_after=1)
    exported = gd.export(run, folder / "exported", device="cpu", validate=False)
    run = gd.resume(run, reward=settings.get("reward"))
    return run, AutoModelForCausalLM.from_pretrained(exported), AutoTokenizer.from_pretrained(exported)


def assert_same_gradients(run, model, folder):
    for parameter in model.parameters():
        parameter.data = parameter.grad
    model.save_pretrained(folder / "exported")
    theirs = gd.load(folder / "exported", device="cpu").parameters()
    ours = load_file(snapshot(run, 2) / "optimizer.safetensors")
    for name, expected in theirs.items():
        key = f"0/mean/{name}"
        assert np.abs(ours[key] - expected.numpy()).max() < 1e-4 * np.abs(expected.numpy()).max(), name


def test_dpo(device, tmp_path):
    from datasets import Dataset
    from transformers import AutoModelForCausalLM
    from trl import DPOConfig, DPOTrainer

    settings = settings_of("dpo", tmp_path) | {
        "device": device,
        "every": 12,
        "dpo_beta": 0.2,
        "sft_weight": 0.3,
    }
    run, model, tokenizer = two_updates(settings, tmp_path)
    config = DPOConfig(
        tmp_path / "trl", beta=0.2, loss_type=["sigmoid", "sft"], loss_weights=[1, 0.3], **THEIRS
    )
    reference = AutoModelForCausalLM.from_pretrained(settings["model"])
    trainer = DPOTrainer(
        model, reference, config, train_dataset=Dataset.from_list(PAIRS), processing_class=tokenizer
    )
    loss = trainer.compute_loss(model.train(), trainer.data_collator(list(trainer.train_dataset)))
    loss.backward()
    line, logged = journal(run)[1], trainer._metrics["train"]
    expected = loss.item(), logged["rewards/margins"][0], logged["rewards/accuracies"][0]
    assert (line["loss"], line["margin"], line["accuracy"]) == pytest.approx(expected, abs=1e-4)
    assert_same_gradients(run, model, tmp_path)


def test_grpo(device, tmp_path):
    import torch
    from datasets import Dataset
    from trl import GRPOConfig, GRPOTrainer

    settings = settings_of("grpo", tmp_path) | {"device": device, "every": 4, "temperature": 1.3}
    run, model, tokenizer = two_updates(settings, tmp_path)
    samples = [
        json.loads(line) for line in (run.folder / "samples" / "00000002.jsonl").read_text().splitlines()
    ]
    functions = runpy.run_path(settings["reward"])

    def kept(prompts, trainer):
        ids = [one["ids"] for one in samples]
        return {"prompt_ids": tokenizer(prompts).input_ids, "completion_ids": ids, "logprobs": None}

    trainer = GRPOTrainer(
        model,
        [functions["reward_high"], lambda completion_ids, **others: functions["reward_odd"](completion_ids)],
        GRPOConfig(
            tmp_path / "trl", num_generations=3, per_device_train_batch_size=12, temperature=1.3, **THEIRS
        ),
        train_dataset=Dataset.from_list(PROMPTS),
        processing_class=tokenizer,
        rollout_func=kept,
    )
    model.train()
    trainer.current_gradient_accumulation_steps = 1
    inputs = trainer._generate_and_score_completions([PROMPTS[one["line"] - 1] for one in samples])
    assert [one["advantage"] for one in samples] == pytest.approx(inputs["advantages"].tolist(), abs=1e-5)
    trainer.compute_loss(model, inputs).backward()

    # trl's own figure has a ratio of 1 in place of each log-probability. It has the same gradient.
    ids, mask = (
        torch.cat([inputs[f"{part}_{kind}"] for part in ("prompt", "completion")], 1)
        for kind in ("ids", "mask")
    )
    logp = trainer._get_per_token_logps_and_entropies(model, ids, mask, inputs["completion_ids"].shape[1])[0]
    loss = (
        -(inputs["advantages"][:, None] * logp * inputs["completion_mask"]).sum()
        / inputs["num_items_in_batch"]
    )
    assert journal(run)[1]["loss"] == pytest.approx(loss.item(), abs=1e-4)
    assert_same_gradients(run, model, tmp_path)
