"""What some data comes to: its figures, and its first records as the model will see them."""

import itertools
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

import msgspec
import numpy as np

from gpudrop.backend.dtypes import HostArray
from gpudrop.data.chat.messages import Span
from gpudrop.data.corpus import PIECE
from gpudrop.data.packing import Windows
from gpudrop.data.splits import Splits
from gpudrop.data.store import Prepared
from gpudrop.data.tokenize.documents import UNCUT, Example, Examples
from gpudrop.data.tokenize.template import ChatTemplate
from gpudrop.data.tokenize.tokenizer import Tokenizer

_QUANTILES = {"shortest": 0, "median": 0.5, "90%": 0.9, "99%": 0.99, "longest": 1}


class DataSummary(msgspec.Struct, frozen=True, kw_only=True):
    """The counts cover the data with any part of it that is held out, but no `--val` file. See docs/results.md."""

    layouts: dict[str, int]
    records: int
    examples_added: int
    tokens: int
    targets: int
    lengths: dict[str, int]
    context: int
    records_cut: int
    targets_cut: int
    records_left_out: int
    validation_tokens: int
    rows: int
    padding: float


@dataclass(frozen=True, kw_only=True)
class Preview:
    """A record's `text`, and the `spans` of it that are learned. It `is_cut` if it has more than a row holds."""

    source: str
    line: int
    text: str
    spans: list[Span]
    is_cut: bool

    @property
    def targets(self) -> list[str]:
        return [self.text[start:end] for start, end in self.spans]


def summarize(splits: Splits, windows: Windows) -> DataSummary:
    """The `windows` are those of the part that is trained on."""
    whole = splits.whole
    tallies = [extent.tally for extent in whole.extents]
    lengths = _lengths(whole)
    plain = (whole.documents(n) for n, file in enumerate(whole.files) if not file.has_records)
    unanswered = sum(len(whole.documents(n)) for n, file in enumerate(whole.files) if file.is_asked)
    return DataSummary(
        layouts=dict(Counter(str(file.layout) for file in whole.files)),
        records=sum(tally.records for tally in tallies) + sum(map(len, plain)),
        examples_added=sum(tally.added for tally in tallies),
        tokens=len(whole.corpus) - unanswered,  # as one token holds the place of each answer
        targets=whole.corpus.targets - unanswered,
        lengths={name: _quantile(lengths, share) for name, share in _QUANTILES.items()},
        context=windows.context,
        records_cut=sum(tally.cut for tally in tallies),
        targets_cut=sum(tally.targets_cut for tally in tallies),
        records_left_out=sum(tally.empty for tally in tallies) + splits.left_out,
        validation_tokens=len(splits.validation or ()),
        rows=windows.count,
        padding=windows.padding,
    )


def previews(whole: Prepared, tokenizer: Tokenizer, context: int | None, count: int) -> list[Preview]:
    """The examples of the first `count` records."""
    context = context or UNCUT
    shown: list[Preview] = []
    for index, file in enumerate(whole.files):
        with ChatTemplate(tokenizer) as template:
            found: Iterator[list[Preview]]
            found = ([_of_document(whole, one, tokenizer, context)] for one in _texts(whole, index))
            if file.is_asked:
                found = ([_of_prompt(whole, one, tokenizer)] for one in whole.documents(index))
            elif file.has_answers:
                records = Examples(tokenizer, template, context).of(file)
                examples = ([_of_example(str(file), one, context) for one in some] for some in records)
                found = itertools.chain(examples, found)
            for _, some in zip(range(count), found, strict=False):
                shown += some
                count -= 1
    return shown


def _texts(whole: Prepared, index: int) -> range:
    """The documents of one of the files that are no examples."""
    documents = whole.documents(index)
    if whole.files[index].has_answers:
        return documents[len(documents) - whole.extents[index].tally.texts :]
    return documents


def _lengths(whole: Prepared) -> Counter[int]:
    """How many documents have each. Examples count as they were before the context cut them."""
    lengths: Counter[int] = Counter()
    for index, extent in enumerate(whole.extents):
        lengths.update(extent.tally.lengths)
        documents = _texts(whole, index)
        for first in documents[::PIECE]:
            lengths.update(np.diff(whole.corpus.bounds(first, min(PIECE, documents.stop - first))).tolist())
    return lengths


def _quantile(counts: Counter[int], share: float) -> int:
    values = sorted(counts)
    so_far = np.cumsum([counts[value] for value in values])
    return values[int(np.searchsorted(so_far, share * so_far[-1]))]


def _of_example(source: str, example: Example, context: int) -> Preview:
    edges = np.flatnonzero(np.diff(example.learned[:context], prepend=False, append=False))
    places = np.append(0, example.ends)[edges].tolist()
    spans = list(zip(places[::2], places[1::2], strict=True))
    is_cut = bool(example.learned[context:].any())
    return Preview(source=source, line=example.line, text=example.text, spans=spans, is_cut=is_cut)


def _of_prompt(whole: Prepared, document: int, tokenizer: Tokenizer) -> Preview:
    first, end = whole.corpus.bounds(document, 1).tolist()
    source, line = whole.source(first, tokenizer)
    text = "".join(tokenizer.decode(whole.corpus.tokens[first : end - 1].tolist()))
    return Preview(source=source, line=line, text=text, spans=[], is_cut=False)


def _of_document(whole: Prepared, document: int, tokenizer: Tokenizer, context: int) -> Preview:
    """One row of it. All but its first token is learned."""

    def spelt(ids: HostArray) -> str:
        return "".join(tokenizer.decode(ids.tolist(), broken="ignore"))

    first, end = whole.corpus.bounds(document, 1).tolist()
    ids = whole.corpus.tokens[first:end][:context]
    source, line = whole.source(first, tokenizer)
    text, start = spelt(ids), len(spelt(ids[:1]))
    spans = [(start, len(text))] if len(ids) > 1 else []
    return Preview(source=source, line=line, text=text, spans=spans, is_cut=end - first > context)
