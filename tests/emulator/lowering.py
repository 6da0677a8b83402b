"""What each PTX instruction becomes in the native machine.

A handler's name is the opcode without the modifiers that are dealt with here. Any other modifier stays in
the name, where it matches no handler: so an instruction is either understood in full or refused.
"""

import re

from .layout import WINDOWS
from .library import ROUNDINGS, Access, Control
from .ptx import elements

_TYPE = re.compile(r"[usfb]\d+|b?f16(x2)?|pred")
_HALVES = ("f16", "bf16")
_UNSIGNED_COMPARISONS = {"lo": "lt", "ls": "le", "hi": "gt", "hs": "ge"}
_CACHE_HINT = re.compile(r"ca|cg|cs|lu|cv|wb|wt|L1::\w+|L2::(\d+B|evict_\w+)")


class UnknownForm(Exception):
    """The assembler turns this into an EmulatorError that quotes the instruction."""


class Opcode:
    """An opcode, from which a rule takes the modifiers that it understands."""

    def __init__(self, text):
        self.base, *parts = text.split(".")
        self.types = [re.sub(r"^b(?=\d)", "u", part) for part in parts if _TYPE.fullmatch(part)]
        self.modifiers = [part.removesuffix("::cta") for part in parts if not _TYPE.fullmatch(part)]

    def take(self, *choices):
        """Removes any of these modifiers, and returns the first that was there."""
        found = [modifier for modifier in self.modifiers if modifier in choices]
        self.modifiers = [modifier for modifier in self.modifiers if modifier not in choices]
        return found[0] if found else None

    def take_space(self):
        return self.take("global", *WINDOWS)

    def take_rounding(self):
        """As keywords for emit."""
        rounding = ROUNDINGS[self.take(*ROUNDINGS) or "rn"]
        if rounding and any("f16" in type_name for type_name in self.types):
            raise UnknownForm  # 16-bit floats are rounded in software, and only to nearest
        return {"control": Control.ROUNDED, "rounding": rounding} if rounding else {}

    def finish(self):
        if self.modifiers:
            raise UnknownForm

    @property
    def name(self):
        return ".".join([self.base, *self.modifiers, *self.types])

    @property
    def bits(self):
        return bits_of(self.types[-1])


def bits_of(type_name):
    return 32 if type_name == "pred" or type_name.endswith("x2") else int(re.sub(r"\D", "", type_name))


_RULES = {}


def rule(*bases):
    def register(function):
        _RULES.update(dict.fromkeys(bases, function))
        return function

    return register


def lower(asm, statement):
    opcode = Opcode(statement.opcode)
    _RULES.get(opcode.base, _arithmetic)(asm, opcode, *statement.operands)


def _computed(asm, name, *sources):
    result = asm.temporary()
    asm.emit(name, result, *sources)
    return result


def _extend(asm, operand, type_name):
    """Fills the upper half of a 64-bit register that has received something narrower."""
    if bits_of(type_name) < 64 and asm.is_wide(operand):
        asm.emit("cvt.s64.s32" if type_name[0] == "s" else "cvt.u64.u32", asm.row(operand), asm.row(operand))


def _arithmetic(asm, opcode, result=None, *sources):
    if not opcode.types or not sources:
        raise UnknownForm
    type_name = opcode.types[-1]
    opcode.take("approx", "full")
    flush, saturate, rounding = opcode.take("ftz"), opcode.take("sat"), opcode.take_rounding()
    if opcode.base == "mad" and type_name[0] == "f":
        opcode.base = "fma"
    rows = [asm.row(source, type_name) for source in sources]
    if flush:
        rows = [_computed(asm, f"ftz.{type_name}", row) for row in rows]
    row = asm.row(result)
    asm.emit(opcode.name, row, *rows, **rounding)
    for step in filter(None, (flush, saturate)):
        asm.emit(f"{step}.{type_name}", row, row)


@rule("add", "sub", "mad", "addc", "subc", "madc")
def _with_carry(asm, opcode, result, *sources):
    sets_carry, takes_carry = opcode.take("cc"), opcode.base.endswith("c")
    if not sets_carry and not takes_carry:
        _arithmetic(asm, opcode, result, *sources)
        return
    rows = [asm.row(source) for source in sources]
    if opcode.base.startswith("mad"):
        rows[:2] = [_computed(asm, f"mul.{opcode.take('lo', 'hi')}.{opcode.types[0]}", *rows[:2])]
    opcode.finish()
    name = f"{'subc' if opcode.base.startswith('sub') else 'addc'}.u{opcode.bits}"
    rows.append(asm.carry if takes_carry else asm.row("0"))
    carry = _computed(asm, f"carry.{name}", *rows)  # first, as the result may overwrite a source
    asm.emit(name, asm.row(result), *rows)
    if sets_carry:
        asm.emit("mov.u32", asm.carry, carry)


