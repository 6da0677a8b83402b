"""The tokens that some data uses and that a model was never taught. With their rows frozen, it could not learn them.

Pretraining moves the rows of all the tokens that it never meets in the same way, so they end up nearly alike, or zero.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np

from gpudrop.backend.dtypes import FLOAT64, HostArray
from gpudrop.base.errors import InputError
from gpudrop.checkpoints.stored import StoredModel
from gpudrop.data.corpus import Corpus, pieces
from gpudrop.data.tokenize.tokenizer import Tokenizer
from gpudrop.model.architecture import Architecture
from gpudrop.model.layers import Head
from gpudrop.model.lora import token_tables

# A cosine. SmolLM2-135M's <|im_end|> has 0.9999 with another row, 0.991 once it is tuned, and a word has under 0.95.
_ALIKE = 0.995
_FAINT = 0.01  # of the median length of a row
_ROWS_AT_ONCE = 2**11
_MOST_NAMED = 8


def suspects(base: StoredModel, tokenizer: Tokenizer, corpus: Corpus) -> list[int]:
    """The added tokens that the data uses. They hold all that are `untrained`, and take no weights to find."""
    added = {*tokenizer.added, *range(base.config.vocab_size, tokenizer.vocab_size)}
    if not added:
        return []
    is_used = np.zeros(tokenizer.vocab_size, bool)
    for piece in pieces(corpus.tokens):
        is_used[piece] = True
    return sorted(token for token in added if is_used[token])


def untrained(model: Architecture, base: StoredModel, tokens: Sequence[int]) -> list[int]:
    """Those of the `tokens` that have no row of their own in some table. The host decides it, in float64."""
    if not tokens:
        return []
    weights, found = base.weights(), set[int]()
    for name, weight in model.weights.items():
        if weight.role == "table" and not weight.aside and name in weights:
            found.update(_without_rows(weights[name], np.array(tokens)).tolist())
    return sorted(found)


def with_rows(model: Architecture, tokens: Iterable[int]) -> Architecture:
    """Its adapter, if it has one, trains the rows of these tokens too."""
    if model.adapter is None:
        return model
    return replace(model, adapter=model.adapter.with_tokens(tokens))


def check_not_frozen(model: Architecture, tokens: Sequence[int], tokenizer: Tokenizer) -> None:
    """A frozen head cannot give untrained tokens, and a frozen embedding cannot tell two of them apart."""
    needed = set()
    for layer in token_tables(model.outline):
        if len(tokens) > 1 or (tokens and isinstance(layer, Head)):
            needed.add(layer.table if layer.new_rows is None else layer.new_rows)
    for glob in model.freeze:
        if any(model.weights[name] in needed for name in model.outline.matching(glob)):
            refusal = f"--freeze {glob} would keep the model from learning {named(tokens, tokenizer)}, which"
            refusal += " the data uses and the model was never taught; leave it out"
            if model.adapter is None:
                raise InputError(
                    f"{refusal}, or give --lora 16 in its place, which trains only those tokens' embeddings"
                )
            raise InputError(f"{refusal}, as an adapter trains only those tokens' embeddings")


def named(tokens: Sequence[int], tokenizer: Tokenizer) -> str:
    names = []
    for token in tokens[:_MOST_NAMED]:
        if token in tokenizer.added:
            names.append(repr(tokenizer.spelling(token).decode(errors="replace")))
        else:
            names.append(f"id {token}")
    if len(tokens) > _MOST_NAMED:
        return f"{', '.join(names)} and {len(tokens) - _MOST_NAMED:,} more"
    return ", ".join(names)


def _without_rows(table: HostArray, tokens: HostArray) -> HostArray:
    """Those that lie beyond a table, or whose row is next to nothing, or is the twin of another."""
    held = tokens[tokens < len(table)]
    directions, _ = _directions(table[held])
    alike, lengths = np.zeros(len(held), int), np.empty(len(table))
    for first in range(0, len(table), _ROWS_AT_ONCE):
        some = slice(first, first + _ROWS_AT_ONCE)
        others, lengths[some] = _directions(table[some])
        alike += (directions @ others.T > _ALIKE).sum(axis=1)
    is_faint = lengths[held] <= _FAINT * np.median(lengths)
    return np.concatenate([held[is_faint | (alike > 1)], tokens[tokens >= len(table)]])


def _directions(rows: HostArray) -> tuple[HostArray, HostArray]:
    """And the lengths. A row that is zero, or is not finite, has no direction."""
    rows = rows.astype(FLOAT64)
    with np.errstate(invalid="ignore"):
        lengths = np.linalg.norm(rows, axis=1)
        return rows / lengths[:, None], lengths
