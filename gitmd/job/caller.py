"""Who is at the other end of the socket."""

import os
from dataclasses import dataclass


@dataclass(frozen=True)
class Caller:
    uid: int
    pid: int

    @property
    def is_admin(self) -> bool:
        return self.uid in (0, os.getuid())

    @property
    def viewer(self) -> int | None:
        """The one user whose records they may see; None for all."""
        return None if self.is_admin else self.uid
