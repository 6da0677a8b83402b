"""An adapter trains the rows of the tokens that its data uses and that its base was never taught."""

import dataclasses

import numpy as np
import pytest

import gpudrop as gd
from gpudrop import cli
from gpudrop.model.lora import Adapter
from gpudrop.model.network import Network
from gpudrop.model.weight import first_values
from tests.data.tools import chat, jsonl, write
from tests.formats.tools import edit_weights, write_untaught
from tests.parallel.team import team
from tests.runs.test_adapters import logits, train_on_ranks
from tests.runs.tools import flags, outcome

LORA = {"lora": 2, "context": 24, "batch": 1, "every": 2, "steps": 3, "lr": 0.02, "val_fraction": 0}
END, YES, MAYBE, NO = 2, 268, 269, 270
IDS = [[1, YES, END, NO, 7]]


@pytest.fixture
def base(tmp_path):
    return write_untaught(tmp_path / "base", tied=False)


@pytest.fixture
def chats(tmp_path):
    return write(tmp_path / "chats.jsonl", jsonl([chat("the", "<yes>"), chat("of", "<no>")] * 2))


@pytest.fixture
def adapt(train, base, chats):
    return lambda data=chats, **changes: train(data, **{"model": base} | LORA | changes)


def tokens(run):
    return run.record.adaptation.adapter.tokens


@pytest.mark.parametrize("tied", [True, False])
def test_added_tokens_and_the_end_of_a_turn_are_learned(adapt, tmp_path, tied):
    run = adapt(model=write_untaught(tmp_path / "other", tied=tied), steps=60, every=1, batch=2, lr=0.05)
    assert tokens(run) == [END, YES, NO]
    for question, answer in (("the", "<yes>"), ("of", "<no>")):
        said = {
            "".join(gd.sample(run, question, chat=True, max_tokens=9, seed=n, device="cpu")) for n in range(4)
        }
        assert {text.strip() for text in said} == {answer}
    for form in ("transformers", "peft"):
        exported = gd.export(run, tmp_path / form, format=form)
        np.testing.assert_allclose(logits(exported, IDS), logits(run, IDS), atol=1e-4)


def test_a_row_of_next_to_nothing_trains_too(adapt, base):
    edit_weights(base, lambda tensors: tensors["model.embed_tokens.weight"][1].fill(1e-20))
    assert tokens(adapt(steps=1)) == [1, END, YES, NO]


def test_train_names_the_tokens(base, chats, tmp_path, capsys):
    with pytest.raises(SystemExit, match="0"):
        cli.main(
            ["train", str(chats), *flags(LORA | {"model": base, "device": "cpu", "out": tmp_path / "run"})]
        )
    assert "the embeddings of '</s>', '<yes>', '<no>'" in capsys.readouterr().err


def test_a_plan_needs_no_weights_and_counts_every_added_token_of_the_data(adapt, base, chats):
    trained = sum(one.size for one in gd.load(adapt(steps=1), device="cpu").parameters().values())
    (base / "model.safetensors").unlink()
    assert gd.plan(chats, model=base, device="cpu", **LORA).trainable == trained + 2 * 48  # the rows of <s>


@pytest.mark.parametrize("tied", [True, False])
def test_scattered_rows_have_the_gradients_of_a_table_that_trains(device, tied):
    chosen, config = (
        [0, 3, 4, 9, 19],
        gd.DecoderConfig.preset("reference", vocab_size=20, context=6, tied=tied),
    )
    whole = gd.Decoder(config, device=device, dtype="float32")
    model = dataclasses.replace(whole.network.architecture, adapter=gd.LoRA(2).adapter().with_tokens(chosen))
    values = dict(first_values(model.weights, 0)) | {n: w.numpy() for n, w in whole.parameters().items()}
    tables = ["embedding"] if tied else ["embedding", "head"]
    for table in tables:  # the frozen copies are spoilt, to show that they are not what counts
        values[f"{table}.new_rows"] = values[table][chosen]
        values[table][chosen] = 7
    adapted = gd.Decoder.around(Network.on(model, device, "float32"), values.items())
    batch = gd.Batch([[0, 4, 5, 19, 4, 9]], [[4, 5, 19, -100, 9, 3]])
    np.testing.assert_allclose(*(one.logits(batch.inputs).numpy() for one in (adapted, whole)), atol=1e-5)
    for one in (adapted, whole):
        with gd.Tape() as tape:
            loss = one.forward(batch, mode="train").loss
        tape.backward(loss)
    for table in tables:
        expected = whole.parameters()[table].grad.numpy()[chosen]
        np.testing.assert_allclose(
            adapted.parameters()[f"{table}.new_rows"].grad.numpy(), expected, atol=3e-5
        )
        assert expected.any()


@pytest.mark.posix("they start ranks with MPICH")
def test_the_bits_are_the_same_resumed_recomputed_and_on_two_ranks(adapt, base, chats, tmp_path):
    unbroken = outcome(adapt(quantize="nf4"))
    assert outcome(gd.resume(adapt(quantize="nf4", stop_after=1), recompute="block")) == unbroken
    settings = LORA | {"model": base, "device": "cpu", "quantize": "nf4", "out": tmp_path / "ranks"}
    assert outcome(team(2).run(train_on_ranks, chats, **settings)) == unbroken


@pytest.mark.cuda
def test_a_gpu_chooses_the_same_rows_and_offload_changes_no_bit(adapt, caplog):
    run = adapt(device="cuda", quantize="nf4", offload="none")
    assert tokens(run) == [END, YES, NO]
    assert outcome(adapt(device="cuda", quantize="nf4", offload="all")) == outcome(run)
    assert "eagerly" not in caplog.text


def test_an_adapter_gains_rows_for_other_data_and_a_branch_is_told_so(adapt, tmp_path):
    first, other = adapt(), write(tmp_path / "other.jsonl", jsonl([chat("he", "<maybe>")] * 4))
    with pytest.raises(gd.InputError, match=r"uses '<maybe>'.* --model in place of --from"):
        gd.train(other, from_run=first.folder, steps=5, out=tmp_path / "branch")
    further = adapt(other, model=first.folder, lr=1e-30)
    assert tokens(further) == [END, YES, MAYBE, NO]
    np.testing.assert_allclose(logits(further, IDS), logits(first, IDS), atol=1e-5)


@pytest.mark.parametrize("frozen", ["embedding", "head"])
@pytest.mark.parametrize(("lora", "advice"), [(2, "leave it out"), (None, "leave it out, or give --lora 16")])
def test_freezing_rows_that_must_train_is_refused(adapt, tmp_path, frozen, lora, advice):
    with pytest.raises(gd.InputError, match=f"--freeze {frozen} would keep .*'<yes>'.*; {advice}"):
        adapt(freeze=frozen, lora=lora, out=tmp_path / "run")
    assert not (tmp_path / "run").exists()
    for way_out in {lora, lora or 16}:
        found = logits(adapt(lora=way_out, steps=2), IDS)
        assert (found[..., YES] != found[..., NO]).all()


@pytest.mark.parametrize("edges", [(1,), (3, 3), (-1, 2), (4, 6, 5, 8)])
def test_stored_rows_that_are_no_runs_are_refused(edges):
    with pytest.raises(gd.InputError, match="new_rows"):
        Adapter(2, 2, 0, (), edges)
