"""What gpudrop says to a person has none of the words that only its authors know."""

import ast
import inspect
import re
from pathlib import Path

import pytest

import gpudrop as gd
from gpudrop.cli import COMMANDS

# The flag --lanes and the keyword `lanes` are names, and may be said.
PRIVATE = re.compile(r"(other|same) bits|no bit\b|mask data|(?<![-`\w])lanes?\b", re.IGNORECASE)


def texts(node):
    """The string literals of some source but its docstrings, with `{}` for what is filled in."""
    match node:
        case ast.Expr(value=ast.Constant()):
            pass
        case ast.JoinedStr(values=parts):
            yield "".join(part.value if isinstance(part, ast.Constant) else "{}" for part in parts)
        case ast.Constant(value=str(text)):
            yield text
        case _:
            for child in ast.iter_child_nodes(node):
                yield from texts(child)


def private_words(text):
    return [found[0] for found in PRIVATE.finditer(" ".join(text.split()))]


def test_no_message_has_a_private_word():
    files = Path(gd.__file__).parent.rglob("*.py")
    said = [text for file in files for text in texts(ast.parse(file.read_text("utf-8")))]
    sentences = [text for text in said if " " in text]  # a single word is a key or a name
    assert any("--lanes" in text for text in sentences)
    assert list(filter(private_words, sentences)) == []


@pytest.mark.parametrize("command", ["", *COMMANDS])
def test_no_help_has_a_private_word(gpudrop, command):
    status, out, _ = gpudrop(f"{command} --help")
    assert (status, private_words(out)) == (0, [])


def test_no_public_name_s_docstring_has_a_private_word():
    docstrings = {name: inspect.getdoc(getattr(gd, name)) or "" for name in gd.__all__}
    assert [name for name, text in docstrings.items() if private_words(text)] == []
