"""What is measured: the entries of programs.json."""

from collections.abc import Iterable
from pathlib import Path

import msgspec


class Program(msgspec.Struct, frozen=True):
    """How to run one program, and how to read what it prints."""

    folder: str  # where it runs, under the folder of all programs
    command: str  # starts with a Python
    progress: str  # a regular expression for the lines of stdout that it prints at equal amounts of work
    lines: tuple[int, int, int]  # how many of those are warm-up, how many follow untimed, and how many are timed
    imports: tuple[str, ...] = ("torch",)  # modules that it loads anyway, and that do not start CUDA
    printed: str | None = None  # finds the values to compare in a line; by default, the groups of `progress`
    ignored: str | None = None  # finds the paths of saved files that hold timings, and are not compared
    is_main: bool = False  # it runs by default, and counts in the geometric mean


def load(extra: Iterable[Path] = ()) -> dict[str, Program]:
    """The project's programs, and then those of `extra`, which win where names are the same."""
    programs: dict[str, Program] = {}
    for path in (Path(__file__).with_name("programs.json"), *extra):
        programs |= msgspec.json.decode(path.read_bytes(), type=dict[str, Program])
    return programs
