import pytest
import tokenizers

import gpudrop as gd
from gpudrop.data.read.files import DataFile, unwatched
from gpudrop.data.tokenize import tokenizer as tokenizing
from gpudrop.data.tokenize import vocabulary
from gpudrop.data.tokenize.tokenizer import END, ByteTokenizer, Conventions
from gpudrop.data.tokenize.vocabulary import JsonTokenizer
from tests.data.tools import PROSE, jsonl, prepared, sentencepiece, write


@pytest.fixture
def prose(tmp_path):
    return write(tmp_path / "prose.txt", PROSE)


def bpe(path, size=300):
    return vocabulary.train_bpe([DataFile(path)], size, unwatched)


def test_a_trained_bpe_is_the_same_each_time_and_spells_any_text(prose):
    tokenizer, unseen = bpe(prose), "Ωmega\t\x00 \r\n" + "z" * 99
    assert tokenizer.description == bpe(prose).description
    assert (tokenizer.vocab_size, tokenizer.spelling(tokenizer.end)) == (300, END.encode())
    assert len(tokenizer.encode(PROSE)) < len(PROSE) / 2
    for text in (PROSE, unseen):
        ids = tokenizer.encode(text)
        assert "".join(tokenizer.decode(ids.tolist())) == text
        assert tokenizer.byte_counts[ids].sum() == len(text.encode())


def test_a_bpe_is_trained_on_a_bounded_sample_from_all_of_the_data(tmp_path, monkeypatch):
    monkeypatch.setattr(vocabulary, "SAMPLE_CHARACTERS", 2**16)
    samples = []
    monkeypatch.setattr(vocabulary, "trained_json", lambda texts, *_: samples.extend(texts) or "{}")
    with pytest.raises(gd.InputError, match=r"is not a tokenizer\.json"):
        bpe(write(tmp_path / "long.txt", "early " * 2**16 + "late " * 2**16))
    assert sum(map(len, samples)) <= 2**16
    assert {*"".join(samples).split()} == {"early", "late"}


@pytest.mark.parametrize("kind", ["bpe", "sentencepiece"])
def test_a_text_encoded_in_pieces_has_the_ids_of_the_whole(prose, monkeypatch, kind):
    source = bpe(prose).as_json() if kind == "bpe" else sentencepiece().to_str()
    monkeypatch.setattr(tokenizing, "PIECE_CHARACTERS", 50)
    found = prepared(prose, tokenizer=JsonTokenizer(source, Conventions()))
    assert found.corpus.tokens.tolist() == tokenizers.Tokenizer.from_str(source).encode(PROSE).ids


def test_a_text_with_no_place_to_cut_is_still_cut_and_loses_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr(tokenizing, "PIECE_CHARACTERS", 50)
    text, tokenizer = "日本語the" * 99, JsonTokenizer(sentencepiece().to_str(), Conventions())
    assert max(len(piece.text) for piece in tokenizing.split_text([text])) == 50
    assert list(tokenizing.split_text(text)) == list(tokenizing.split_text([text]))
    ids = prepared(write(tmp_path / "dense.txt", text), tokenizer=tokenizer).corpus.tokens
    assert "".join(tokenizer.decode(ids.tolist())) == f"<s> {text}"


def test_truncation_padding_and_dropout_saved_in_a_tokenizer_are_not_applied():
    library = sentencepiece(dropout=0.5)
    library.enable_truncation(8)
    library.enable_padding(length=64)
    tokenizer = JsonTokenizer(library.to_str(), Conventions())
    assert tokenizer.opening == (1,)
    for text in ("the", PROSE):
        assert tokenizer.encode(text).tolist() == sentencepiece().encode(text, add_special_tokens=False).ids


def test_a_token_that_is_put_last_does_not_open_a_document():
    library = tokenizers.Tokenizer(tokenizers.models.Unigram([("</s>", 0), ("▁", -1), ("a", -1)]))
    library.add_special_tokens(["</s>"])
    library.decoder = tokenizers.decoders.Metaspace()
    library.post_processor = tokenizers.processors.TemplateProcessing("$A </s>", special_tokens=[("</s>", 0)])
    tokenizer = JsonTokenizer(library.to_str(), Conventions())
    assert (tokenizer.opening, tokenizer.end, tokenizer.encode("a").tolist()) == ((), 0, [2])


@pytest.mark.parametrize("specials", [{}, {"eos_token": END}])
def test_the_bytes_tokenizer_and_its_json_give_the_same_ids(specials):
    tokenizer, text = (
        ByteTokenizer(Conventions(specials=specials)),
        "".join(map(chr, range(300))) + f"🙂{END}!",
    )
    as_json = JsonTokenizer(tokenizer.as_json(), tokenizer.conventions)
    assert as_json.vocab_size == tokenizer.vocab_size == 256 + len(specials)
    for ours, theirs in zip(
        *tokenizer.encode_with_ends([text]), *as_json.encode_with_ends([text]), strict=True
    ):
        assert ours.tolist() == theirs.tolist()


def test_a_record_of_which_a_tokenizer_makes_nothing_is_left_out(tmp_path, caplog):
    library = tokenizers.Tokenizer(tokenizers.models.WordLevel({"?": 0, "word": 1}, "?"))
    library.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    words = JsonTokenizer(library.to_str(), Conventions())
    path = write(tmp_path / "a.jsonl", jsonl({"text": text} for text in (" ", "word", "\n", "word")))
    corpus = prepared(path, tokenizer=words).corpus
    assert (corpus.tokens.tolist(), corpus.starts.tolist()) == ([1, 2, 1, 2], [0, 2])
    assert "2 of 4 records" in caplog.text
    with pytest.raises(gd.InputError, match="every text in it is empty"):
        prepared(write(path, jsonl([{"text": " "}])), tokenizer=words)
