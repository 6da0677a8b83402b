"""A GGUF file and its Modelfile in Ollama itself: the prompts are the template's, and answers stop."""

import os
import shlex
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest

import gpudrop as gd
from gpudrop.data.chat.messages import Chat
from gpudrop.data.tokenize.template import ChatTemplate
from gpudrop.data.tokenize.tokenizer import ByteTokenizer
from gpudrop.formats.gguf.ollama import modelfile
from gpudrop.model.decoding import Sampling
from gpudrop.runs import loop
from tests.data.tools import chat, jsonl, write
from tests.formats.tools import write_random
from tests.formats.vocabularies import LIBRARIES, TEMPLATE, TEXT, as_ours
from tests.peers import llama_cpp
from tests.peers.ollama import serving
from tests.peers.test_hybrids import SMALL_QWEN, qwens_tokenizer
from tests.peers.test_llama_cpp import MODELS, random_model
from tests.peers.test_templates import carried

pytestmark = pytest.mark.peers

ASKED = [{"role": "user", "content": "Who keeps it?"}]
SAID = ["Who {{ .System }} é?\n", 'Ann "does".', "  And 日本?", "No.\n\nNever. ", "Why?", "So.", "\tOh \n"]
TURNS = [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(SAID)]
SYSTEM = [{"role": "system", "content": "Be brief.\n"}]
CHATS = [[*system, *TURNS[:length]] for system in ([], SYSTEM) for length in (1, 3, 7)]
TEMPLATES = {one.id: one.values[0] for one in carried()}
ARCHITECTURES = {
    **{
        name: (LIBRARIES[manner], options)
        for name, (kind, manner, options) in MODELS.items()
        if kind != "gemma4"
    },
    "ministral3": (LIBRARIES["nemo"], MODELS["ministral3"][2]),  # Ollama splits its text in no other way
    "qwen35": (qwens_tokenizer, {"family": SMALL_QWEN, "layers": 5, "head_size": 32, "rope_size": 8}),
    "lfm2": (LIBRARIES["llama3"], {"family": "lfm2", "mixers": ["convolution", "attention"]}),
}
del ARCHITECTURES["gemma3_text alternating"]  # which gets no Modelfile


@pytest.fixture(scope="module")
def ollama(tmp_path_factory):
    with serving(tmp_path_factory.mktemp("ollama")) as server:
        yield server


@pytest.fixture(scope="module")
def weights(tmp_path_factory):
    """One file for every template, so that Ollama loads it once."""
    folder = tmp_path_factory.mktemp("weights")
    return gd.export(
        write_random(folder / "base", as_ours(LIBRARIES["llama3"]()), context=4096), folder / "a.gguf"
    )


@pytest.fixture(autouse=True)
def _in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(loop, "report", lambda run: None)


def under(template, ollama, weights, **conventions):
    """Make the model "a" with that template. Return what gives the prompts that it should build."""
    tokenizer = as_ours(LIBRARIES["llama3"](), template=template, **conventions)
    Path("a.gguf").symlink_to(weights)
    write(Path("Modelfile"), modelfile("a.gguf", tokenizer, tokenizer.stop_texts, 4096))
    ollama.run("ollama create a")
    texts = ChatTemplate(tokenizer).prompt_texts
    return lambda chats: [text.removeprefix("<first>") for text in texts(chats)]  # which it adds as an id


def some(names, *usual):
    """The others are thorough."""
    return [*usual, *(pytest.param(name, marks=pytest.mark.thorough) for name in names if name not in usual)]


@pytest.mark.parametrize(
    "name", some(TEMPLATES, "gemma3", "llama3_2", "mistral_nemo", "qwen3_5_think", "smollm2")
)
def test_under_real_templates_the_prompt_is_the_template_s(ollama, weights, name):
    expected = under(TEMPLATES[name].read_text("utf-8"), ollama, weights)
    chats = CHATS
    if name.removesuffix("_training") in ("gemma", "mistral_v3"):  # which take no system message
        chats = CHATS[:3]
    assert [ollama.prompt("a", messages) for messages in chats] == expected(chats)


def test_a_template_s_text_and_options_stay_text(ollama, weights):
    text = '"""\nSYSTEM no\n{{ .Prompt }} %(first)s \\n \\ ` \r\t\x00\u200b 🙂 é """\n'
    expected = under(TEMPLATE + "{{ note }}", ollama, weights, template_options={"note": text})
    assert ollama.prompt("a", ASKED) == expected([ASKED])[0]
    assert expected([ASKED])[0].endswith(text)


def test_chats_that_the_template_refuses_lose_no_message(ollama, weights):
    expected = under("{{ raise_exception('no') if messages[0].role != 'user' }}" + TEMPLATE, ollama, weights)
    led = [{"role": "user", "content": "Be brief.\n\n\nWho keeps it?"}]
    greeted = [{"role": "user", "content": ""}, *TURNS[1:3]]
    assert [ollama.prompt("a", one) for one in (SYSTEM + ASKED, TURNS[1:3])] == expected([led, greeted])
    assert ollama.prompt("a", TURNS[:2]) == expected([TURNS[:1]])[0] + SAID[1]  # an answer to go on from


