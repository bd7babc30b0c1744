"""Watches one running workload: samples its GPUs, and opens windows once it is past start-up."""

import contextlib
import functools
import math
import threading
from collections.abc import Callable, Collection, Sequence
from pathlib import Path

from gitmd.diagnosis.result import Diagnosis
from gitmd.ledger.records import Run
from gitmd.telemetry import tenants
from gitmd.telemetry.devices import Reading, Telemetry, Usage
from gitmd.trace import spool

SAMPLE_EVERY_S = 0.5
SETTLE_S = 1.5  # of work on the GPU before the first window
PATIENCE_S = 30.0  # after CUDA's start, when the GPU shows no work
BUSY_PERCENT = 3
WINDOW_S = 1.5
FLUSH_S = 5.0
LATER_S = 300.0  # one more window, for jobs whose first minutes are not typical
MAX_WINDOWS = 2
CHECK_AFTER_S = 120.0  # of work on the GPU before a replay's one window
NEIGHBOUR = "neighbour"  # a mark in the spool: another job has been seen on this one's GPU
_LOST = "Not traced: the GPU could not be read."
_SPINNING = "Not traced: the GPU was always busy and its memory idle, as under a kernel that never ends."
_BLIND = (
    "Not traced: {}, so gitm cannot rule out a kernel that never ends, which tracing would deadlock. "
    "If the job has none, run it once with --gitm=profile; later runs get live levers from that."
)


def may_wait_for_the_host(reading: Reading) -> bool:
    """Starting CUPTI waits for running kernels and holds up the host's calls, so it would deadlock with a kernel
    that spins until the host stops it. Such a kernel keeps the GPU always busy, and its memory idle."""
    return reading.busy_percent == 100 and (reading.memory_busy_percent or 0) < BUSY_PERCENT


def _can_detach(statuses: Sequence[spool.Status]) -> bool:
    """Processes that share a GPU may wait for each other's kernels."""
    return len(statuses) == 1 and has_detached(statuses) and len(statuses[0].gpu_uuids) <= 1


def has_detached(statuses: Sequence[spool.Status]) -> bool:
    return all(status.state == "clean" and not status.graphs for status in statuses)


