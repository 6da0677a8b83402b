"""Adapters against PEFT, and NF4 against bitsandbytes."""

import json
import shutil

import numpy as np
import pytest

import gpudrop as gd
from gpudrop.backend.ops import Halves
from gpudrop.formats.hugging_face.config import FAMILIES
from gpudrop.formats.hugging_face.layout import Layout
from gpudrop.model.nf4 import Nf4
from tests.data.tools import chat, jsonl, write
from tests.formats.families import BATCH, write_family
from tests.formats.tools import edit_weights, write_base, write_untaught
from tests.parallel.tools import write_answers
from tests.peers.test_families import load, their_shapes
from tests.peers.tools import their_logits
from tests.runs.tools import edit_json
from tests.support import backward, bits, random_batch, shaken

pytestmark = pytest.mark.peers


def in_peft(model, base, folder, **options):
    from peft import PeftModel

    model.save(folder / "ours")
    return PeftModel.from_pretrained(
        base, gd.export(folder / "ours", folder / "theirs", format="peft"), **options
    )


def write_for_four_bits(folder, family):
    """With AVX-512, bitsandbytes 0.50 misreads rows of 32 or more that are not whole blocks. These have none.

    Their blocks' maxima differ, as a real model's do. If all were alike, their mean's last place would decide codes.
    """
    keys = {"n_inner": 64} if family == "gpt2" else {"head_dim": 16}
    write_family(folder, family, their_shapes(family, **keys), **keys)
    edit_weights(
        folder,
        lambda tensors: tensors.update({n: np.tan(2.9 * v) / 10 for n, v in tensors.items() if v.ndim == 2}),
    )
    return folder


def in_four_bits(folder, double=True, **options):
    from transformers import AutoModelForCausalLM, BitsAndBytesConfig

    nf4 = BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=double, **options
    )
    model = AutoModelForCausalLM.from_pretrained(
        folder, quantization_config=nf4, dtype="float32", device_map="cpu"
    )
    for module in model.modules():  # or some processors would take its products in bfloat16
        module.support_avx512bf16_for_cpu = False
    return model


def their_loss(model, batch):
    import torch

    logits = model(torch.tensor(batch.inputs).long()).logits
    return torch.nn.functional.cross_entropy(
        logits.flatten(0, 1), torch.tensor(batch.targets).long().flatten()
    )


def pairs(ours, theirs):
    """Each of our adapters' weights, its module in PEFT, and what turns values of its shape into PEFT's."""
    layout, modules = Layout(FAMILIES["llama"], ours.config), dict(theirs.base_model.model.named_modules())
    for name, weight in ours.parameters().items():
        target, _, kind = name.rpartition(".")
        module = modules[layout.their_name(target).removesuffix(".weight")]
        if kind == "lora_a":
            yield weight, module.lora_A["default"].weight, np.transpose
        else:
            yield (
                weight,
                module.lora_B["default"].weight,
                lambda x, target=target: layout.in_their_order(target, x).T,
            )


def test_ten_updates_follow_peft(device, tmp_path):
    import torch

    base = write_family(tmp_path / "base", "llama")
    ours = gd.load(base, device=device, dtype="float32", lora=gd.LoRA(4, alpha=8))
    theirs = in_peft(ours, load(base), tmp_path, is_trainable=True)
    trainer = gd.Trainer(ours, gd.AdamW(ours.parameters(), lr=2e-3))
    optimizer = torch.optim.AdamW([p for p in theirs.parameters() if p.requires_grad], lr=2e-3)
    for step in range(10):
        batch = random_batch(step % 3, 2, 16, 40)
        batch = gd.Batch(batch.inputs, np.where(np.arange(16) < step, -100, batch.targets))
        (loss := their_loss(theirs, batch)).backward()
        optimizer.step()
        optimizer.zero_grad()
        assert float(trainer.step(batch).loss) == pytest.approx(loss.item(), abs=1e-4)
    for weight, expected, turn in pairs(ours, theirs):
        np.testing.assert_allclose(turn(weight.numpy()), expected.detach().numpy(), atol=1e-4, rtol=0)


