import gzip
import json
import os
import struct
import subprocess
import sys

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest

import gpudrop as gd
from gpudrop.data.read import formats, text
from gpudrop.data.tokenize.tokenizer import END, ByteTokenizer, Conventions, NoTokenizer
from tests.data.tools import chat, documents, expand, jsonl, prepared, write

TEXTS = ["Café, 日本語", "one\u2028record\x85still", "two\nlines 🙂"]
RECORDS = [{"id": number, "text": text} for number, text in enumerate(TEXTS)]
CLEAN = jsonl(RECORDS)
SAVED = {
    "clean.jsonl": CLEAN.encode(),
    "with a mark.jsonl": CLEAN.encode("utf-8-sig"),
    "windows.JSONL": CLEAN.replace("\n", "\r\n").encode(),
    "blank lines.ndjson": ("\n" + CLEAN.replace("\n", "\n \n\n")).encode(),
    "no last newline.jsonl": CLEAN.rstrip("\n").encode(),
    "powershell é.jsonl": CLEAN.replace("\n", "\r\n").encode("utf-16"),
    "joined.jsonl": b"".join(jsonl([record]).encode("utf-8-sig") for record in RECORDS),
    "packed.jsonl.gz": gzip.compress(CLEAN.encode()),
    "lines.json": CLEAN.encode(),
    "array.json": json.dumps(RECORDS).encode(),
    "indented.json": json.dumps(RECORDS, indent=2).encode(),
}


@pytest.mark.parametrize("piece", [7, text.PIECE_BYTES])
@pytest.mark.parametrize("name", SAVED)
def test_records_read_the_same_however_they_were_saved(tmp_path, monkeypatch, name, piece):
    monkeypatch.setattr(text, "PIECE_BYTES", piece)
    monkeypatch.setattr("gpudrop.data.store.home", lambda: tmp_path / "cache")
    assert documents(prepared(write(tmp_path / name, SAVED[name])).corpus) == [text + END for text in TEXTS]


def test_a_c_locale_gives_the_same_tokens(tmp_path):
    path = write(tmp_path / "data.jsonl", CLEAN)
    program = f"from tests.data.tools import prepared; print(prepared({str(path)!r}).corpus.identity)"
    ascii_only = {
        "LC_ALL": "C",
        "PYTHONCOERCECLOCALE": "0",
        "PYTHONUTF8": "0",
        "XDG_CACHE_HOME": str(tmp_path),
    }
    found = subprocess.check_output([sys.executable, "-c", program], env=os.environ | ascii_only, text=True)
    assert found.strip() == prepared(path).corpus.identity


