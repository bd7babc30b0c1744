"""Libraries that need only a few words."""

from __future__ import annotations

import sys
from collections.abc import Iterable
from typing import Any

from .library import Guard, Library, Replacement


class Pillow(Library):
    package = "PIL"
    own_calls = frozenset({"fstat"})  # for the length of the file that it has opened
    has_fixed_caches = True


class Patterns(Library):
    """Its cache of compiled patterns changes no result."""

    package = "re"
    trusted = ("re", "sre_compile", "sre_parse")

    def is_harmless(self, thing: Any) -> bool:
        return True


class SciPy(Library):
    """A large CSR matrix is compared by rows, like a dense one."""

    package = "scipy"

    def is_harmless(self, thing: Any) -> bool:
        return str(thing.__module__).rpartition(".")[2] in ("_sparsetools", "_csparsetools", "_nd_image")


class SoundFile(Library):
    package = "soundfile"
    trusted = ("soundfile",)
    own_calls = frozenset({"new", "sizeof", "cast", "buffer", "from_buffer", "string", "callback", "unpack"})

    def guards(self, guard: Guard) -> Iterable[Replacement]:
        soundfile = sys.modules["soundfile"]

        def before_opening(_: object, file: Any, mode: int, *__: object) -> None:
            if mode != soundfile._snd.SFM_READ:
                guard.stop("writes to a file")
            if isinstance(file, (str, bytes, int)):
                guard.note(file)

        yield guard.before(soundfile.SoundFile, "_open", before_opening)


class Geometric(Library):
    """Collating builds a class each time, and looks up the class of batches among a module's globals."""

    package = "torch_geometric"
    own_calls = frozenset({"__build_class__", "globals"})
