"""Chats and completions: what is learned of them, and how they are packed."""

import itertools

import numpy as np
import pytest
from tokenizers import ByteLevelBPETokenizer

import gpudrop as gd
from gpudrop.data.order import Shuffled, in_order
from gpudrop.data.packing import windows_of
from gpudrop.data.splits import Splits
from gpudrop.data.tokenize.template import ChatTemplate
from gpudrop.data.tokenize.tokenizer import END, Conventions
from gpudrop.data.tokenize.vocabulary import JsonTokenizer
from tests.data.tools import chat, documents, jsonl, prepared, sentencepiece, write
from tests.support import backward, gradients

TURNS = (
    "{% for m in messages %}<s>{{ m.role }}\n{% generation %}{{ m.content | trim }}{% endgeneration %}"
    "</s>{{ '\\n' }}{% endfor %}{% if add_generation_prompt %}<s>assistant\n{% endif %}"
)


def with_template(template, **specials):
    return JsonTokenizer(sentencepiece().to_str(), Conventions(specials=specials, template=template))


@pytest.fixture
def read(tmp_path):
    return lambda records, **options: prepared(write(tmp_path / "data.jsonl", jsonl(records)), **options)


def test_a_completion_and_its_end_token_are_learned_and_its_prompt_is_not(read):
    corpus = read([{"prompt": "Où? ", "completion": "Là."}, {"prompt": "", "completion": "ab"}]).corpus
    assert documents(corpus) == [f"Où? Là.{END}", f"ab{END}"]
    assert documents(corpus, learned_only=True) == [f"Là.{END}", f"b{END}"]


def test_each_answer_of_a_chat_is_learned_through_its_end_token(read):
    corpus = read([chat("Hi", "Héllo", "And?", "Bye", "unanswered")]).corpus
    assert documents(corpus) == [f"user:\nHi\nassistant:\nHéllo{END}\nuser:\nAnd?\nassistant:\nBye{END}"]
    assert documents(corpus, learned_only=True) == [f"Héllo{END}Bye{END}"]


def test_a_role_may_have_capitals_and_a_content_may_come_in_parts(read):
    parts = [{"type": "text", "text": "Hel"}, {"type": "text", "text": "lo"}]
    typed = [{"role": "User", "content": "Hi"}, {"role": " Assistant", "content": parts}]
    assert read([{"messages": typed}]).corpus.identity == read([chat("Hi", "Hello")]).corpus.identity


def test_the_end_token_is_learned_though_it_is_also_the_pad_token(read):
    tokenizer = with_template(TURNS, eos_token="</s>", pad_token="</s>")
    corpus = read([chat("of", " the ", "to", "he")], tokenizer=tokenizer, context=99).corpus
    (batch,) = in_order(corpus, rows=1, context=99)
    assert "".join(tokenizer.decode(batch.targets[batch.targets != -100].tolist())) == "the</s>he</s>"


@pytest.mark.parametrize(
    "turn",
    [
        "{{ 'Be brief. ' if loop.last and m.role == 'user' }}{{ m.role }}: {{ m.content }}</s>",
        "{{ m.role }}: {{ '(no thought)' if loop.last and m.role == 'assistant' }}{{ m.content }}</s>",
        "{{ m.role }}: {{ m.content }}</s>\n{{ '<s>' if loop.last }}",
    ],
    ids=["a last question", "a last answer", "the end"],
)
def test_only_the_answers_are_learned_though_a_template_writes_the_last_turn_in_its_own_way(read, turn):
    prompt = "{{ 'assistant:' if add_generation_prompt }}"
    tokenizer = with_template(f"{{% for m in messages %}}{turn}{{% endfor %}}{prompt}")
    record = chat("of", "Yes", "to", "No", "unanswered")
    corpus = read([record], tokenizer=tokenizer, context=199).corpus
    assert (
        "".join(documents(corpus, tokenizer, learned_only=True)).replace("(no thought)", "")
        == " Yes</s> No</s>"
    )


@pytest.mark.parametrize("prompt", ["of the ", "of th", "of\n\n", "of the"])
@pytest.mark.parametrize("kind", ["sentencepiece", "GPT-2's pattern"])
def test_a_prompt_has_the_tokens_that_it_has_in_sampling(read, kind, prompt):
    tokenizer = with_template(None)
    if kind != "sentencepiece":
        library = ByteLevelBPETokenizer()
        library.train_from_iterator(["of the end", "of\n\n"] * 9, special_tokens=[END], show_progress=False)
        tokenizer = JsonTokenizer(library.to_str(), Conventions())
    corpus = read([{"prompt": prompt, "completion": "end"}], tokenizer=tokenizer).corpus
    assert corpus.tokens[~corpus.learned].tolist() == [*tokenizer.opening, *tokenizer.encode(prompt)]
    assert documents(corpus, tokenizer, learned_only=True) == [f"end{tokenizer.end_text}"]


def test_an_answer_that_opens_a_chat_is_found_though_the_template_has_the_same_words(read):
    corpus = read([{"messages": [{"role": "assistant", "content": "ant"}]}]).corpus
    assert documents(corpus, learned_only=True) == [f"ant{END}"]


