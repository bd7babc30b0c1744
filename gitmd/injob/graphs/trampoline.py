"""Puts gitm in front of any Python function, however the program refers to it, by swapping the function's code.

The new code has the same parameters, file and name, and only passes its arguments to one global of gitm's.
"""

from __future__ import annotations

import _thread
import inspect
import itertools
import operator
import types
import weakref
from collections.abc import Callable
from typing import Any

import torch

from ..purity import spelling
from ..torchutil.process_state import MAIN, State
from ..torchutil.value_kinds import TRAMPOLINES

MAX_DEPTH = 6  # of one function in itself, since each level costs the program frames
_numbers = itertools.count()
_is_compiling = torch.compiler.is_dynamo_compiling


def _trampoline(code: types.CodeType, target: str) -> types.CodeType:
    positional, rest = code.co_varnames[: code.co_argcount], iter(code.co_varnames[code.co_argcount :])
    keywords = list(itertools.islice(rest, code.co_kwonlyargcount))
    star = [f"*{next(rest)}"] if code.co_flags & inspect.CO_VARARGS else []
    stars = [f"**{next(rest)}"] if code.co_flags & inspect.CO_VARKEYWORDS else []
    only = code.co_posonlyargcount
    parameters = [
        *positional[:only],
        *"/"[:only],
        *positional[only:],
        *(star or "*"[: len(keywords)]),
        *keywords,
        *stars,
    ]
    passed = [*positional, *star, *(f"{name}={name}" for name in keywords), *stars]
    free = ", ".join(code.co_freevars)
    inner = (
        f"def inner({', '.join(parameters)}): {f'nonlocal {free}; ' * bool(free)}return {target}({', '.join(passed)})"
    )
    outer = compile(f"def outer({free}):\n {inner}", code.co_filename, "exec").co_consts[0]
    made = next(each for each in outer.co_consts if isinstance(each, types.CodeType))
    named = {"co_qualname": code.co_qualname} if hasattr(code, "co_qualname") else {}
    return made.replace(co_name=code.co_name, co_firstlineno=code.co_firstlineno, **named)  # type: ignore[arg-type]


class Site:
    """A function whose calls on the main thread go to `enter(site, original, args, kwargs)`."""

    def __init__(self, function: types.FunctionType, enter: Callable[..., Any], on_death: Callable[..., Any]) -> None:
        self.name, self.code, self._enter = function.__qualname__, function.__code__, enter
        self.staged = spelling.converted_parameters(self.code)
        self.regions: dict[Any, Any] = {}
        self.covered = self.refused = 0  # calls in a row inside another region, and of regions that were refused
        self.depth, self.is_recursive = 0, False  # calls that are under way, and whether there were ever too many
        self._function, target = weakref.ref(function, on_death), f"__gitm_{next(_numbers)}__"
        self._trampoline = _trampoline(self.code, target)
        TRAMPOLINES[id(self._trampoline)] = self._trampoline, self.code
        self.target = target
        function.__globals__[target] = _sites[target] = (
            self  # for good, since another thread may be about to look for it
        )

    def install(self) -> None:
        if (function := self._function()) and function.__code__ is self.code and not self.is_recursive:
            function.__code__, self.covered = self._trampoline, 0

    def uninstall(self) -> None:
        if (function := self._function()) and function.__code__ is self._trampoline:
            function.__code__ = self.code

    def _original(self) -> Callable[..., Any]:
        """Not kept, since its closure would keep the function alive."""
        function: Any = self._function()
        return types.FunctionType(self.code, function.__globals__, None, None, function.__closure__)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if _is_compiling():
            return _for_compiler(self.target)(*args, **kwargs)
        self.depth += 1
        try:
            if self.depth > MAX_DEPTH:
                self.uninstall()
                self.is_recursive = True
            if State.is_inside or State.has_left or _thread.get_ident() != MAIN:
                return self._original()(*args, **kwargs)
            return self._enter(self, self._original(), args, kwargs)
        finally:
            self.depth -= 1

    def __reduce__(self) -> Any:
        """A function that is pickled by value arrives without gitm."""
        return operator.getitem, ((self._original(),), 0)


def _for_compiler(target: str) -> Callable[..., Any]:
    """`torch.compile` calls this once, and traces what it returns."""
    return _sites[target]._original()


_for_compiler._dynamo_marked_constant = True  # type: ignore[attr-defined]
_sites: weakref.WeakValueDictionary[str, Site] = weakref.WeakValueDictionary()