class Watch:
    def __init__(
        self,
        folder: Path,
        uuids: Sequence[str],
        telemetry: Telemetry,
        analyse: Callable[[int], None] | None,
        pid: int,
        trace_graphs: bool = False,
        is_check_due: Callable[[], bool] | None = None,
        run: Run | None = None,
        is_asked: bool = False,
    ) -> None:
        """`analyse` is given each finished window's id; None means that no window is wanted. With `is_check_due`,
        which no launch waits for, there is at most one. `is_asked`: the user wants a trace, even where nothing shows
        whether a kernel never ends."""
        self.folder, self.pid = folder, pid
        self._uuids, self._telemetry, self._analyse = set(uuids) - {""}, telemetry, analyse
        self._run, self._has_neighbour, self._is_asked = run, False, is_asked
        self._usage: dict[str, Usage] = {}
        self._lock = threading.Lock()
        self._sampled = -SAMPLE_EVERY_S
        self._cuda_since: float | None = None
        self._busy_since: float | None = None
        self._opened: float | None = None
        self._is_open = False
        self._obstacle: str | None = None  # to a window, as of the last sample
        self._windows = 0
        self._trace_graphs, self._is_check_due = trace_graphs, is_check_due and functools.cache(is_check_due)

    def tick(self, now: float) -> None:
        statuses = spool.read_statuses(self.folder) if self._analyse else []
        if statuses and self._cuda_since is None:
            self._cuda_since = now
        if now - self._sampled >= SAMPLE_EVERY_S:
            self._sample(now, {uuid for status in statuses for uuid in status.gpu_uuids})
        with self._lock:
            if not self._analyse or self._cuda_since is None:
                return
            if self._is_open:
                assert self._opened is not None
                flushed = all(status.finished_window == self._windows for status in statuses)
                if flushed or now - self._opened > WINDOW_S + FLUSH_S:
                    self._close_window()
            elif self._has_seen_enough(statuses):
                self._analyse = None
            elif now >= self._due(self._cuda_since) and not (self._obstacle or spool.open_window_id(self.folder)):
                self._windows, self._opened, self._is_open = self._windows + 1, now, True
                spool.open_window(self.folder, spool.Window(self._windows, WINDOW_S, graphs=self._trace_graphs))

    def _has_seen_enough(self, statuses: Sequence[spool.Status]) -> bool:
        if self._is_check_due:
            return bool(self._windows) or not (_can_detach(statuses) and self._is_check_due())
        return self._windows == MAX_WINDOWS or bool(self._windows and any(status.graphs for status in statuses))

    def stop_tracing(self) -> bool:
        """Returns whether a window was open or still to come."""
        with self._lock:
            was_wanted, self._analyse = self._analyse is not None, None
        return was_wanted

    def _due(self, cuda_since: float) -> float:
        if self._opened is not None:
            return self._opened + LATER_S
        if self._is_check_due:
            return math.inf if self._busy_since is None else self._busy_since + CHECK_AFTER_S
        return cuda_since + PATIENCE_S if self._busy_since is None else self._busy_since + SETTLE_S

    def _sample(self, now: float, announced: set[str]) -> None:
        self._sampled = now
        is_part = bool(self._run and self._run.context.gpu_share < 1)
        # In a slice, CUDA announces the whole card.
        self._uuids = announced & {gpu.uuid for gpu in self._telemetry.gpus if not gpu.is_shared} or self._uuids
        readings = {uuid: self._telemetry.read(uuid) for uuid in self._uuids}
        shared = {uuid for uuid, reading in readings.items() if self._sees_neighbour(reading) or is_part}
        with self._lock:
            self._usage = {uuid: self._usage.get(uuid) or Usage() for uuid in readings}
            for uuid, reading in readings.items():
                if uuid in shared:
                    self._usage[uuid].skip(reading.memory_bytes if uuid.startswith("MIG-") else None)
                else:
                    self._usage[uuid].add(reading)
        self._obstacle = self._find_obstacle(readings.values(), bool(shared), announced <= self._uuids)
        busy = [reading.busy_percent for reading in readings.values() if reading.busy_percent is not None]
        if self._cuda_since is not None and self._busy_since is None and max(busy, default=100) >= BUSY_PERCENT:
            self._busy_since = now

    def _find_obstacle(self, readings: Collection[Reading], is_shared: bool, reads_all: bool) -> str | None:
        if any(reading.is_lost for reading in readings):
            return _LOST
        if any(map(may_wait_for_the_host, readings)):
            return _SPINNING
        if self._is_asked:
            return None
        if is_shared:
            return _BLIND.format("the GPU is shared, and its utilization is not this job's alone")
        if not (readings and reads_all) or any(reading.busy_percent is None for reading in readings):
            return _BLIND.format("the GPU's utilization is unknown")
        return None

    def _sees_neighbour(self, reading: Reading) -> bool:
        run = self._run
        # A pod's uid is no user's, so its processes cannot be told from others.
        if (
            not run
            or run.door == "pod"
            or not any(tenants.is_neighbour(pid, run.uid, run.job_id) for pid in reading.pids)
        ):
            return False
        with contextlib.suppress(OSError):
            if not self._has_neighbour:
                spool.put(self.folder, NEIGHBOUR, "")
            self._has_neighbour = True
        return True

    def _close_window(self) -> None:
        spool.close_window(self.folder, self._windows)
        self._is_open = False
        if self._analyse:
            self._analyse(self._windows)

    def finish(self) -> tuple[dict[str, dict[str, float | None]], Diagnosis | None]:
        """Each GPU's usage, and why there is no trace if one was wanted and no window opened."""
        with self._lock:
            excuse = None
            if self._is_open:
                self._close_window()
            elif self._analyse and not self._windows and not self._is_check_due:
                excuse = self._obstacle or "The job ended before a window was due."
                if excuse != _LOST and not spool.read_statuses(self.folder):
                    gpus, absence = self._telemetry.gpus, self._telemetry.absence
                    excuse = "No process of the job started CUDA." if gpus else f"This node has no GPU ({absence})."
            self._analyse = None
            usage = {uuid: each.summary() for uuid, each in self._usage.items()}
        return usage, Diagnosis.unknown(excuse) if excuse else None
