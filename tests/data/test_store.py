import os
import tracemalloc

import pytest

import gpudrop as gd
from gpudrop.data import store
from gpudrop.data.read.files import DataFile
from gpudrop.data.tokenize.tokenizer import ByteTokenizer
from tests.data.tools import chat, documents, jsonl, prepared, write


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setattr(store, "home", lambda: tmp_path / "cache")
    return tmp_path / "cache"


def encoded(path):
    """The reports of progress, of which stored tokens give none."""
    reports = []
    store.prepare([DataFile(path)], ByteTokenizer(), 8, lambda *report: reports.append(report))
    return reports


def test_data_is_encoded_once_for_its_content_wherever_it_lies(tmp_path):
    path = write(tmp_path / "a.txt", "some text")
    assert {*encoded(path)} == {(0, 9), (9, 9)}
    assert not encoded(write(tmp_path / "b.txt", "some text"))
    times = path.stat()
    os.utime(write(path, "same size"), ns=(times.st_atime_ns, times.st_mtime_ns))
    assert documents(prepared(path).corpus) == ["same size"]


def test_the_field_and_the_context_of_examples_each_get_their_own_tokens(tmp_path):
    path = write(tmp_path / "a.jsonl", jsonl([{"prompt": "ab", "completion": "cdef"}]))
    options = [{"context": 4}, {"context": 5}, {"text_field": "prompt"}, {"text_field": "completion"}]
    assert [len(prepared(path, **one).corpus) for one in options] == [4, 5, 3, 5]


def test_no_context_cuts_nothing(tmp_path):
    path = write(tmp_path / "a.jsonl", jsonl([{"prompt": "a" * 70_000, "completion": "bc"}]))
    assert len(prepared(path, context=None).corpus) == 70_003


def test_keys_follow_from_a_record_alone(tmp_path):
    def keys(name, records):
        return prepared(write(tmp_path / name, jsonl(records))).keys.tolist()

    one, same_prompt, other = keys(
        "chats.jsonl", [chat("2+2?", "4"), chat("2+2?", "four"), chat("3+1?", "4")]
    )
    assert (one[0] == same_prompt[0], one[1] == same_prompt[1], one[0] == other[0]) == (True, False, False)
    assert keys("a.jsonl", [{"question": "3+1?", "answer": "4"}, {"question": "2+2?", "answer": "4"}]) == [
        other,
        one,
    ]
    assert keys("b.jsonl", [{"completion": "4", "prompt": "2+2?"}]) == [one]
    first, second, again = keys("c.jsonl", [{"text": "a"}, {"text": "b"}, {"text": "a"}])
    assert first == again != second
    assert keys("d.txt", ["plain text"]) == [[0, 0]]


@pytest.mark.parametrize("name", ["tokens", "starts", "lines", "keys", "manifest.json"])
def test_a_damaged_store_is_made_again(tmp_path, cache, name):
    path = write(tmp_path / "a.txt", "some text")
    encoded(path)
    (damaged,) = cache.glob(f"*/{name}")
    write(damaged, b"?" + damaged.read_bytes()[1:])
    assert encoded(path)
    assert documents(prepared(path).corpus) == ["some text"]


def test_two_writers_of_one_store_both_get_it(tmp_path, cache):
    path = write(tmp_path / "a.txt", "some text")
    found = store.prepare([DataFile(path)], ByteTokenizer(), 8, lambda done, total: encoded(path))
    assert documents(found.corpus) == ["some text"]
    assert len(list(cache.iterdir())) == 1


def test_nothing_stays_of_a_refused_file_or_of_a_writer_that_died_long_ago(tmp_path, cache):
    os.utime(write(cache / "old.partial" / "tokens", "half"), (0, 0))
    with pytest.raises(gd.InputError, match="not valid UTF-8"):
        encoded(write(tmp_path / "a.txt", b"caf\xe9"))
    assert not list(cache.iterdir())


def test_a_new_store_clears_away_those_that_were_not_used_for_a_month(tmp_path, cache):
    used, unused, new = (write(tmp_path / f"{text}.txt", text) for text in ("used", "unused", "new"))
    assert all(map(encoded, [used, unused]))
    for manifest in cache.glob("*/manifest.json"):
        os.utime(manifest, (0, 0))
    assert [bool(encoded(path)) for path in (used, new, used, unused)] == [False, True, False, True]


def test_a_cache_that_cannot_be_written_only_gets_a_warning(tmp_path, cache, caplog):
    write(cache, "a file")
    assert documents(prepared(write(tmp_path / "a.txt", "some text")).corpus) == ["some text"]
    assert "will not be kept" in caplog.text


@pytest.mark.parametrize(
    ("name", "unit"),
    [("line.txt", "word "), ("line.json", f'{{"text": "{"word " * 999}"}}')],
    ids=["text", "records"],
)
def test_memory_stays_flat_as_a_file_of_one_line_grows(tmp_path, name, unit):
    def peak(size):
        path = write(tmp_path / name, unit * (size // len(unit)))
        tracemalloc.start()
        try:
            assert len(prepared(path).corpus) > 0.99 * size
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(40 * 2**20) < peak(4 * 2**20) + 2**20