@pytest.mark.parametrize(
    ("third", "cause"),
    [
        (b'{"text": "caf\xe9"}', "byte 0xe9 is not valid UTF-8"),
        (b'{"text": "torn', "not valid JSON"),
        (b'{"text": "open"', "not valid JSON"),
        (b"{'text': 'python'}", "not valid JSON .*double quotes"),
        (b'{"body": "x"}', r"cannot tell which field is which \(it has 'body'\)"),
        (b'{"text": ["a"]}', "'text' must be a string, not a list"),
        (b'{"prompt": null, "completion": "a"}', "the field 'prompt' is missing"),
        (b'"bare"', "must be an object with named fields, not a string"),
        (b'{"text": "\\ud83d"}', "not a character"),
        (b'{"text": "x", "n": ' + b"9" * 5000 + b"}", "thousands of digits"),
        (b'{"text": "x", "n": ' + b"[" * 64 + b"]" * 64 + b"}", "nested more than 64 deep"),
        (b'{"n":' * 100_000, "nested more than 64 deep"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_a_bad_record_is_refused_with_its_line_before_any_run_is_made(tmp_path, third, cause):
    path = write(tmp_path / "my data.jsonl", b'{"text": "a"}\r\n\r\n' + third + b'\r\n{"text": "b"}\r\n')
    with pytest.raises(gd.InputError, match=rf"my data\.jsonl, line 3: .*{cause}"):
        gd.train(path, out=tmp_path / "run", device="cpu")
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('[{"text": "a"}\n{"text": "b"}]', "line 2: the array needs a comma"),
        ('[{"text": "a"},\n', "line 2: this is not valid JSON"),
        ("[]", "holds no records"),
        (jsonl([{"body": "a"}]), r"it has 'body'\); name the prompt .* with --prompt-field .* --text-field"),
        (jsonl([{"prompt": "a"}]), "line 1: the field 'completion' is missing"),
        (jsonl([{"messages": [{"role": "user"}]}]), "line 1: in message 1, the field 'content' is missing"),
        (jsonl([chat(None)]), "in message 1, the field 'content' is missing"),
        (
            jsonl([{"messages": [{"role": "gpt", "content": "a"}]}]),
            "line 1: .*role must be one of .*not 'gpt'",
        ),
        (jsonl([chat(*"a" * 1025)]), "1,025 messages, and the most is 1,024"),
        (jsonl([{"text": ""}]), "every text in it is empty"),
        (jsonl([chat("no answer")]), "has nothing to learn"),
    ],
    ids=lambda value: value[:24],
)
def test_records_of_no_use_are_refused_with_the_cause(tmp_path, content, message):
    with pytest.raises(gd.InputError, match=rf"data\.json.*{message}"):
        prepared(write(tmp_path / "data.json", content))


def test_a_record_beyond_the_limit_is_refused_without_reading_on(tmp_path):
    pieces = iter(['\n{"text": "', *["x" * 2**20] * 100])
    with pytest.raises(gd.InputError, match="line 2: the record is longer than 16,777,216 characters"):
        list(formats.json_values(tmp_path, pieces))
    assert len(list(pieces)) > 80


def test_parquet_gives_the_tokens_of_the_same_jsonl_and_names_a_bad_row(tmp_path, monkeypatch):
    path = tmp_path / "data.parquet"
    for records in (RECORDS, [chat("Hi", "Héllo")], [{"prompt": "a", "completion": "b"}]):
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), path)
        expected = prepared(write(tmp_path / "data.jsonl", jsonl(records)))
        assert prepared(path).corpus.identity == expected.corpus.identity
    pyarrow.parquet.write_table(pyarrow.table({"body": [None] * 300 + [b"a"]}), path)
    with pytest.raises(gd.InputError, match="row 301: the field 'body' holds bytes, and not text"):
        prepared(path, text_field="body")
    with pytest.raises(gd.InputError, match=r"cannot read .* as Parquet"):
        prepared(write(path, path.read_bytes()[:-5]))
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    with pytest.raises(gd.InputError, match=r'pip install "\.\[parquet\]"'):
        prepared(path)


def test_folders_and_globs_give_their_files_in_one_order(tmp_path, caplog):
    names = ["B.txt", "a/z.jsonl.gz", "a.txt", "c [1].md"]
    for name in [*names, "cover.png", ".git/notes.txt", "run/run.json", "run/metrics.jsonl"]:
        write(tmp_path / name, "text")
    write(tmp_path / "blank.txt", " \n")
    assert expand([str(tmp_path)]) == [tmp_path / name for name in names]
    assert "left out: 1, such as" in caplog.text
    assert expand([f"{tmp_path}/**/*.txt", f"{tmp_path}/c [1].md"]) == [
        tmp_path / names[n] for n in (0, 2, 3)
    ]
    with pytest.raises(gd.InputError, match=r"there is no data in .*\*\.py"):
        expand([f"{tmp_path}/*.py"])
    with pytest.raises(gd.InputError, match="not an ordinary file"):
        expand([os.devnull])


def test_a_glob_may_begin_with_a_folder_that_has_brackets(tmp_path):
    path = write(tmp_path / "notes [old]" / "a.txt", "text")
    assert expand([str(path.parent / "*.txt")]) == [path]
    with pytest.raises(gd.InputError, match=r"cannot read .*gone\.txt"):
        expand([str(path.parent / "gone.txt")])


