import pytest
from hypothesis import given
from hypothesis import strategies as st

import gpudrop as gd
from gpudrop.base import rng
from tests.support import VECTORS, reference_key, reference_word

WORDS = st.integers(0, 2**64 - 1)


def test_a_plain_generator_is_splitmix64():
    assert gd.Generator(0).words(2).tolist() == [0xE220A8397B1DCDAF, 0x6E789E6AA1B965F4]


@pytest.mark.parametrize("row", VECTORS["half_drop_masks"]["rows"], ids=lambda row: row["seed"])
def test_the_dropout_stream_has_the_published_words(row):
    words = gd.Generator.for_purpose(row["seed"], rng.Purpose.DROPOUT).words(4)
    assert [f"{word:016x}" for word in words] == row["words"]


@given(WORDS, st.integers(0, 2**64 - 70_001), st.sampled_from([1, 2**15, 2**15 + 1, 70_000]))
def test_words_depend_on_key_and_cursor_alone(key, cursor, count):
    generator = gd.Generator(key, cursor=cursor)
    words = generator.words(count)
    assert generator.cursor == cursor + count
    for index in (0, count // 2, count - 1):
        assert words[index] == reference_word(key, cursor + index)


@given(WORDS)
def test_each_purpose_has_its_own_key(seed):
    assert [rng.key(seed, purpose) for purpose in rng.Purpose] == [
        reference_key(seed, n) for n in range(1, 7)
    ]


def test_a_unit_value_is_the_top_53_bits():
    assert gd.Generator(5).uniform(3).tolist() == [(reference_word(5, c) >> 11) / 2**53 for c in range(3)]


def test_a_cursor_never_wraps():
    generator = gd.Generator(1, cursor=2**64 - 3)
    for count in (3, 2**63):
        with pytest.raises(gd.InputError, match="stream ends"):
            generator.words(count)
    assert generator.words(2).size == 2
    assert generator.words(0).size == 0
    assert generator.cursor == 2**64 - 1


@pytest.mark.parametrize("seed", [-1, 2**64, 1.0, True, "1"])
def test_a_seed_is_64_unsigned_bits(seed):
    with pytest.raises(gd.InputError, match="seed"):
        gd.Generator(seed)
