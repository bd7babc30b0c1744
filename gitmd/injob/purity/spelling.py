"""Which names each line of a function spells, read from its bytecode."""

from __future__ import annotations

import collections
import dis
import functools
import re
import sys
import types
from collections.abc import Sequence
from dataclasses import dataclass, field

ANYTHING = "?"
_NAMING = frozenset((*dis.hasname, *dis.hasconst))
_VARIABLES = frozenset((*dis.hasname, *dis.haslocal, *dis.hasfree))
_FILLERS = {"CACHE", "PRECALL", "EXTENDED_ARG", "NOP", "PUSH_NULL", "NOT_TAKEN"}
_SEARCHING = {"attrgetter", "methodcaller", "getattr_static", "__reduce_ex__", "__reduce__", "f_locals", "f_globals"}
_SEARCHING |= {"__getstate__"}
_WITH_EFFECTS = ("print", "open", "exec", "eval", "id", "hash")
# Methods of tensors that read or change what no operator shows.
UNSEEN_METHODS = {"tolist", "numpy", "data_ptr", "storage_offset", "untyped_storage", "_is_view", "_use_count"}
UNSEEN_METHODS |= {"register_hook", "retain_grad", "record_stream", "detach_", "apply_", "map_", "frombuffer"}
UNSEEN_METHODS |= {"from_file", "is_pinned", "pin_memory", "is_shared", "_get_sequence_nr", "as_strided_copy"}
_ALSO_FLAGS = {"is_shared", "is_pinned", "pin_memory", "retain_grad", "from_file"}  # in programs' own objects
ADDRESS_METHODS = {name: f"{name}()" for name in ("__hash__", "__repr__")}  # those of `object` show no call
UNFOLLOWABLE = frozenset(
    {"modules[]", *(f"{name} as a value" for name in (*_WITH_EFFECTS, *UNSEEN_METHODS)), *ADDRESS_METHODS.values()}
)
"""Stand among a line's names where it finds a module by a computed name, lets code in C call such a built-in or method,
or calls a method that may give an address."""
_FORMATTERS = {"str", "repr", "ascii", "format", "format_map", "__str__", "__format__"}
_ATTRIBUTE_METHODS = {"__getattribute__", "__getattr__", "__setattr__", "__delattr__"}
_SUPER_HAS_ARGUMENTS = 2  # a bit in the argument of LOAD_SUPER_ATTR
_CONVERTERS = {"from_numpy", "as_tensor", "tensor", "Tensor", "FloatTensor", "LongTensor"}


@dataclass
class Line:
    names: set[str] = field(default_factory=set)  # all of its names and strings, but for counters
    on_others: set[str] = field(default_factory=set)  # its names, but for a method's own attributes
    counters: set[str] = field(default_factory=set)  # attributes that it only adds a whole number to
    globals: set[str] = field(default_factory=set)
    imports: set[str] = field(default_factory=set)
    opens: set[str] = field(default_factory=set)  # locals whose attributes it may read under any name, or ANYTHING


def _instructions(code: types.CodeType) -> list[tuple[int | None, dis.Instruction]]:
    starts, line, found = dict(dis.findlinestarts(code)), None, []
    for instruction in dis.get_instructions(code):
        line = starts.get(instruction.offset, line)
        if instruction.opname not in _FILLERS:
            found.append((line, instruction))
    return found


def _is_count(run: Sequence[dis.Instruction]) -> bool:
    """`x.name += 1`: load the attribute, load the number, add, swap, store."""
    return (
        len(run) == 5
        and (run[0].opname, run[4].opname, run[0].argval) == ("LOAD_ATTR", "STORE_ATTR", run[4].argval)
        and run[1].opname in ("LOAD_CONST", "LOAD_SMALL_INT")
        and type(run[1].argval) is int
        and (run[2].argrepr in ("+=", "-=") or run[2].opname in ("INPLACE_ADD", "INPLACE_SUBTRACT"))
        and run[3].opname in ("SWAP", "ROT_TWO")
    )


def _is_computed_key(before: dis.Instruction, after: Sequence[dis.Instruction]) -> bool:
    """Of the instructions around `sys.modules`."""
    if after[0].opname == "CONTAINS_OP":
        return before.opname != "LOAD_CONST"
    return after[1 if after[0].argval == "get" else 0].opname != "LOAD_CONST"


