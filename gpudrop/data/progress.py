"""Progress through a list of files, in bytes."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from functools import partial

from gpudrop.data.files import DataFile
from gpudrop.data.text import Seen

Progress = Callable[[int, int], None]  # is told the work done and its total, and 0 at the start of each pass


def unwatched(done: int, total: int) -> None:
    """The progress that nobody follows."""


def through(files: Sequence[DataFile], progress: Progress) -> Iterator[tuple[DataFile, Seen]]:
    """Each file, with what its reader reports to."""
    *firsts, total = itertools.accumulate((file.size() for file in files), initial=0)

    def seen(first: int, done: int) -> None:
        if done:
            progress(first + done, total)

    progress(0, total)
    for file, first in zip(files, firsts, strict=True):
        yield file, partial(seen, first)
