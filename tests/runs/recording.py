"""A record of the calls that change a folder, and what a power cut after any of them may leave of it.

The record is read off the real folder, which is looked at before each call that opens, renames, removes or syncs. So
it has every change, whoever made it, a library's C code included. A sync counts only if it goes through `os.fsync`.

A file's bytes last once it is synced, and a name once its folder is. Any other change may be lost, whatever became of
the earlier and the later ones, and any other write may be torn.
"""

import itertools
import operator
import os
import random
import shutil
import sys
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import gpudrop
from gpudrop.base import disk

STALE = b"\xa5"  # stands for what a sector held before it was this file's
_EVENTS = {"open", "os.link", "os.mkdir", "os.remove", "os.rename", "os.rmdir", "os.symlink", "os.truncate"}
_PACKAGE = Path(gpudrop.__file__).parent
_WAYS_TO_TEAR = 6


class Name(NamedTuple):
    """A file or folder is made, renamed or removed. A place is a folder's inode and a name in it."""

    inode: int
    old: tuple[int, str] | None
    new: tuple[int, str] | None

    @property
    def synced_with(self):
        return (self.new or self.old)[0]


class Write(NamedTuple):
    inode: int
    content: bytes  # all of it, as it then was

    @property
    def synced_with(self):
        return self.inode


class Sync(NamedTuple):
    inode: int
    site: tuple[str, ...]  # the lines that led to it: in disk.py, and the one that called on disk.py


class Report(NamedTuple):
    """The program tells its user that something is saved."""

    what: object


_active = []


def _audit(event, details):
    if _active and event in _EVENTS:
        _active[0].look()


sys.addaudithook(_audit)


