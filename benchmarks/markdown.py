"""Markdown for the pages that are written from the records."""

from collections.abc import Iterable, Sequence


def table(head: Sequence[str], lines: Iterable[Sequence[str]]) -> str:
    """Short lines are padded with empty cells."""
    padded = ([*line, *[""] * (len(head) - len(line))] for line in (head, ["---"] * len(head), *lines))
    return "\n".join(f"| {' | '.join(line)} |" for line in padded)
