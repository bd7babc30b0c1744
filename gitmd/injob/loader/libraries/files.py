"""Questions to the file system that no audit hook sees, and the parsers that come with Python."""

from __future__ import annotations

import csv
import operator
import os
from collections.abc import Iterable
from typing import Any

from .library import Guard, Library, Replacement

_OPTIONS = operator.attrgetter(
    "delimiter", "doublequote", "escapechar", "lineterminator", "quotechar", "quoting", "skipinitialspace", "strict"
)


class Files(Library):
    """A worker notes each listing of a folder from its audit hook."""

    package = "posix"

    def is_harmless(self, thing: Any) -> bool:
        """In a worker, `stat` under another name is no longer that of `os`, and so not harmless."""
        if type(getattr(thing, "__self__", None)).__name__ == "ScandirIterator":
            return True
        return thing is os.stat or thing.__name__ in ("getcwd", "listdir", "scandir")

    def settings(self) -> object:
        return os.getcwd()

    def guards(self, guard: Guard) -> Iterable[Replacement]:
        def before_asking(path: Any, **options: Any) -> None:
            if options.get("dir_fd") is not None or not options.get("follow_symlinks", True):
                guard.stop("asks about a link, or relative to a descriptor")
            guard.note(path)

        yield guard.before(os, "stat", before_asking)


class Csv(Library):
    package = "_csv"

    def is_harmless(self, thing: Any) -> bool:
        return True

    def settings(self) -> object:
        dialects = {name: csv.get_dialect(name) for name in csv.list_dialects()}
        return csv.field_size_limit(), {name: _OPTIONS(each) for name, each in dialects.items()}


class Xml(Library):
    """A parsed tree is the fetch's own. One that the dataset holds cannot be watched."""

    package = "xml"

    def is_harmless(self, thing: Any) -> bool:
        return True