def test_many_files_get_one_warning(tmp_path, caplog):
    records = jsonl([{"prompt": "a", "completion": "b"}, {"prompt": "a", "completion": "long" * 9}])
    prepared(*(write(tmp_path / f"{shard}.jsonl", records) for shard in range(3)), context=8)
    (warning,) = caplog.messages
    assert warning.startswith("3 of 6 records in 3 files, such as")


def test_a_template_that_writes_no_end_token_gets_one(read):
    tokenizer = with_template("{% for m in messages %}{{ m.content }}\n{% endfor %}")
    corpus = read([chat("of", "he")], tokenizer=tokenizer).corpus
    assert documents(corpus, tokenizer, learned_only=True) == ["he</s>"]


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
        ("{{ messages.append(1) }}", "unsafe"),
        ("{{ raise_exception('roles must alternate') }}", "roles must alternate"),
        ("{% for _ in range(99999) %}{{ 'x' * 99999 }}{% endfor %}", "writes more than"),
        ("{% for %}", "not valid"),
    ],
)
def test_a_template_stays_in_its_sandbox_and_its_failure_names_the_record(read, template, message):
    with pytest.raises(gd.InputError, match=f"line 1: the chat template .*{message}"):
        read([chat("a", "b")], tokenizer=with_template(template))


def test_a_template_has_the_special_tokens_and_no_clock():
    template = "{{ bos_token }}{{ messages | tojson }}{{ strftime_now is defined }}"
    rendered = ChatTemplate(with_template(template, bos_token="<s>")).render([{"é": "<"}])
    assert rendered == '<s>[{"é": "<"}]False'


def test_records_that_are_cut_or_have_no_targets_are_counted_each_time(read, caplog):
    pairs = [("p", "fits"), ("p", "x" * 9999), ("p" * 8, "late"), ("p", "six to"), ("p" * 99, "")]
    for _ in range(2):
        corpus = read([{"prompt": p, "completion": c} for p, c in pairs], context=8).corpus
        assert documents(corpus) == [f"pfits{END}", "pxxxxxxx", f"psix to{END}"]
    assert [message.split(" records in ")[0] for message in caplog.messages] == [
        "1 of 5",
        "2 of 5",
        "1 of 5",
    ] * 2
    assert "cut to the context of 8" in caplog.messages[0]
    assert "empty" in caplog.messages[2]


def test_an_epoch_holds_each_example_whole_and_once_beside_a_long_text(tmp_path):
    records = [{"prompt": f"{n}:", "completion": "y" * (n % 9 + 1)} for n in range(40)]
    paths = write(tmp_path / "a.jsonl", jsonl(records)), write(tmp_path / "b.txt", "z" * 70)
    corpus = prepared(*paths, context=16).corpus
    batches = Shuffled(corpus, rows=3, context=16, every=1, seed=1)
    count = batches.pace.microbatches()
    for epoch in range(2):
        taken = [batches.microbatch(epoch * count + place) for place in range(count)]
        rows = [row for batch in taken for row in zip(batch.inputs, batch.documents, strict=True)]
        seen = [ids[labels == label].tolist() for ids, labels in rows for label in set(labels) - {-1}]
        examples = [[*f"{record['prompt']}{record['completion']}".encode(), 256] for record in records]
        assert sorted(ids for ids in seen if ord("z") not in ids) == sorted(examples)
        assert sum(batch.count for batch in taken) == corpus.targets == sum(n % 9 + 2 for n in range(40)) + 69


@pytest.mark.parametrize("held_out", ["tail", "shares"])
def test_an_example_is_held_out_whole(read, held_out):
    splits = Splits.of(read([{"prompt": "ab", "completion": "cd"}] * 3), 64, held_out, 0.2, [1])
    before, after = splits.training, splits.validation
    assert (len(before), before.targets, after.starts.tolist(), after.targets) == (10, 6, [0], 3)


@pytest.mark.parametrize("field", ["text", "completion"])
def test_packed_documents_give_the_loss_and_gradients_of_the_same_documents_apart(read, device, field):
    texts = ["a short one", "é", "the third is longer"]
    corpus = read([{field: text} | ({} if field == "text" else {"prompt": "Q:"}) for text in texts]).corpus
    windows = windows_of(corpus, 48 if field == "text" else 32)
    packed = corpus.batch(windows.places(range(windows.count), windows.count))
    config = gd.DecoderConfig.preset("bridge", vocab_size=257, context=48)
    together, apart = (gd.Decoder(config, seed=1, device=device, dtype="float64") for _ in range(2))
    loss = float(backward(together, packed).loss)

    summed, total = 0, 0
    for first, end in itertools.pairwise([*corpus.starts, len(corpus)]):
        ids = corpus.tokens[first:end].astype(int)
        learned = True if corpus.learned is None else corpus.learned[first + 1 : end]
        alone = gd.Batch([ids[:-1]], [np.where(learned, ids[1:], -100)])
        before = gradients(apart)
        summed += float(backward(apart, alone).loss) * alone.count
        total += (gradients(apart) - before) * alone.count
    assert loss == pytest.approx(summed / packed.count, rel=1e-12)
    np.testing.assert_allclose(gradients(together), total / packed.count, atol=1e-12)