@pytest.mark.posix("they make symbolic links")
def test_a_folder_gives_what_it_links_to_once(tmp_path):
    write(tmp_path / "elsewhere" / "b.txt", "text")
    data = write(tmp_path / "data" / "a.txt", "text").parent
    for link, target in {"more": "../elsewhere", "same": "../elsewhere", "circle": "."}.items():
        (data / link).symlink_to(target)
    assert expand([str(data)]) == [data / "a.txt", data / "more" / "b.txt"]


@pytest.mark.parametrize(
    ("name", "message"), [("a.jsonl.xz", "must be unpacked"), ("a.DOCX", "save it as text or JSONL")]
)
def test_a_format_that_is_not_read_is_refused_as_such(tmp_path, name, message):
    with pytest.raises(gd.InputError, match=message):
        prepared(write(tmp_path / name, b"\xb5\0"))


def llm_c(magic, version, ids):
    return struct.pack("<3i", magic, version, len(ids)).ljust(1024, b"\0") + ids.tobytes()


def test_token_files_keep_their_ids_through_the_store(tmp_path, monkeypatch):
    monkeypatch.setattr(formats, "_PIECE", 3)
    short, long = np.array([5, 65_535, 0, 9], "<u2"), np.array([65_535, 65_536, 70_000, 1], "<u4")
    np.save(tmp_path / "wide.npy", long.astype(">i8"))
    np.save(tmp_path / "rows.npy", long.reshape(2, 2))
    write(tmp_path / "nanogpt.bin", short.tobytes())
    write(tmp_path / "gpt2.bin", llm_c(20240520, 1, short))
    write(tmp_path / "llama3.bin", llm_c(20240801, 7, long))
    names = ["nanogpt.bin", "gpt2.bin", "llama3.bin", "wide.npy", "rows.npy"]
    corpus = prepared(*(tmp_path / name for name in names), tokenizer=NoTokenizer(70_001)).corpus
    assert corpus.tokens.tolist() == [*short, *short, *long, *long, *long]
    assert corpus.starts.tolist() == [0, 4, 8, 12, 16, 18]
    assert corpus.batch(np.array([[8, 9, 10, 11]])).inputs.tolist() == [long.tolist()]


def test_an_end_token_ends_a_document_of_a_token_file(tmp_path, monkeypatch):
    monkeypatch.setattr(formats, "_PIECE", 3)
    path = write(tmp_path / "ids.bin", np.array([97, 98, 256, 99, 256, 100], "<u2").tobytes())
    corpus = prepared(path, tokenizer=ByteTokenizer(Conventions(specials={"eos_token": END}))).corpus
    assert documents(corpus) == [f"ab{END}", f"c{END}", "d"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.bin", b"\x01\0\x02", "is damaged"),
        ("a.bin", b"", "is empty"),
        ("a.bin", b"\x01\0\0\x01", "token 2: the id is 256, but the ids are 0 to 255"),
        ("a.bin", np.arange(100, dtype="<u4").tobytes(), "32 bits"),
        ("a.bin", llm_c(20240520, 1, np.ones(4, "<u2"))[:-2], "is damaged"),
        ("a.bin", llm_c(20240520, 2, np.ones(4, "<u2")), "version 2"),
        ("a.bin.gz", gzip.compress(b"\1\0"), "unpacked first"),
        ("a.npy", b"text", "not a .npy file"),
        ("a.npy", np.ones(3), "holds float64"),
        ("a.npy", np.array([1, -1]), "token 2: the id is -1"),
    ],
    ids=range(10),
)
def test_a_bad_token_file_is_refused_with_the_cause(tmp_path, name, content, message):
    (write if isinstance(content, bytes) else np.save)(tmp_path / name, content)
    with pytest.raises(gd.InputError, match=f"{name}.*{message}"):
        prepared(tmp_path / name)