class Recording:
    """`calls` are those of `work(report)` under the folder `root`. What was there before them lasts."""

    def __init__(self, root, work):
        self.root, self.calls = root, []
        self._names, self._contents, self._folders = {}, {}, set()
        self._held = {}  # each inode is kept open, so that its number is not used again
        self._is_looking, self._fsync = False, os.fsync
        self._top = root.stat().st_ino
        self.look()
        self._before, self.calls = self.calls, []
        _active.append(self)
        try:
            with mock.patch.object(os, "fsync", self._sync):
                work(self._report)
            self.look()
        finally:
            _active.clear()
            for descriptor in self._held.values():
                os.close(descriptor)

    def look(self):
        if self._is_looking:
            return
        self._is_looking = True
        try:
            names = dict(self._walk(self.root, self._top))
            gone = {inode: place for place, inode in self._names.items() if names.get(place) != inode}
            for place, inode in names.items():
                if self._names.get(place) != inode:
                    self.calls.append(Name(inode, gone.pop(inode, None), place))
            self.calls += [Name(inode, place, None) for inode, place in gone.items() if place not in names]
            self._names = names
            for inode in names.values():
                if inode not in self._folders:
                    self._look_into(inode)
        finally:
            self._is_looking = False

    def unsynced(self, count, without=None):
        """The changes among the first `count` calls that may not last, by their index. A site may be left out."""
        waiting = {}
        for index, call in enumerate(self.calls[:count]):
            if isinstance(call, Name | Write):
                waiting.setdefault(call.synced_with, []).append(index)
            elif isinstance(call, Sync) and call.site != without:
                waiting.pop(call.inode, None)
        return sorted(index for indices in waiting.values() for index in indices)

    def reports(self, count):
        return tuple(call.what for call in self.calls[:count] if isinstance(call, Report))

    def cut(self, count, lost=(), torn=None):
        """What is left after `count` calls, as each path's bytes, or None for a folder.

        The changes at the indices `lost` never reached the disk. `torn` has a seed for each write that did in part.
        """
        places, contents = {}, {}
        for index, call in enumerate([*self._before, *self.calls[:count]], -len(self._before)):
            if index in lost:
                continue
            if isinstance(call, Write):
                content = call.content
                if torn and index in torn:
                    content = _tear(contents.get(call.inode, b""), content, torn[index])
                contents[call.inode] = content
            elif isinstance(call, Name) and places.get(call.new) not in self._folders:
                places = {place: inode for place, inode in places.items() if inode != call.inode}
                if call.new is not None:
                    places[call.new] = call.inode
        return dict(self._tree(places, contents, self._top, Path()))

    def random_cut(self, count, chance):
        """Half of the cuts spoil one change alone, which is when a reader is most easily fooled."""
        unsynced, kept = self.unsynced(count), chance.choice([0, 0.3, 0.6, 0.9])
        if unsynced and chance.random() < 0.5:
            unsynced, kept = [chance.choice(unsynced)], 0
        lost, torn = set(), {}
        for index in unsynced:
            if isinstance(self.calls[index], Write) and chance.random() < 0.4:
                torn[index] = index * _WAYS_TO_TEAR + chance.randrange(_WAYS_TO_TEAR)
            elif chance.random() >= kept:
                lost.add(index)
        return self.cut(count, lost, torn)

    def torn_cuts(self):
        """After the last call, each write that is not synced is torn in each way, and all else is kept."""
        count = len(self.calls)
        for index, way in itertools.product(self.unsynced(count), range(_WAYS_TO_TEAR)):
            if isinstance(self.calls[index], Write):
                yield self.cut(count, torn={index: index * _WAYS_TO_TEAR + way})

    def _walk(self, folder, inode):
        for entry in sorted(os.scandir(folder), key=lambda entry: entry.name):
            status = entry.stat(follow_symlinks=False)
            assert not entry.is_symlink(), "links are not simulated"
            assert entry.is_dir() or status.st_nlink == 1, "links are not simulated"
            if status.st_ino not in self._held:
                self._held[status.st_ino] = os.open(entry, os.O_RDONLY)
            yield (inode, entry.name), status.st_ino
            if entry.is_dir():
                self._folders.add(status.st_ino)
                yield from self._walk(entry, status.st_ino)

    def _look_into(self, inode):
        descriptor = self._held[inode]
        content = os.pread(descriptor, os.fstat(descriptor).st_size, 0)
        if content != self._contents.get(inode, b""):
            self._contents[inode] = content
            self.calls.append(Write(inode, content))

    def _sync(self, descriptor):
        self.look()
        inode = os.fstat(descriptor).st_ino
        if inode == self._top or inode in self._held:
            self.calls.append(Sync(inode, _site()))
        self._fsync(descriptor)

    def _report(self, what):
        self.look()
        self.calls.append(Report(what))

    def _tree(self, places, contents, folder, path):
        for (home, name), inode in sorted(places.items()):
            if home != folder:
                continue
            if inode in self._folders:
                yield path / name, None
                yield from self._tree(places, contents, inode, path / name)
            else:
                yield path / name, contents.get(inode, b"")


def read_tree(root):
    tree = {}
    for path in root.rglob("*"):
        tree[path.relative_to(root)] = path.read_bytes() if path.is_file() else None
    return tree


def write_tree(root, tree):
    for path in root.iterdir():
        if path.is_dir():
            shutil.rmtree(path)
        else:
            path.unlink()
    for path, content in sorted(tree.items()):
        if content is None:
            (root / path).mkdir()
        else:
            (root / path).write_bytes(content)


def _tear(old, new, seed):
    """It is cut short, or some of its sectors hold zeros or stale bytes. An append harms no earlier byte."""
    chance, torn = random.Random(seed), bytearray(new)
    safe = sum(itertools.takewhile(bool, map(operator.eq, old, new)))  # the bytes that both begin with
    filler = [None, b"\0", STALE][seed % 3]
    if filler is None:
        return new[: chance.randint(safe, len(new))]
    sector = chance.choice([64, 512, 4096])
    for start in range(safe, len(new), sector):
        if chance.random() < 0.5:
            torn[start : start + sector] = filler * len(new[start : start + sector])
    return bytes(torn)


def _site():
    frame, lines = sys._getframe(), []
    while frame is not None:
        file = Path(frame.f_code.co_filename)
        if file.is_relative_to(_PACKAGE):
            lines.append(f"{file.relative_to(_PACKAGE).as_posix()}:{frame.f_lineno}")
            if file != Path(disk.__file__):
                break
        frame = frame.f_back
    return tuple(reversed(lines))