def _is_called(run: Sequence[dis.Instruction]) -> bool:
    """Whether the global that the first instruction loads is called on the spot. Before Python 3.11, that takes
    following it on the stack."""
    if sys.version_info >= (3, 11):
        return "NULL" in run[0].argrepr
    above = 0
    for each in run[1:]:
        if each.opcode in (*dis.hasjrel, *dis.hasjabs) or each.opname.startswith("ROT_"):
            break
        if (above := above + dis.stack_effect(each.opcode, each.arg)) <= 0:
            return above == 0 and each.opname.startswith("CALL_FUNCTION")
    return False


def _is_a_method_as_a_value(before: dis.Instruction, instruction: dis.Instruction) -> bool:
    """As in `map(torch.Tensor.numpy, ...)` and `methodcaller("numpy")`. No tracer sees the calls that follow."""
    if instruction.opname == "LOAD_CONST":
        return bool(before.argval == "methodcaller")
    if instruction.argval in _ALSO_FLAGS and before.argval not in ("Tensor", "TensorBase", "Parameter"):
        return False
    is_called = sys.version_info >= (3, 12) and (instruction.arg or 0) & 1  # earlier ones have LOAD_METHOD for that
    return instruction.opname == "LOAD_ATTR" and not is_called


def fields(template: str) -> list[str]:
    """The attributes that formatting reads, as in "{0.name}"."""
    return [name for each in re.findall(r"\{([^{}:!]*)", template) for name in re.findall(r"\.(\w+)", each)]


def _is_from_super(run: Sequence[dis.Instruction]) -> bool:
    """Whether the last of these loads an attribute of `super()`, which is bound to the method's own object."""
    if len(run) < 3 or any(each.is_jump_target for each in run[-2:]):
        return False
    if run[-1].opname == "LOAD_SUPER_ATTR":
        return not (run[-1].arg or 0) & _SUPER_HAS_ARGUMENTS
    is_called = run[-2].opname in ("CALL", "CALL_FUNCTION") and run[-2].arg == 0
    is_super = (run[-3].opname, run[-3].argval) == ("LOAD_GLOBAL", "super")
    return is_called and is_super and run[-1].opname in ("LOAD_ATTR", "LOAD_METHOD")


def _is_own_object(code: types.CodeType, before: dis.Instruction, instruction: dis.Instruction) -> bool:
    """Whether the instruction acts on the `self` of a function that was defined in a class."""
    scope = getattr(code, "co_qualname", "").rpartition(".")[0]  # from Python 3.11
    is_method = bool(scope) and not scope.endswith(">") and code.co_varnames[: code.co_argcount][:1] == ("self",)
    return (
        is_method
        and before.opname.startswith("LOAD_FAST")
        and before.argval == "self"
        and not instruction.is_jump_target
    )


def _opened(code: types.CodeType, run: Sequence[dis.Instruction]) -> str | None:
    """The variable whose attributes the last of these instructions may read under any name."""
    instruction, before = run[-1], run[max(-2, -len(run))]
    name, is_method = instruction.argval, code.co_varnames[: code.co_argcount][:1] == ("self",)
    is_argument = instruction.opname == "LOAD_CONST" and not instruction.is_jump_target
    asking = run[:-1] if name == "__dict__" and is_argument else run  # as in `super().__getattribute__("__dict__")`
    if is_method and asking and asking[-1].argval in _ATTRIBUTE_METHODS and _is_from_super(asking):
        return "self"
    if name == "__dict__":
        is_local = before.opname in ("LOAD_FAST", "LOAD_FAST_BORROW", "LOAD_FAST_CHECK", "LOAD_DEREF")
        return str(before.argval) if is_local and not instruction.is_jump_target else ANYTHING
    if name in _ATTRIBUTE_METHODS:
        return code.co_varnames[0] if code.co_name in _ATTRIBUTE_METHODS and code.co_argcount else ANYTHING
    return ANYTHING if name in _SEARCHING else None