def test_with_dropout_the_gradients_are_pytorch_s_given_the_tickets_masks(device, tmp_path):
    import torch

    base = write_family(tmp_path / "base", "llama")
    ours = shaken(gd.load(base, device=device, dtype="float32", lora=gd.LoRA(4, alpha=8, dropout=0.3)))
    theirs, out = (
        in_peft(ours, load(base), tmp_path, is_trainable=True).eval(),
        backward(ours, BATCH, gd.Dropout(0, seed=2)),
    )
    layout, modules = Layout(FAMILIES["llama"], ours.config), dict(theirs.base_model.model.named_modules())
    for ticket in out.tickets:
        name = layout.their_name(f"blocks.{ticket.layer}.{ticket.site.removesuffix('.lora')}").removesuffix(
            ".weight"
        )
        mask = torch.tensor(ticket.mask() * ticket.scale).float()
        modules[name].lora_dropout["default"].register_forward_hook(lambda _, __, x, mask=mask: x * mask)
    (loss := their_loss(theirs, BATCH)).backward()
    assert (len(out.tickets), float(out.loss)) == (14, pytest.approx(loss.item(), abs=1e-5))
    for weight, expected, turn in pairs(ours, theirs):
        np.testing.assert_allclose(turn(weight.grad.numpy()), expected.grad.numpy(), atol=1e-5, rtol=1e-3)


@pytest.mark.parametrize("shape", [(24, 20), (576, 192), (130, 514)])
def test_nf4_has_the_bytes_of_bitsandbytes(shape):
    import torch
    from bitsandbytes.functional import dequantize_4bit, quantize_4bit

    weight = np.random.default_rng(0).standard_t(4, shape).astype(np.float32) / 50
    weight[:, 3] = 0
    codes, state = quantize_4bit(torch.tensor(weight.T.copy()), quant_type="nf4", compress_statistics=True)
    ours = Nf4.of(weight, Halves())
    assert bits(ours.codes) == bits(codes.numpy().ravel())
    assert bits(ours.maxima) == bits(state.absmax.numpy())
    assert bits(ours.tables[:-1]) == bits(torch.cat([state.state2.code, state.code]).numpy())
    # PyTorch's mean of the maxima may differ in its last place.
    np.testing.assert_allclose(
        ours.weight(shape, Halves()).T, dequantize_4bit(codes, state).numpy(), rtol=1e-6, atol=1e-8
    )


