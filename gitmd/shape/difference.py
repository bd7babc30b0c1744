"""How two runs differ, by name. Only public facts (versions, counts, the GPU) come with their values."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from gitmd.shape.identity import LAYOUT, Context, parse_terms


@dataclass(frozen=True)
class Difference:
    part: str  # entry, policy, arguments, or a field of the context
    name: str | None = None
    change: Literal["changed", "added", "removed", "reordered"] = "changed"
    before: str | int | None = None
    after: str | int | None = None

    def __str__(self) -> str:
        values = ""
        if (self.before, self.after) != (None, None):
            both = " -> ".join(str(value) for value in (self.before, self.after) if value is not None)
            values = f" ({both})"
        return f"{self.part}{f': {self.name}' if self.name else ''} {self.change}{values}"


def _between(part: str, before: Mapping[str, str], after: Mapping[str, str]) -> list[Difference]:
    found = []
    for name in dict.fromkeys((*after, *before)):
        if (old := before.get(name)) != (new := after.get(name)):
            values = (old, new) if part == "frameworks" and not name.startswith("module ") else ()
            found.append(Difference(part, name, "added" if old is None else "changed" if new else "removed", *values))
    return found


def in_terms(part: str, before: str, after: str) -> list[Difference]:
    old, new = parse_terms(before), parse_terms(after)
    return _between(part, old, new) or ([Difference(part, None, "reordered")] if before != after else [])


def in_context(before: Context, after: Context, any_layout: bool = False) -> list[Difference]:
    found = []
    for part in after.changes(before, any_layout):
        old, new = getattr(before, part), getattr(after, part)
        if isinstance(new, Mapping):
            found += _between(part, old, new)
        elif part == "launcher":
            found += in_terms(part, before.launcher_terms, after.launcher_terms) or [Difference(part)]
        elif part in (*LAYOUT, "gpu_model", "driver"):
            found.append(Difference(part, None, "changed", old or "none", new or "none"))
        else:
            found.append(Difference(part))
    return found
