"""Cutting a long text into pieces that a tokenizer can take apart, at places that no token spans."""

import re
from collections.abc import Iterable, Iterator

from gpudrop.data.tokenizer import Piece

PIECE_CHARACTERS = 2**14
# The last place before a lone space, or failing that after a lone line end, or before a special token.
_PLACES = [re.compile(rf".*{place}", re.DOTALL) for place in (r"[^\s>](?= [^\s<])", r"\S\n(?=\S)", r".(?=<)")]


def cut(text: Iterable[str]) -> Iterator[Piece]:
    """The places depend on the text alone, and not on the parts in which it comes."""
    held, continues = "", False
    for part in text:
        held, at = held + part, 0
        while len(held) - at > PIECE_CHARACTERS:
            end = at + PIECE_CHARACTERS
            found = (place.match(held, at, end) for place in _PLACES)
            end = next((match.end() for match in found if match), end)
            yield Piece(held[at:end], continues)
            at, continues = end, True
        held = held[at:]
    if held:
        yield Piece(held, continues)
