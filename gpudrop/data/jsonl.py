"""The values of a JSONL file or of a JSON array, one at a time, each with the line on which it begins."""

import json
import re
from collections.abc import Iterator
from pathlib import Path

from gpudrop.base.errors import InputError

MOST_CHARACTERS = 2**24  # of a record
MOST_DEPTH = 64

_SPACE = re.compile(r"[\s\ufeff]*")  # files that were joined keep their byte-order marks
_DECODER = json.JSONDecoder()


def json_values(path: Path, text: Iterator[str]) -> Iterator[tuple[int, object]]:
    scanner = _Scanner(path, text)
    while scanner.peek():
        if not scanner.take("["):
            yield scanner.value()
            continue
        while not scanner.take("]"):
            yield scanner.value()
            if not scanner.take(",") and scanner.peek() != "]":
                raise scanner.refusal("the array needs a comma or its closing bracket here")


class _Scanner:
    """It holds little more than one record, however long the file or its lines."""

    def __init__(self, path: Path, pieces: Iterator[str]) -> None:
        self._path, self._pieces = path, pieces
        self._text, self._at, self._line = "", 0, 1

    def peek(self) -> str:
        """The next character that is not a space, or none at the end."""
        while True:
            space = _SPACE.match(self._text, self._at)
            self._move_to(space.end() if space else self._at)
            if self._at < len(self._text) or not self._read_more():
                return self._text[self._at : self._at + 1]

    def take(self, character: str) -> bool:
        found = self.peek() == character
        self._at += found
        return found

    def value(self) -> tuple[int, object]:
        self.peek()
        value, end = self._decode()
        if end - self._at > MOST_CHARACTERS:
            raise self._too_long()
        if is_too_deep(value):
            raise self._too_deep()
        line = self._line
        self._move_to(end)
        return line, value

    def refusal(self, cause: str) -> InputError:
        return InputError(f"{self._path}, line {self._line}: {cause}")

    def _decode(self) -> tuple[object, int]:
        while True:
            try:
                return _DECODER.raw_decode(self._text, self._at)
            except RecursionError:
                raise self._too_deep() from None
            except json.JSONDecodeError as error:
                # No token spans two lines, so an error with a line's end after it is not for want of text.
                if self._text.find("\n", error.pos) < 0:
                    if len(self._text) - self._at > MOST_CHARACTERS:
                        if error.msg.startswith("Unterminated") or error.pos > len(self._text) - 16:
                            raise self._too_long() from None
                    elif self._read_more():
                        continue
                raise self._broken(error) from None
            except ValueError:
                raise self.refusal("the record holds a number with thousands of digits") from None

    def _read_more(self) -> bool:
        """Several times what is held, so that a long record is parsed only a few times over."""
        held = self._text[self._at :]
        pieces, size = [], len(held)
        for piece in self._pieces:
            pieces.append(piece)
            if (size := size + len(piece)) > min(4 * len(held), MOST_CHARACTERS):
                break
        if pieces:
            self._text, self._at = "".join([held, *pieces]), 0
        return bool(pieces)

    def _move_to(self, place: int) -> None:
        self._line += self._text.count("\n", self._at, place)
        self._at = place

    def _broken(self, error: json.JSONDecodeError) -> InputError:
        later = self._text.count("\n", self._at, error.pos)
        near = self._text[max(self._at, error.pos - 20) : error.pos + 20]
        cause = error.msg.removesuffix(" at").removesuffix(" starting")
        where = f" on line {self._line + later}" if later else ""
        return self.refusal(f"this is not valid JSON ({cause}{where}, near {near!r})")

    def _too_long(self) -> InputError:
        return self.refusal(f"the record is longer than {MOST_CHARACTERS:,} characters; split it")

    def _too_deep(self) -> InputError:
        return self.refusal(f"the record is nested more than {MOST_DEPTH} deep")


def is_too_deep(value: object) -> bool:
    level = [value]
    for _ in range(MOST_DEPTH):
        inside = (
            one.values() if isinstance(one, dict) else one for one in level if isinstance(one, dict | list)
        )
        level = [child for children in inside for child in children if isinstance(child, dict | list)]
        if not level:
            return False
    return True
