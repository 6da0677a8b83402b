import codecs
import gzip

import pytest

import gpudrop as gd
from gpudrop.data.read import text
from gpudrop.data.read.text import read_text
from gpudrop.data.tokenize.tokenizer import ByteTokenizer

CLEAN = "Café, 日本語\n\n🙂 and\u2028more\nno last newline"
MARKS = {
    "utf-8": codecs.BOM_UTF8,
    "utf-16-le": codecs.BOM_UTF16_LE,
    "utf-16-be": codecs.BOM_UTF16_BE,
    "utf-32-le": codecs.BOM_UTF32_LE,
    "utf-32-be": codecs.BOM_UTF32_BE,
}


@pytest.fixture(params=[5, 6, 7, text.PIECE_BYTES])
def read(request, tmp_path, monkeypatch):
    """Reads some bytes as a file. Small pieces cut characters and line endings in two."""
    monkeypatch.setattr(text, "PIECE_BYTES", request.param)

    def read(content: bytes) -> str:
        path = tmp_path / "my text.txt"
        path.write_bytes(content)
        return "".join(read_text(path))

    return read


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_every_way_of_saving_a_text_reads_the_same(read, newline):
    saved = CLEAN.replace("\n", newline)
    assert read(saved.encode()) == CLEAN
    for encoding, mark in MARKS.items():
        assert read(mark + saved.encode(encoding)) == CLEAN


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("one\r\ntwo\r\ncafé au lait".encode("cp1252"), "line 3: byte 0xe9 is not valid UTF-8"),
        (b"four\r\xff", "line 2: byte 0xff"),
        (b"one\n" + "日".encode()[:2], "line 2: .*unexpected end of data"),
        (codecs.BOM_UTF16_LE + "a\nb".encode("utf-16-le") + b"c", "line 2: .*not valid UTF-16-LE"),
        ("text".encode("utf-16-le"), "line 1: .*UTF-16 with no byte-order mark"),
        (b"one\ntwo\n\0", "line 3: a NUL byte"),
        (b"", "is empty"),
        (codecs.BOM_UTF8 + b" \r\n", "is empty"),
    ],
)
def test_a_file_that_is_not_text_is_refused_with_its_line_and_cause(read, content, message):
    with pytest.raises(gd.InputError, match=rf"my text\.txt.*{message}"):
        read(content)


def test_a_missing_file_is_refused_by_name(tmp_path):
    with pytest.raises(gd.InputError, match=r"cannot read .*gone\.txt: No such file"):
        list(read_text(tmp_path / "gone.txt"))


def test_gzip_is_unpacked_and_a_torn_one_is_refused(read):
    packed = gzip.compress(CLEAN.encode("utf-16"))
    assert read(packed) == CLEAN
    with pytest.raises(gd.InputError, match=r"my text\.txt is a damaged gzip file"):
        read(packed[:-9])


def test_decoding_holds_a_character_back_until_it_is_whole():
    tokenizer = ByteTokenizer()
    ids = tokenizer.encode("é🙂").tolist()
    assert list(tokenizer.decode(ids)) == ["é", "🙂"]
    assert "".join(tokenizer.decode([0xFF, *ids[:-1]])) == "\ufffdé\ufffd"
