"""Turns one PTX kernel into a program for the native machine: scopes, operands, labels and calls.

lowering.py says what each instruction becomes.
"""

import re
import struct
from collections import ChainMap
from dataclasses import dataclass, field

import numpy as np

from . import lowering, ptx
from .errors import EmulatorError
from .layout import SPECIAL_REGISTERS, WINDOWS, Rows, Symbol, Variables
from .library import INSTRUCTION, MAX_OPERANDS, Access, Control, Program, library


@dataclass
class Register:
    rows: int
    row: int | None = None  # given at first use, so that neighbours in time are neighbours in memory


@dataclass
class Target:
    position: int | None = None
    choices: list[str] = field(default_factory=list)  # for the label of a jump table


class Assembled:
    """A kernel's program, with what a launch and a fault report need to know about it."""

    def __init__(self, assembler):
        self.variables, self.sources = assembler.variables, assembler.sources
        resolved = [
            (run, offset.position if isinstance(offset, Target) else offset, *rest)
            for run, offset, *rest in assembler.code
        ]
        self._code = np.array(resolved, INSTRUCTION)
        self._constants = np.array(assembler.rows.constants, np.uint32)
        self.program = Program(
            self._code.ctypes.data,
            self._constants.ctypes.data,
            len(self._constants),
            assembler.rows.count + 1,  # an unused operand may be read as 64 bits
            assembler.narrowest_store["global"],
            assembler.narrowest_store["shared"],
            assembler.has_fence,
        )


def assemble(module, name):
    return Assembled(Assembler(module, module.functions[name]))


