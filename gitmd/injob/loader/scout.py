"""A worker that only finds out where each batch's random numbers begin, so that others can fetch them side by side.

It goes through the items quickly and carelessly: Pillow gives it blank images, and it leaves an item after the last
draw. A wrong answer is harmless, since a batch is taken only if the program's generators are where it began.
"""

from __future__ import annotations

import contextlib
import sys
import types
from typing import Any

from . import random_streams
from .worker import Worker

WATCHED_ITEMS = 16  # that it watches first, to find the functions that run only after an item's last draw


def _leave(*_: object, **__: object) -> None:
    raise GeneratorExit


def _blank_pillow() -> None:
    pillow = sys.modules["PIL.Image"]

    def load(image: Any) -> Any:
        if image.tile:
            image.im, image.tile = pillow.core.new(image.mode, image.size), []
        return pillow.Image.load(image)

    def resize(image: Any, size: Any, *_: object, **__: object) -> Any:
        return image._new(pillow.core.new(image.mode, tuple(size)))

    sys.modules["PIL.ImageFile"].ImageFile.load, pillow.Image.resize = load, resize


class Scout(Worker):
    _watched = 0

    def _note(self, path: Any, question: str = "") -> None:
        """A scout need not note its files, since its answers are only guesses."""

    def _accept_new_seed(self) -> None:
        """A scout does not check its snapshot, so it needs no new one."""

    def _prepare(self) -> None:
        self._fetch.args[0].collate_fn = lambda _: None
        self._early: set[types.CodeType] = set()
        self._late: set[types.CodeType] = set()
        if "PIL.ImageFile" in sys.modules:
            _blank_pillow()
            self._fence.unchecked = ("PIL.",)

    def _watch(self, item: Any) -> None:
        entries: list[tuple[types.CodeType, random_streams.States]] = []
        self._fence.on_entry = lambda code: entries.append((code, random_streams.states(self._drawn)))
        self._fenced(self._fetch, item)
        self._fence.on_entry, end = None, random_streams.states(self._drawn)
        for code, states in entries:
            (self._late if states == end else self._early).add(code)
        self._watched += 1
        if self._watched == WATCHED_ITEMS:
            self._fence.skip(_leave.__code__)
            for function in self._snapshot.functions:
                if function.__code__ in self._late - self._early and not function.__closure__:
                    function.__code__ = _leave.__code__

    def _run(self, items: list[Any]) -> None:
        for item in items:
            with contextlib.suppress(GeneratorExit):
                self._fetch(item)

    def _answer(self, index: Any, address: int, room: int) -> None:
        self._reply(random_streams.states(self._drawn))
        items = [[each] for each in index] if type(index) is list else [index]
        if not self._watched:
            self._prepare()
        while items and self._watched < WATCHED_ITEMS:
            self._watch(items.pop(0))
        self._fenced(self._run, items)
