"""Reads the text of a PTX module. It knows the syntax, and nothing of what instructions mean."""

import math
import re
from dataclasses import dataclass
from typing import NamedTuple

from .errors import EmulatorError


class Variable(NamedTuple):
    space: str  # param, shared, local, const or global
    name: str
    size: int | None  # None for the array that names dynamic shared memory
    alignment: int
    initial: bytes


class Registers(NamedTuple):
    type: str
    names: list[str]


class Label(NamedTuple):
    name: str


class Statement(NamedTuple):
    guard: str | None  # a predicate, perhaps after a "!"
    opcode: str
    operands: list[str]
    text: str


@dataclass
class Function:
    name: str
    results: list[Variable]
    parameters: list[Variable]
    max_threads: int | None
    source: str

    def body(self):
        """Declarations, labels and statements, with a nested list for each nested scope."""
        scopes = [[]]
        for opening, closing, label, text in _ITEM.findall(self.source):
            if opening:
                scopes.append([])
            elif closing:
                scope = scopes.pop()
                scopes[-1].append(scope)
            elif label:
                scopes[-1].append(Label(label))
            elif not text.startswith(".pragma"):
                scopes[-1].append(_item(" ".join(text.split())))
        return scopes[0]


@dataclass
class Module:
    target: int
    functions: dict[str, Function]
    variables: list[Variable]


_COMMENT = re.compile(r"//.*|/\*[\s\S]*?\*/|^\s*\.(?:loc|file)\s.*", re.MULTILINE)
_FUNCTION = re.compile(
    r"\.(?:entry|func)\s*(?:\((?P<results>[^)]*)\))?\s*(?P<name>[\w$]+)\s*(?:\((?P<parameters>[^)]*)\))?"
    r"(?P<directives>[^{;]*)\{"
)
_MODULE_VARIABLE = re.compile(
    r"^(?:\.(?:visible|weak|extern)\s+)?(\.(?:shared|const|global)\s[^;]*);", re.MULTILINE
)
_VARIABLE = re.compile(
    r"\.(?P<space>param|shared|local|const|global)\s+(?:\.align\s+(?P<alignment>\d+)\s+)?\.[usfb](?P<bits>\d+)\s+"
    r"(?:\.ptr[^,]*?\.align\s+\d+\s+)?(?P<name>[\w$]+)(?:\[(?P<count>\d*)\])?(?:\s*=\s*(?P<initial>.*))?",
    re.DOTALL,
)
_ITEM = re.compile(r"\s*(?:(\{)|(\})|([\w$]+)\s*:(?!:)|([^;\s][^;]*);)")
_STATEMENT = re.compile(r"(?:@(\S+) )?([\w.:]+) ?(.*)")
_OPERAND = re.compile(r"(?:\{[^}]*\}|\([^)]*\)|[^,])+")


def parse(text):
    text = _COMMENT.sub("", text)
    functions, between, position = {}, [], 0
    while header := _FUNCTION.search(text, position):
        between.append(text[position : header.start()])
        position = _end_of_scope(text, header.end())
        functions[header["name"]] = _function(header, text[header.end() : position - 1])
    outside = "\n".join([*between, text[position:]])
    variables = [_variable(declaration) for declaration in _MODULE_VARIABLE.findall(outside)]
    return Module(int(re.search(r"\.target\s+sm_(\d+)", text)[1]), functions, variables)


def elements(operand):
    """The parts of "{a, b}" or "(a, b)". Any other operand is its own one part."""
    return [part.strip() for part in operand.strip("{}()").split(",") if part.strip()]


def number(text):
    """The bits of an integer or hexadecimal floating-point literal."""
    if text[:2] in ("0f", "0F", "0d", "0D"):
        return int(text[2:], 16)
    return int(text.rstrip("U"), 0)


def _end_of_scope(text, position):
    depth = 1
    for brace in re.compile("[{}]").finditer(text, position):
        depth += 1 if brace[0] == "{" else -1
        if depth == 0:
            return brace.end()
    raise EmulatorError("bad module", "a function's body never ends")


def _function(header, source):
    results, parameters = (
        [*map(_variable, elements(header[part] or ""))] for part in ("results", "parameters")
    )
    bound = re.search(r"\.(?:maxntid|reqntid)\s+([\d, ]+)", header["directives"])
    max_threads = math.prod(map(int, elements(bound[1]))) if bound else None
    return Function(header["name"], results, parameters, max_threads, source)


def _variable(text):
    match = _VARIABLE.fullmatch(text)
    if not match or "generic(" in text:
        raise EmulatorError("unknown instruction", f"cannot read the declaration `{text[:200]}`")
    width = int(match["bits"]) // 8
    size = None if match["count"] == "" else width * int(match["count"] or 1)
    values = (number(value) % 256**width for value in elements(match["initial"] or ""))
    initial = b"".join(value.to_bytes(width, "little") for value in values)
    return Variable(match["space"], match["name"], size, int(match["alignment"] or width), initial)


def _item(text):
    if declaration := re.fullmatch(r"\.reg ?\.(\w+) (.*)", text):
        names = []
        for name in elements(declaration[2]):
            prefix, _, count = name.rstrip(">").partition("<")
            names += [f"{prefix}{index}" for index in range(int(count))] if count else [name]
        return Registers(declaration[1], names)
    if text.startswith(".") and not text.startswith(".branchtargets"):
        return _variable(text)
    guard, opcode, operands = _STATEMENT.fullmatch(text).groups()
    return Statement(guard, opcode, [operand.strip() for operand in _OPERAND.findall(operands)], text)
