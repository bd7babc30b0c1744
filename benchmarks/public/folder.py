"""A fresh copy of a program's folder for each run, and the files that the run saved there."""

import hashlib
import re
import shutil
from pathlib import Path

from benchmarks.public.catalogue import Program


class Folder:
    """Lies at the same place under `top` as the original under `root`. Its neighbours are links, for `../data`.

    A program that lies in `root` itself gets only the files there, since the folders are other programs'.
    """

    def __init__(self, root: Path, program: Program, top: Path) -> None:
        shutil.rmtree(top, ignore_errors=True)
        source, self.path, self._ignored = root, top, program.ignored
        for part in Path(program.folder).parts:
            self.path.mkdir()
            for each in source.iterdir():
                if each.name != part:
                    (self.path / each.name).symlink_to(each)
            source, self.path = source / part, self.path / part
        others = [each.name for each in root.iterdir() if each.is_dir()] if source == root else []
        shutil.copytree(source, self.path, ignore=lambda *_: [".git", "__pycache__", *others])
        self._before = self._stamps()

    def _stamps(self) -> dict[str, int]:
        files = (each for each in self.path.rglob("*") if each.is_file() and "__pycache__" not in each.parts)
        return {str(each.relative_to(self.path)): each.stat().st_mtime_ns for each in files}

    def saved(self) -> dict[str, str]:
        """The digest of each file that is new or was written again."""
        names = sorted(name for name, _ in self._stamps().items() - self._before.items())
        compared = (name for name in names if not (self._ignored and re.search(self._ignored, name)))
        return {name: hashlib.sha256((self.path / name).read_bytes()).hexdigest()[:16] for name in compared}
