"""What the lever has to be told about a library whose code in C it cannot follow."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from ..held_state import Held

Replacement = tuple[Any, str, Any]  # a module or a class, one of its names, and what that means in a worker


class Guard(NamedTuple):
    """A worker's means of keeping a library from reaching outside."""

    note: Callable[[Any], None]  # a file that is about to be read
    stop: Callable[[str], Any]
    pause: Callable[[], object]
    resume: Callable[[], object]

    def unfenced(self, check: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self.pause()
        try:
            return check(*args, **kwargs)
        finally:
            self.resume()

    def before(self, owner: Any, name: str, check: Callable[..., object]) -> Replacement:
        """`check` gets the arguments of each call first."""
        original = getattr(owner, name)

        @functools.wraps(original)
        def checked(*args: Any, **kwargs: Any) -> Any:
            self.unfenced(check, *args, **kwargs)
            return original(*args, **kwargs)

        return owner, name, checked


class Library:
    """Its Python is followed line by line, like the program's, except in the modules that are `trusted`.

    All that trusted lines read must be in the objects that they are given, or in `settings`. Their calls into C are
    still vetted.
    """

    package: str
    trusted: tuple[str, ...] = ()  # modules, with those below them
    refused: frozenset[str] = frozenset()  # modules, and functions' names, that are not to run at all
    own_calls: frozenset[str] = frozenset()  # the names of functions in C that only its own lines may call
    has_fixed_caches = False  # its memoized functions give the same for ever

    def is_harmless(self, thing: Any) -> bool:
        """Of one of its functions or classes: that it reads only its arguments, and changes nothing else."""
        return False

    def watch(self, value: Any, held: Held) -> bool:
        """Tells `held` all the state of one of its objects, or returns False."""
        return False

    def settings(self) -> object:
        """Those that can change a result."""
        return None

    def guards(self, guard: Guard) -> Iterable[Replacement]:
        return ()