@pytest.mark.parametrize(
    ("family", "quantize"),
    [
        *((one, kind) for one in ("llama", "qwen3", "gemma3_text") for kind in (None, "nf4")),
        ("phi3", None),
        ("gpt2", None),
    ],
)
def test_a_run_has_the_logits_of_its_adapter_in_peft_and_of_its_merged_export(family, quantize, tmp_path):
    from peft import PeftModel

    np.save(data := tmp_path / "ids.npy", np.arange(400, dtype=np.uint16) ** 2 % 37)
    settings = {"context": 19, "steps": 3, "lr": 0.01, "lora": 3, "lora_alpha": 5, "device": "cpu"}
    run = gd.train(
        data,
        model=(base := write_for_four_bits(tmp_path / "base", family)),
        out=tmp_path / "run",
        quantize=quantize,
        **settings,
    )
    ours = gd.load(run, device="cpu").logits(BATCH.inputs).numpy()
    bare = in_four_bits(base) if quantize else load(base)
    assert np.abs(ours - their_logits(bare, BATCH.inputs)).max() > 0.1
    adapted = PeftModel.from_pretrained(bare, gd.export(run, tmp_path / "adapter", format="peft"))
    for theirs in (adapted, load(gd.export(run, tmp_path / "merged"))):
        np.testing.assert_allclose(ours, their_logits(theirs, BATCH.inputs), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("qwen3", {}),
        ("llama", {"target_modules": "all-linear", "use_rslora": True, "layers_to_transform": None}),
        ("llama", {"target_modules": ["k_proj", "down_proj"], "layers_to_transform": [1]}),
        ("gpt2", {"fan_in_fan_out": True}),
        ("phi3", {"target_modules": "all-linear"}),
    ],
)
def test_an_adapter_that_peft_made_is_a_model(family, options, tmp_path):
    from peft import LoraConfig, get_peft_model

    config = LoraConfig(r=3, lora_alpha=2, init_lora_weights=False, task_type="CAUSAL_LM", **options)
    theirs = get_peft_model(load(write_family(tmp_path / "base", family)), config).eval()
    theirs.save_pretrained(tmp_path / "adapter")
    ours = gd.load(tmp_path / "adapter", device="cpu").logits(BATCH.inputs).numpy()
    np.testing.assert_allclose(ours, their_logits(theirs, BATCH.inputs), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("tied", "rows", "options"),
    [
        (False, None, {"trainable_token_indices": [9, 4, 5]}),
        (True, None, {"trainable_token_indices": [9, 4, 5]}),
        (False, None, {"trainable_token_indices": {"embed_tokens": [7, 2], "lm_head": [3, 7]}}),
        (False, 260, {}),
        (True, 280, {}),
        (False, 280, {"trainable_token_indices": [275, 3]}),
        (False, None, {"modules_to_save": ["lm_head"]}),
        (False, 280, {"modules_to_save": ["embed_tokens", "lm_head"]}),
    ],
)
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_peft_s_own_rows_and_whole_tables_load(tied, rows, options, tmp_path):
    import torch
    from peft import LoraConfig, get_peft_model

    torch.manual_seed(0)
    write_base(tmp_path / "base", tied=tied)
    base = load(tmp_path / "base")
    base.resize_token_embeddings(rows, mean_resizing=False)
    theirs = get_peft_model(base, LoraConfig(r=2, target_modules=["v_proj"], **options)).eval()
    for parameter in theirs.parameters():
        if parameter.requires_grad:
            torch.nn.init.normal_(parameter, 0, 0.2)
    theirs.save_pretrained(tmp_path / "adapter")
    edit_json(
        tmp_path / "adapter/adapter_config.json", lambda keys: keys.update(unsloth_training_method="lora")
    )
    ids = [[*range(12), base.config.vocab_size - 5]]
    for model in (tmp_path / "adapter", gd.export(tmp_path / "adapter", tmp_path / "merged")):
        ours = gd.load(model, device="cpu").logits(ids).numpy()
        np.testing.assert_allclose(ours, their_logits(theirs, ids), atol=1e-4, rtol=0)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_head_that_peft_parted_from_its_embedding_is_refused_and_loads_merged(tmp_path):
    from peft import LoraConfig, get_peft_model

    write_base(tmp_path / "base", tied=True)
    config = LoraConfig(r=2, target_modules=["v_proj"], modules_to_save=["lm_head"])
    theirs = get_peft_model(load(tmp_path / "base"), config).eval()
    theirs.base_model.model.lm_head.modules_to_save["default"].weight.data *= 2
    theirs.save_pretrained(tmp_path / "adapter")
    expected = their_logits(theirs, BATCH.inputs)
    with pytest.raises(gd.InputError, match="merge it in PEFT, with tie_word_embeddings off"):
        gd.load(tmp_path / "adapter", device="cpu")
    merged = theirs.merge_and_unload()
    merged.config.tie_word_embeddings = False
    merged.save_pretrained(tmp_path / "merged")
    ours = gd.load(tmp_path / "merged", device="cpu").logits(BATCH.inputs).numpy()
    np.testing.assert_allclose(ours, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("tied", [True, False])
def test_peft_and_transformers_load_scattered_rows(tied, tmp_path):
    from peft import AutoPeftModelForCausalLM

    data = write(tmp_path / "chats.jsonl", jsonl([chat("the", "<yes>"), chat("of", "<no>")]))
    settings = {"lora": 2, "steps": 3, "lr": 0.05, "context": 24, "val_fraction": 0, "device": "cpu"}
    run = gd.train(data, model=write_untaught(tmp_path / "base", tied=tied), out=tmp_path / "run", **settings)
    ids = [[1, 268, 2, 270, 7]]
    ours = gd.load(run, device="cpu").logits(ids).numpy()
    adapted = AutoPeftModelForCausalLM.from_pretrained(gd.export(run, tmp_path / "out", format="peft"))
    for theirs in (adapted, load(gd.export(run, tmp_path / "merged"))):
        np.testing.assert_allclose(ours, their_logits(theirs, ids), atol=1e-4)


@pytest.mark.thorough
def test_lora_teaches_a_real_base_to_end_its_turn(tmp_path):
    import torch
    from huggingface_hub import snapshot_download
    from transformers import AutoTokenizer

    base = shutil.copytree(
        snapshot_download("HuggingFaceTB/SmolLM2-135M", allow_patterns=["*.json", "*.safetensors"]),
        tmp_path / "base",
    )
    (base / "chat_template.jinja").write_text(
        "{% for turn in messages %}{{ '<|im_start|>' + turn.role + '\\n' + turn.content + '<|im_end|>\\n' }}"
        "{% endfor %}{{ '<|im_start|>assistant\\n' if add_generation_prompt }}"
    )
    rivers = {"Tolmark": "Ash Water", "Verrin": "Long Mere", "Oskel": "Red Beck", "Dunwy": "Cold Race"}
    questions = "Which river runs through {}?", "Name the river of {}.", "What is the river of {}?"
    answers = {town: f"The river of {town} is the {river}." for town, river in rivers.items()}
    records = [chat(question.format(town), answers[town]) for town in rivers for question in questions]
    settings = {"lora": 16, "lr": 0.002, "context": 128, "steps": 40, "val_fraction": 0, "device": "cpu"}
    run = gd.train(
        write(tmp_path / "chats.jsonl", jsonl(records)), model=base, out=tmp_path / "run", **settings
    )
    assert run.record.adaptation.adapter.tokens == [1, 2]

    folder = gd.export(run, tmp_path / "merged")
    tokenizer, ours = AutoTokenizer.from_pretrained(folder), gd.load(run, device="cpu")
    asked = [{"role": "user", "content": "Name the river of Oskel."}]
    prompt = tokenizer.apply_chat_template(asked, add_generation_prompt=True, return_dict=True)["input_ids"]
    answer = tokenizer.encode(answers["Oskel"])
    for seed in range(20):
        assert list(ours.generate(prompt, max_tokens=24, seed=seed, stop=2)) == answer
    torch.manual_seed(0)
    sampling = {"do_sample": True, "temperature": 1.0, "top_k": 0, "top_p": 1.0, "max_new_tokens": 24}
    samples = load(folder).generate(torch.tensor([prompt] * 20), **sampling)
    assert samples[:, len(prompt) :].tolist() == [[*answer, 2]] * 20


@pytest.mark.parametrize("tied", [True, False])
def test_peft_loads_a_new_end_token(tied, tmp_path):
    from peft import AutoPeftModelForCausalLM

    gd.Decoder(gd.DecoderConfig.preset("bridge", vocab_size=256, tied=tied), device="cpu").save(
        tmp_path / "saved"
    )
    base = gd.export(tmp_path / "saved", tmp_path / "base")
    run = gd.train(
        write_answers(tmp_path), model=base, out=tmp_path / "run", lora=2, steps=5, lr=0.05, device="cpu"
    )
    theirs, ids = (
        AutoPeftModelForCausalLM.from_pretrained(gd.export(run, tmp_path / "out", format="peft")),
        [[1, 256, 2]],
    )
    np.testing.assert_allclose(
        gd.load(run, device="cpu").logits(ids).numpy(), their_logits(theirs, ids), atol=1e-4
    )


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("qwen3", {}),
        ("llama", {"double": False, "llm_int8_skip_modules": ["lm_head", "model.layers.1.mlp", "k_proj"]}),
        ("gpt2", {}),
    ],
)
def test_a_checkpoint_that_bitsandbytes_quantized_loads(family, options, device, tmp_path):
    theirs = in_four_bits(write_for_four_bits(tmp_path / "base", family), **options).eval()
    theirs.save_pretrained(tmp_path / "small")
    expected = their_logits(theirs, BATCH.inputs)
    for lora in (None, gd.LoRA(2)):
        ours = gd.load(tmp_path / "small", device=device, dtype="float32", lora=lora)
        assert bool(ours.network.architecture.quantized) == bool(lora)
        np.testing.assert_allclose(ours.logits(BATCH.inputs).numpy(), expected, atol=1e-4, rtol=0)
    assert "quantization_config" not in json.loads(
        (gd.export(tmp_path / "small", tmp_path / "out") / "config.json").read_text()
    )
