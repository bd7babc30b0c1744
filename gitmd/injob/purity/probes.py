"""Settings that are kept in C, as objects that a snapshot can compare by address."""

from __future__ import annotations

import abc
import sys

_TOKENS: dict[object, object] = {}


def registrations() -> object:
    """The same object until a class is registered with an abstract one."""
    return _TOKENS.setdefault(token := abc.get_cache_token(), token)


def decimal_context() -> object:
    """The same object for as long as this thread's settings and flags for `Decimal` are the same."""
    decimal = sys.modules.get("decimal")
    return decimal and sys.intern(repr(decimal.getcontext()))


def numpy_errors() -> object:
    """The same object for as long as NumPy treats overflows and the like in the same way."""
    return _TOKENS.setdefault(token := tuple(sys.modules["numpy"].geterr().values()), token)