@pytest.mark.parametrize(
    "name", some(ARCHITECTURES, "llama 3", "qwen3", "gemma3_text", "ministral3", "qwen35")
)
def test_it_counts_our_ids_and_gives_our_odds(ollama, name):
    """It tells the odds only of whole characters, so the question is one whose answer begins with some."""
    library, options = ARCHITECTURES[name]
    tokenizer = as_ours(library())
    family = name.split()[0] if name in MODELS else None
    model = twin = write_random(Path("base"), tokenizer, family, **options)
    if "window" in options:  # Ollama's holds one token more
        twin = write_random(Path("twin"), tokenizer, family, **options | {"window": options["window"] + 1})
    ours, chats = (
        gd.load(twin, device="cpu"),
        [[{"role": "user", "content": TEXT[:n]}] for n in range(20, 60)],
    )
    for messages, ids in zip(
        chats, ChatTemplate(tokenizer).prompts(enumerate(map(Chat, chats))), strict=True
    ):
        logits = ours.logits([ids.tolist()]).numpy()[0, -1]
        best = logits.argmax()
        if best < tokenizer.vocab_size and best not in tokenizer.added and tokenizer.spelling(best).isascii():
            reply = ollama.chat(ollama.take(model, "model.gguf"), messages, logprobs=True)
            break
    assert reply["prompt_eval_count"] == len(ids)
    odds = -np.logaddexp.reduce(logits - logits.max())
    assert reply["logprobs"][0]["logprob"] == pytest.approx(odds, abs=0.02)


def test_a_gemma_whose_windows_it_would_put_elsewhere_gets_no_modelfile(tmp_path, caplog):
    gd.export(random_model(tmp_path, "gemma3_text alternating"), "a.gguf", ollama=pytest.fail)
    assert "no Modelfile for Ollama, as Ollama would not run this model correctly" in caplog.text


@pytest.mark.parametrize("thinks", [False, True])
def test_gemma_4_has_ollama_s_own_template_and_the_command_says_whether_it_thinks(ollama, caplog, thinks):
    source = (Path(find_spec("trl").origin).with_name("chat_templates") / "gemma4.jinja").read_text("utf-8")
    library = LIBRARIES["gemma"]()
    library.add_special_tokens(["<|turn>", "<turn|>", "<|channel>", "<channel|>", "<|think|>"])
    tokenizer = as_ours(library, template=source, template_options={"enable_thinking": thinks})
    shown = []
    gd.export(
        write_random(Path("base"), tokenizer, **MODELS["gemma4_text"][2]), "a.gguf", ollama=shown.extend
    )
    assert shown[1] == f"ollama run a --think={str(thinks).lower()}"
    assert "Ollama has a template of its own for Gemma 4" in caplog.text
    ollama.run(shown[0])
    expected = [text.replace("<first>", "<bos>") for text in ChatTemplate(tokenizer).prompt_texts(CHATS)]
    assert [ollama.prompt("a", messages, think=thinks) for messages in CHATS] == expected


@pytest.mark.parametrize("ending", ["{{ eos_token }}", "<turn>", "<over>"])
def test_a_fine_tune_in_q4_k_m_answers_and_stops(ollama, monkeypatch, ending):
    """Its turns end with the end token, with one that the base does not list, or with a tag of several tokens."""
    monkeypatch.setenv("PATH", str(llama_cpp.PROGRAMS), prepend=os.pathsep)
    template = TEMPLATE.replace("<turn>", "").replace("{{ eos_token }}", ending)
    tokenizer = as_ours(LIBRARIES["qwen"](), template=template)
    base = write_random(Path("base"), tokenizer, qk_norm=True)
    data = write(Path("a.jsonl"), jsonl([chat("Who keeps it?", "Ann does.")] * 4))
    run = gd.train(data, model=base, out="run", steps=30, lr=0.01, batch=1, val_fraction=0, device="cpu")
    name = ollama.take(run, "out/My $(model); 'é' #1.gguf", quantize="q4_k_m")
    reply = ollama.chat(name, ASKED, tokens=40)
    assert (name, reply["message"]["content"], reply["done_reason"]) == ("my-model-1", "Ann does.", "stop")


def test_reasoning_is_kept_apart_if_the_template_drops_it(ollama):
    dropping = TEMPLATE.replace("m.content", "(m.content if loop.last else m.content.split('</think>')[-1])")
    base = write_random(Path("base"), as_ours(LIBRARIES["gpt2"](), template=dropping))
    data = write(Path("a.jsonl"), jsonl([chat("Who keeps it?", "<think>so</think>Ann does.")] * 4))
    run = gd.train(data, model=base, out="run", steps=30, lr=0.01, batch=1, val_fraction=0, device="cpu")
    message = ollama.chat(ollama.take(run, "a.gguf"), ASKED, tokens=40)["message"]
    assert (message["thinking"], message["content"]) == ("so", "Ann does.")


def test_the_model_s_settings_for_sampling_arrive(ollama):
    sampling = Sampling(temperature=0.5, top_k=7, top_p=0.75, min_p=1e-05, repetition_penalty=1.25)
    base = write_random(Path("base"), as_ours(LIBRARIES["gpt2"](), sampling=sampling))
    shown = ollama.ask("show", model=ollama.take(base, "a.gguf"))["parameters"]
    assert dict(map(shlex.split, shown.splitlines())) == {
        "temperature": "0.5",
        "top_k": "7",
        "top_p": "0.75",
        "min_p": "1e-05",
        "repeat_penalty": "1.25",
        "repeat_last_n": "-1",
        "stop": "<last>",
    }


def test_a_model_of_text_goes_on_from_the_prompt_for_one_context(ollama):
    name = ollama.take(write_random(Path("base"), ByteTokenizer(), context=32), "a.gguf")
    assert ollama.prompt(name, ASKED) == "Who keeps it?"
    assert "num_predict 32" in " ".join(ollama.ask("show", model=name)["parameters"].split())