class Assembler:
    def __init__(self, module, kernel):
        self.module, self.kernel = module, kernel
        self.rows, self.variables = Rows(), Variables(kernel.parameters)
        self.code, self.sources = [], []
        self.narrowest_store = {"global": 16, "shared": 16}
        self.has_fence = False
        self.carry = self.temporary()
        self.source = ""

        self._module_names = {name: Register(1, row) for row, name in enumerate(SPECIAL_REGISTERS)}
        self._module_names |= {variable.name: variable for variable in module.variables}
        self._module_names["_"] = Register(2)
        self._placed = {}
        self._calls = []  # (function name, where its ret goes), outermost first
        parameters = {p.name: self.variables.parameter(index) for index, p in enumerate(kernel.parameters)}
        self._names = ChainMap(parameters, self._module_names)
        self._scope(kernel.body())
        self.emit(None, control=Control.EXIT)

    def emit(
        self,
        name,
        *rows,
        offset=0,
        control=Control.PLAIN,
        rounding=0,
        access=Access.PLAIN,
        wide=False,
        members=0,
    ):
        handler = library().handler(name.encode()) if name else 0
        if name and not handler:
            raise lowering.UnknownForm
        operands = rows + (0,) * (MAX_OPERANDS - len(rows))
        self.code.append((handler, offset, control, rounding, access, wide, members, operands))
        self.sources.append(self.source)

    def branch(self, target, guard=None):
        control = Control.BRANCH_UNLESS if guard and guard[0] == "!" else Control.BRANCH_IF
        self.emit(None, self.row(guard.lstrip("!") if guard else "1"), offset=target, control=control)

    def named(self, name):
        """The Register, Symbol or Target that a name stands for here."""
        meaning = self._names.get(name)
        if meaning is None:
            raise lowering.UnknownForm
        if isinstance(meaning, ptx.Variable):  # placed only if this kernel uses it
            if meaning not in self._placed:
                self._placed[meaning] = self.variables.place(meaning)
            return self._placed[meaning]
        return meaning

    def row(self, operand, type_name=None):
        """The first row of a register, a literal or the address of a variable."""
        if operand[0] in "-0123456789":
            return self.rows.constant(_literal(operand, type_name))
        if operand == "WARP_SZ":
            return self.rows.constant(32)
        if operand[0] == "!":
            negated = self.temporary()
            self.emit("not.pred", negated, self.row(operand[1:]))
            return negated
        name, offset = _split_offset(operand)
        meaning = self.named(name)
        if isinstance(meaning, Symbol):
            return self.rows.constant(meaning.window * meaning.is_generic + meaning.address + offset)
        if meaning.row is None:
            meaning.row = self.rows.new(meaning.rows)
        return meaning.row

    def is_wide(self, operand):
        return self.named(operand).rows == 2

    def temporary(self):
        return self.rows.new(2)

    def address(self, operand, space):
        """For "[base+offset]": the base's row, and emit's keywords."""
        base, offset = _split_offset(operand[1:-1])
        symbol = self._names.get(base) and self.named(base)
        if isinstance(symbol, Symbol):
            address = symbol.window + symbol.address + offset
            return self.row("0"), {"offset": address}
        if space in WINDOWS:
            return self.row(base), {"offset": WINDOWS[space] + offset % 2**32}
        return self.row(base), {"offset": offset, "wide": True}

    def note_store(self, space, size):
        for name, narrowest in self.narrowest_store.items():
            if space in (name, None):
                self.narrowest_store[name] = min(narrowest, size)

    def call(self, name, results, arguments):
        """Inlines a function, whose parameters become other names for the caller's variables."""
        function = self.module.functions.get(name)
        if function is None or name in dict(self._calls):
            raise lowering.UnknownForm
        formal, actual = function.results + function.parameters, results + arguments
        bound = {variable.name: self.named(name) for variable, name in zip(formal, actual, strict=True)}
        callers_names, self._names = self._names, ChainMap(bound, self._module_names)
        self._calls.append((name, Target()))
        self._scope(function.body())
        self._calls.pop()[1].position = len(self.code)
        self._names = callers_names

    def leave_function(self):
        if self._calls:
            self.branch(self._calls[-1][1])
        else:
            self.emit(None, control=Control.EXIT)

    def _scope(self, items):
        labels = {item.name: Target() for item in items if isinstance(item, ptx.Label)}
        self._names = self._names.new_child(labels)
        latest_label = None
        for item in items:
            match item:
                case ptx.Statement(opcode=".branchtargets"):
                    latest_label.choices = item.operands
                case ptx.Statement():
                    self._statement(item)
                case ptx.Label(name):
                    latest_label = labels[name]
                    latest_label.position = len(self.code)
                case ptx.Registers(type_name, names):
                    self._names.update({name: Register(2 if "64" in type_name else 1) for name in names})
                case ptx.Variable():
                    self._names[item.name] = item
                case _:
                    self._scope(item)
        self._names = self._names.parents

    def _statement(self, statement):
        self.source = statement.text
        try:
            if statement.opcode in ("bra", "bra.uni"):
                self.branch(self.named(statement.operands[0]), statement.guard)
                return
            # Only branches have guards in the native machine.
            after = Target()
            if guard := statement.guard:
                self.branch(after, guard[1:] if guard[0] == "!" else f"!{guard}")
            lowering.lower(self, statement)
            after.position = len(self.code)
        except lowering.UnknownForm:
            detail = f"`{statement.text}` is not emulated"
            raise EmulatorError("unknown instruction", detail, kernel=self.kernel.name) from None


def _split_offset(operand):
    name, _, offset = operand.replace(" ", "").partition("+")
    return name, int(offset or "0", 0)


def _literal(text, type_name):
    """The bits of a literal, which inline assembly may write in decimal or in the other precision."""
    if type_name not in ("f32", "f64"):
        return ptx.number(text)
    if hexadecimal := re.fullmatch(r"0([fFdD])(\w+)", text):
        if (hexadecimal[1] in "fF") == (type_name == "f32"):
            return ptx.number(text)
        (value,) = struct.unpack(f">{hexadecimal[1].lower()}", bytes.fromhex(hexadecimal[2]))
    else:
        value = float(text)
    return int.from_bytes(struct.pack("<f" if type_name == "f32" else "<d", value), "little")
