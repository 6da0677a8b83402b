"""Commands that a person can paste."""

import os
import re
import shlex


def command_line(command: str, folder: str | os.PathLike[str], *flags: object) -> str:
    folder = os.fspath(folder)
    path = os.path.join(os.curdir, folder) if folder.startswith("-") else folder
    return " ".join(["gpudrop", command, quoted(path), *(quoted(str(flag)) for flag in flags)])


def code_flags(code: object) -> list[object]:
    """Code that was given as a function has no place on a command line."""
    return ["--code", os.fspath(code)] if isinstance(code, str | os.PathLike) else []


def quoted(word: str) -> str:
    if os.name != "nt":
        return shlex.quote(word)
    if re.fullmatch(r"[\w\\/:.-][\w\\/:.@=-]*", word):
        return word
    # Both of Windows' shells take double quotes. Within them a quote is doubled, and so is a backslash before one.
    return '"' + re.sub(r'(\\+)(?="|\Z)', r"\1\1", word).replace('"', '""') + '"'