@rule("setp")
def _compare(asm, opcode, results, a, b, other=None):
    (type_name,) = opcode.types
    flush, combine = opcode.take("ftz"), opcode.take("and", "or", "xor")
    opcode.modifiers = [_UNSIGNED_COMPARISONS.get(modifier, modifier) for modifier in opcode.modifiers]
    rows = [asm.row(a, type_name), asm.row(b, type_name)]
    if flush:
        rows = [_computed(asm, f"ftz.{type_name}", row) for row in rows]
    if "|" in results:
        raise UnknownForm
    if combine:
        asm.emit(f"{combine}.pred", asm.row(results), _computed(asm, opcode.name, *rows), asm.row(other))
    else:
        asm.emit(opcode.name, asm.row(results), *rows)


@rule("selp")
def _select(asm, opcode, result, a, b, condition):
    opcode.finish()
    rows = [asm.row(operand, opcode.types[0]) for operand in (result, a, b)]
    for half in range(2 if opcode.bits == 64 else 1):
        asm.emit("selp.u32", *(row + half for row in rows), asm.row(condition))


@rule("mov")
def _move(asm, opcode, result, source):
    opcode.finish()
    packing = source[0] == "{"
    whole, parts = (result, elements(source)) if packing else (source, elements(result))
    if len(parts) == 1 and opcode.bits <= 64:
        result, source = (whole, parts[0]) if packing else (parts[0], whole)
        for half in range(2 if opcode.bits == 64 else 1):
            asm.emit("mov.u32", asm.row(result) + half, asm.row(source, opcode.types[0]) + half)
        return
    if opcode.bits not in (32, 64) or (width := opcode.bits // len(parts)) not in (16, 32):
        raise UnknownForm
    rows, word = [asm.row(part, "f32" if "." in part else None) for part in parts], asm.row(whole)
    for index, row in enumerate(rows):
        if width == 32:
            asm.emit("mov.u32", *((word + index, row) if packing else (row, word + index)))
        elif not packing:
            asm.emit("shr.u32", row, word + index // 2, asm.row(str(index % 2 * 16)))
        elif index % 2:
            asm.emit("pack.u16", word + index // 2, rows[index - 1], row)


@rule("cvt")
def _convert(asm, opcode, result, *sources):
    to, origin = opcode.types
    flush, saturate, rounding = opcode.take("ftz"), opcode.take("sat"), opcode.take_rounding()
    whole = opcode.take("rni", "rzi", "rmi", "rpi")
    opcode.finish()
    if saturate and origin[0] in "us" and to[0] in "us":
        raise UnknownForm

    rows, row = [asm.row(source, origin) for source in sources], asm.row(result)
    if flush and origin == "f32":
        rows = [_computed(asm, "ftz.f32", *rows)]
    if origin in _HALVES and (whole or to != "f32"):
        rows, origin = [_computed(asm, f"cvt.f32.{origin}", *rows)], "f32"
    if to in _HALVES and origin[0] in "us":
        rows, origin = [_computed(asm, f"cvt.f64.{origin}", *rows)], "f64"
    if whole:
        rows = [_computed(asm, f"{whole}.{origin}", *rows)]
    asm.emit(f"cvt.{to}.{origin}", row, *rows, **rounding)
    if flush and to == "f32":
        asm.emit("ftz.f32", row, row)
    if saturate and to[0] not in "us":
        asm.emit(f"sat.{to}", row, row)
    _extend(asm, result, to)


@rule("cvta")
def _convert_address(asm, opcode, result, source):
    direction, space = "sub" if opcode.take("to") else "add", opcode.take_space()
    opcode.finish()
    asm.emit(
        f"{direction}.{opcode.types[0]}",
        asm.row(result),
        asm.row(source),
        asm.row(str(WINDOWS.get(space, 0))),
    )


def _take_access(opcode):
    opcode.take("weak", "cta", "gpu", "sys", *filter(_CACHE_HINT.fullmatch, opcode.modifiers))
    if opcode.take("volatile", "relaxed"):
        return Access.VOLATILE
    return Access.NON_COHERENT if opcode.take("nc") else Access.PLAIN


def _transfer(asm, opcode, operand):
    """The handler's suffix and the rows, for the registers of a load or a store."""
    opcode.take("v2", "v4")
    opcode.finish()
    rows = [asm.row(element, opcode.types[0]) for element in elements(operand)]
    if opcode.bits == 64:
        rows = [row + half for row in rows for half in (0, 1)]
    signed = opcode.base == "ld" and opcode.types[0] in ("s8", "s16")
    return f"v{len(rows)}.{'s' if signed else 'u'}{min(opcode.bits, 32)}", rows


@rule("ld")
def _load(asm, opcode, results, address):
    base, where = asm.address(address, opcode.take_space())
    access = _take_access(opcode)
    suffix, rows = _transfer(asm, opcode, results)
    asm.emit(f"ld.{suffix}", base, *rows, access=access, **where)
    for result in elements(results):
        _extend(asm, result, opcode.types[0])


@rule("st")
def _store(asm, opcode, address, values):
    space, access = opcode.take_space(), _take_access(opcode)
    base, where = asm.address(address, space)
    suffix, rows = _transfer(asm, opcode, values)
    asm.emit(f"st.{suffix}", base, *rows, access=access, **where)
    asm.note_store(space, len(rows) * min(opcode.bits, 32) // 8)


@rule("atom", "red")
def _atomic(asm, opcode, *operands):
    result, address, *values = operands if opcode.base == "atom" else ("_", *operands)
    base, where = asm.address(address, opcode.take_space())
    _take_access(opcode)
    opcode.base = "atom"
    rows = [asm.row(operand, opcode.types[0]) for operand in (result, *values)]
    asm.emit(opcode.name, base, *rows, access=Access.VOLATILE, **where)


@rule("cp")
def _copy_async(asm, opcode, *operands):
    if opcode.take("wait_all"):
        asm.emit("cp.async.commit_group")
        asm.emit("cp.async.wait_group", asm.row("0"))
    elif not opcode.take_space():
        asm.emit(opcode.name, *map(asm.row, operands))
    elif len(operands) in (3, 4):
        target, source, size = operands[:3]
        opcode.take("L2::64B", "L2::128B", "L2::256B")
        base, where = asm.address(target, "shared")
        source_row, source_where = asm.address(source, "global")
        if source_where["offset"]:
            source_row = _computed(asm, "add.u64", source_row, asm.row(str(source_where["offset"])))
        asm.emit(f"{opcode.name}.{size}", base, source_row, asm.row(operands[-1]), **where)
        asm.note_store("shared", int(size))
    else:
        raise UnknownForm


def _whole_warp(asm, opcode):
    opcode.take("sync", "aligned")
    return {"control": Control.MATRIX, "members": asm.row("-1")}


@rule("ldmatrix")
def _load_matrix(asm, opcode, results, address):
    base, where = asm.address(address, opcode.take_space())
    warp = _whole_warp(asm, opcode)
    opcode.modifiers.sort(key=lambda modifier: (modifier == "trans", modifier))
    asm.emit(opcode.name, base, *map(asm.row, elements(results)), **where, **warp)


@rule("mma")
def _multiply_accumulate(asm, opcode, d, a, b, c):
    warp = _whole_warp(asm, opcode)
    rows = [*map(asm.row, elements(d) + elements(a) + elements(b)), *(asm.row(x, "f32") for x in elements(c))]
    asm.emit(opcode.name, *rows, **warp)


@rule("shfl", "vote")
def _exchange(asm, opcode, result, *operands):
    if not opcode.take("sync"):
        raise UnknownForm
    results = [*result.split("|"), "_"][: 2 if opcode.base == "shfl" else 1]
    *rows, members = (asm.row(operand.strip()) for operand in (*results, *operands))
    asm.emit(opcode.name, *rows, control=Control.COLLECTIVE, members=members)


@rule("activemask")
def _active_mask(asm, opcode, result):
    asm.emit(opcode.name, asm.row(result))


@rule("bar", "barrier")
def _barrier(asm, opcode, *operands):
    opcode.take("sync", "aligned", "cta")
    if opcode.take("warp"):
        asm.emit("bar.warp", control=Control.COLLECTIVE, members=asm.row(operands[0]))
    elif opcode.take("red") and len(operands) == 3:
        result, _, vote = operands
        kind = opcode.take("and", "or", "popc")
        asm.emit("bar.vote", _computed(asm, "not.pred", asm.row(vote)) if kind == "and" else asm.row(vote))
        asm.emit(None, control=Control.BARRIER)
        asm.emit("bar.count", asm.row(result))
        if kind != "popc":
            asm.emit(
                f"setp.{'eq' if kind == 'and' else 'ne'}.u32", asm.row(result), asm.row(result), asm.row("0")
            )
    elif len(operands) == 1:
        asm.emit(None, control=Control.BARRIER)
    else:
        raise UnknownForm  # a barrier for part of a block
    opcode.finish()


@rule("membar", "fence")
def _fence(asm, opcode):
    opcode.take("cta", "gl", "gpu", "sys", "sc", "acq_rel")
    opcode.finish()
    asm.has_fence = True


@rule("brx")
def _jump_by_table(asm, opcode, index, table):
    for value, label in enumerate(asm.named(table).choices):
        chosen = _computed(asm, "setp.eq.u32", asm.row(index), asm.row(str(value)))
        asm.emit(None, chosen, offset=asm.named(label), control=Control.BRANCH_IF)
    asm.emit("trap")


@rule("call")
def _call(asm, opcode, *operands):
    results, name, *arguments = operands if operands[0][0] == "(" else ("()", *operands)
    if name == "__assertfail":
        asm.emit("trap")
    else:
        asm.call(name, elements(results), elements(arguments[0]) if arguments else [])


@rule("ret")
def _return(asm, opcode):
    asm.leave_function()


@rule("exit")
def _exit(asm, opcode):
    asm.emit(None, control=Control.EXIT)


@rule("trap")
def _trap(asm, opcode):
    asm.emit("trap")
