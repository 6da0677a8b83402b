import numpy as np
import pytest

from gpudrop.data import packing
from gpudrop.data.corpus import PADDING, Corpus
from gpudrop.data.packing import windows_of


def examples(lengths):
    ends = np.cumsum(lengths)
    return Corpus(np.zeros(ends[-1], np.uint8), np.append(0, ends[:-1]), np.ones(ends[-1], bool))


def rows(windows):
    return [row[row != PADDING].tolist() for row in windows.places(range(windows.count), windows.count)]


@pytest.mark.parametrize("seed", range(3))
def test_best_fit_leaves_under_2_percent_as_padding(seed):
    corpus = examples(np.random.default_rng(seed).integers(50, 801, 1000))
    best = windows_of(corpus, 2048)
    assert best.padding < 0.02
    assert best.padding == pytest.approx((best.places(range(best.count), best.count) == PADDING).mean())


def test_the_longest_goes_first_and_each_into_the_fullest_row_that_has_room():
    assert rows(windows_of(examples([2, 5, 1, 4, 3]), 7)) == [
        [0, 1, 2, 3, 4, 5, 6],
        [8, 9, 10, 11, 12, 13, 14],
        [7],
    ]


@pytest.mark.parametrize("seed", range(5))
def test_every_token_is_in_one_row_and_a_document_that_fits_is_whole(monkeypatch, seed):
    monkeypatch.setattr(packing, "DOCUMENTS_AT_ONCE", 7)
    lengths = np.random.default_rng(seed).choice([1, 2, 5, 9, 15, 16, 17, 32, 50], 40)
    corpus = examples(lengths)
    found = rows(windows_of(corpus, 16))
    assert sorted(place for row in found for place in row) == list(range(len(corpus)))
    row_of = {place: number for number, row in enumerate(found) for place in row}
    for start, length in zip(corpus.starts, lengths, strict=True):
        assert length > 16 or row_of[start] == row_of[start + length - 1]
