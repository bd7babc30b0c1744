"""Libraries that need only a few words."""

from __future__ import annotations

import sys
from collections.abc import Iterable
from typing import Any

from .library import Guard, Library, Replacement

_SCIPY_PARTS = tuple(f"scipy.{name}." for name in ("ndimage", "signal", "fft", "spatial", "special", "interpolate"))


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


class Hub(Library):
    """transformers checks its processors' options with classes that this memoizes."""

    package = "huggingface_hub"
    has_fixed_caches = True


class SciPy(Library):
    """A large CSR matrix is compared by rows, like a dense one."""

    package = "scipy"
    has_fixed_caches = True

    def is_harmless(self, thing: Any) -> bool:
        module = str(thing.__module__)
        return module.startswith(_SCIPY_PARTS) or module.endswith(("._sparsetools", "._csparsetools"))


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