@functools.lru_cache(8192)
def lines(code: types.CodeType) -> dict[int | None, Line]:
    found: dict[int | None, Line] = collections.defaultdict(Line)
    numbered = _instructions(code)
    instructions, counted = [instruction for _, instruction in numbered], -1
    for index, (number, instruction) in enumerate(numbered):
        line, name, kind = found[number], instruction.argval, instruction.opname
        if kind == "MATCH_CLASS":
            line.opens.add(ANYTHING)
        if instruction.opcode not in _NAMING or not isinstance(name, str) or index == counted:
            continue
        if kind == "LOAD_ATTR" and _is_count(instructions[index : index + 5]):
            line.counters.add(name)
            counted = index + 4
            continue
        (line.imports if kind == "IMPORT_NAME" else line.names).add(name)
        line.names.update(formatted := fields(name) if "{" in name else ())
        line.names.update(stores := ["data ="] if kind == "STORE_ATTR" and name == "data" else [])
        if not (kind.endswith("_ATTR") and _is_own_object(code, instructions[index - 1], instruction)):
            line.on_others.update([name, *formatted, *stores])
        if kind == "LOAD_GLOBAL" and name in _WITH_EFFECTS and not _is_called(instructions[index:]):
            line.names.add(f"{name} as a value")
        if name in UNSEEN_METHODS and _is_a_method_as_a_value(instructions[index - 1], instruction):
            line.names.add(f"{name} as a value")
        is_modules = name == "modules" and instructions[index - 1].argval in ("sys", "_sys")
        if is_modules and _is_computed_key(instructions[index - 2], instructions[index + 1 : index + 3]):
            line.names.add("modules[]")
        if kind in ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR") and name in ADDRESS_METHODS:
            line.names.update([ADDRESS_METHODS[name]] * (name != "__hash__" or code.co_name != name))
        if kind.endswith(("_GLOBAL", "_NAME", "_GLOBALS")):
            line.globals.add(name)
        if opened := _opened(code, instructions[max(0, index - 3) : index + 1]):
            line.opens.add(opened)
    return dict(found)


@functools.lru_cache(8192)
def opening_lines(code: types.CodeType) -> dict[int | None, set[str]]:
    return {number: line.opens for number, line in lines(code).items() if line.opens}


@functools.lru_cache(8192)
def formatting_lines(code: types.CodeType) -> dict[int | None, set[str]]:
    """Those that may turn a value into text, each with the variables and attributes that it spells."""
    found: set[int | None] = set()
    spelt: dict[int | None, set[str]] = collections.defaultdict(set)
    for number, each in _instructions(code):
        is_named = each.opcode in dis.hasname and each.argval in _FORMATTERS
        is_template = each.opname == "LOAD_CONST" and type(each.argval) is str and re.search("%[sra]", each.argval)
        if each.opname.startswith("FORMAT_") or is_named or is_template:
            found.add(number)
        if each.opcode in _VARIABLES or type(each.argval) is str:
            spelt[number].update(each.argval if type(each.argval) is tuple else [each.argval])
    return {number: spelt[number] for number in found}


def _is_whole_first_argument(name: str, run: Sequence[dis.Instruction]) -> bool:
    """Whether the variable that the first instruction loads goes unchanged to the function loaded just before.
    It follows the variable on the stack, where only further arguments may come above it."""
    loaded = run[0].argval if type(run[0].argval) is tuple else (run[0].argval,)
    if loaded[0] != name or name in loaded[1:] or not run[0].opname.startswith("LOAD_FAST"):
        return False
    above = len(loaded) - 1
    for each in run[1:]:
        is_call = each.opname in ("CALL", "CALL_KW", "CALL_METHOD", "CALL_FUNCTION", "CALL_FUNCTION_KW")
        is_load = each.opname.startswith("LOAD_") and (above or not each.opname.endswith(("_ATTR", "_METHOD")))
        if not (is_call or is_load or each.opname == "KW_NAMES"):
            return False
        above += -1 - (each.arg or 0) if each.opname == "CALL" else dis.stack_effect(each.opcode, each.arg)
        if is_call and above <= 0:
            return above == (-1 if each.opname.startswith("CALL_FUNCTION") else -2)
    return False


def converted_parameters(code: types.CodeType) -> set[int]:
    """The places of the parameters whose only use is to be made into tensors, as by `torch.as_tensor(x)`."""
    instructions = [instruction for _, instruction in _instructions(code)]
    is_straight = not any(each.opcode in dis.hasjrel or each.opcode in dis.hasjabs for each in instructions)
    found = set()
    for place, name in enumerate(code.co_varnames[: code.co_argcount]):
        uses, is_rebound = [], False
        for index, each in enumerate(instructions):
            if each.opcode in dis.haslocal and name in (each.argval if type(each.argval) is tuple else (each.argval,)):
                if is_rebound := is_rebound or (each.opname == "STORE_FAST" and is_straight):
                    break
                owner, function = instructions[index - 2], instructions[index - 1]
                is_converted = owner.argval == "torch" and function.opcode in dis.hasname
                is_converted = is_converted and function.argval in _CONVERTERS
                uses.append(is_converted and _is_whole_first_argument(name, instructions[index:]))
        if uses and all(uses) and name not in code.co_cellvars and "locals" not in code.co_names:
            found.add(place)
    return found
