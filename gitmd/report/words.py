"""Small pieces of text, and the only way that they reach a terminal."""

import contextlib
import shutil
import sys
from collections.abc import Mapping, Sequence

from gitmd.diagnosis.result import Diagnosis
from gitmd.injob.shared.registry import LIVE_LEVERS
from gitmd.levers.catalogue import LEVERS

_CLEAR_LINE = "\r\x1b[K"


def plain(text: str) -> str:
    """A user's text cannot steer the terminal, or start a line of its own."""
    return "".join(character if character.isprintable() else "?" for character in text)


def _write(text: str) -> None:
    with contextlib.suppress(OSError, AttributeError):  # a closed stderr must not stop a job
        sys.stderr.write((_CLEAR_LINE if sys.stderr.isatty() else "") + text)
        sys.stderr.flush()


def say(text: str) -> None:
    _write(f"gitm: {plain(text)}\n")


def status(text: str) -> None:
    """A line that the next one replaces; only on a terminal."""
    if sys.stderr and sys.stderr.isatty():
        _write(plain(text and f"gitm: {text}")[: shutil.get_terminal_size().columns - 1])


def setting(name: str, value: str) -> str:
    return f"{name} {value}".rstrip() if name.startswith("-") else f"{name.removesuffix('=')}={value}"


def label(levers: Sequence[str], settings: Mapping[str, str]) -> str:
    """A knob goes by its value, and a lever by its name, with a value if it has several to offer."""

    def one(name: str) -> str:
        if name in LIVE_LEVERS and not settings:
            return f"{name} (live)"
        if name not in LEVERS:
            return setting(name, settings.get(name, "?"))
        own = [variable for variable in LEVERS[name].variables if variable in settings]
        return f"{name} ({setting(own[0], settings[own[0]])})" if own and LEVERS[name].several else name

    return " + ".join(map(one, levers)) or "baseline"


def gain(speedup: float | None, interval: Sequence[float] | None) -> str:
    if speedup is None:
        return "-"
    return f"{speedup:.2f}x" + (f" ({interval[0]:.2f} to {interval[1]:.2f})" if interval else "")


def bottleneck(diagnosis: Diagnosis) -> str:
    return f"bottleneck {diagnosis.bottleneck}. {diagnosis.reason}"


def table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> list[str]:
    cells = [[plain("-" if cell is None else str(cell)) for cell in row] for row in (header, *rows)]
    widths = [max(len(row[column]) for row in cells) for column in range(len(header))]
    return ["  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip() for row in cells]
