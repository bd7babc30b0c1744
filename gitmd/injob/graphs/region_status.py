"""What has been learnt about a region so far, and whether it is still worth trying."""

from __future__ import annotations

from ..purity import call_tracer, program_lines
from ..torchutil.process_state import Unfit
from .context import Context
from .graphed_call import LastingUnfit
from .payback import Payback
from .recording import Reads
from .state import States

MAX_SETBACKS = 3  # refusals for the time being, after which one is final
MAX_WASTED = 16  # calls that were followed or recorded in vain, and one more for each 20 replays


class RegionStatus:
    def __init__(self, context: Context, name: str) -> None:
        self.context, self.name = context, name
        self.states, self.payback = States(), Payback()
        self.seen: Reads | None = None  # all the lines that its calls have run
        self.refusal = ""  # why it is not replayed, for now or for good
        self.is_refused = self.has_plans = False
        self.rest = 0  # calls to let pass before trying again
        self.replays = self.setbacks = self._wasted = 0
        self.idle_variants: set[str] = set()  # variants that change nothing here
        self.disproved: set[object] = set()  # tapes that gave other bytes, and so may match by chance, as on zeros
        self._replays_before = 0  # of all regions, at the last refusal

    def refuse(self, reason: str, is_final: bool = True) -> None:
        self.refusal, self.setbacks = program_lines.placed(reason), self.setbacks + 1
        self.is_refused = is_final or self.setbacks >= MAX_SETBACKS
        self.rest, self.has_plans = 4**self.setbacks, False
        self.states, self._replays_before = States(), self.context.replays

    @property
    def is_replaying(self) -> bool:
        return self.has_plans and self.replays > 0

    def pass_a_call(self) -> None:
        """Counts one call of its rest. It is not tried again if the functions that it calls were replayed meanwhile."""
        self.rest -= 1
        if not self.rest and self.refusal and not self.has_plans and self.context.replays > self._replays_before:
            self.is_refused = True

    def waste(self, reason: str) -> None:
        self._wasted += 1
        if self._wasted > MAX_WASTED + self.replays // 20:
            self.refuse(reason)

    def fail(self, unfit: Unfit) -> None:
        """One call has shown an obstacle, which may be a rare one."""
        if self.has_plans and not isinstance(unfit, LastingUnfit):
            self.waste(str(unfit))
        else:
            self.refuse(str(unfit), isinstance(unfit, LastingUnfit) or str(unfit).startswith(call_tracer.TOO_LONG))
