"""Serves a Node on a Unix socket. gitmd does so for the whole node; `gitm run` without a daemon, for itself."""

import contextlib
import json
import logging
import socket
import struct
import threading
import time
from collections.abc import Callable, Iterable
from importlib import metadata
from typing import TYPE_CHECKING

from pydantic import TypeAdapter, ValidationError
from pydantic_core import to_json

from gitmd.diagnosis.result import Bottleneck, Diagnosis
from gitmd.gate.evidence import Evidence
from gitmd.job import wire
from gitmd.job.node import Caller, Node
from gitmd.job.plan import Ending
from gitmd.job.queries import Queries, telling
from gitmd.job.searches import Searches
from gitmd.job.wire import Message, WireError, field, run_id
from gitmd.ledger.records import Allocation, Run
from gitmd.report import summary
from gitmd.telemetry.peaks import PeakFile

if TYPE_CHECKING:
    from gitmd.ledger.sync import Sync

PATIENCE_S = 5.0
BACKLOG = 1024
MAX_WORKERS = 256
_REVIEWS = (
    *("runs", "shapes", "trials", "audit", "show", "report", "why", "savings", "fleet"),
    *("pin", "unpin", "revoke", "confirm", "export", "prune"),
)
_DIAGNOSIS = TypeAdapter(Diagnosis)
_BOTTLENECK = TypeAdapter[Bottleneck](Bottleneck)

MakeWay = Callable[[bool], None]
"""Hears that a job is coming, and whether the prolog said so."""

log = logging.getLogger(__name__)


def _exit(node: Node, peaks: PeakFile, caller: Caller, request: Message) -> Message:
    """Closes the run, and answers with the lines that the user reads."""
    status = int(field(request, "wait_status")) & 0xFFFF
    run = node.closer.close(run_id(field(request, "token")), status, caller)
    if not run:
        raise WireError("no such run")
    queries, runs = Queries(node.ledger, Caller(run.uid, 0), peaks), [run]
    if run.door == "batch":  # its steps have spoken for themselves
        runs = [
            each for each in telling(queries.find(Run, 1000, job_id=run.job_id)) if run.id in (each.id, each.parent)
        ]
    return {"say": summary.lines([queries.view(each, brief=True) for each in runs[-summary.MAX_RUNS :]])}


def _hook(node: Node, caller: Caller, request: Message) -> Message:
    job_id, uid = str(int(field(request, "job_id"))), int(field(request, "uid"))
    if not caller.is_admin:
        raise WireError("only Slurm opens and closes allocations")
    if field(request, "op") == "epilog":
        node.closer.close_allocation(job_id, uid)
    else:
        account, partition = (field(request, key)[:256] or None for key in ("account", "partition"))
        node.open_allocation(Allocation(id=job_id, uid=uid, account=account, partition=partition))
    return {}


def _call(node: Node, peaks: PeakFile, caller: Caller, op: str, arguments: dict[str, object]) -> object:
    if op == "hello":
        models = [gpu.model for gpu in node.telemetry.gpus]
        return {
            "version": metadata.version("gitm"),
            "gpus": models,
            "peaks": {each: peaks.get(each) for each in models},
        }
    if op not in ("plan", "profile", "advice", "trial", "end"):
        raise WireError(f"unknown operation {op[:40]!r}")
    searches = Searches(node, caller, str(arguments.get("token")))
    if op == "plan":
        return searches.plan(bool(arguments.get("fresh")))
    if op == "advice":
        return searches.advice(_BOTTLENECK.validate_python(arguments.get("bottleneck")))
    if op == "profile":
        searches.profile(_DIAGNOSIS.validate_python(arguments.get("diagnosis")))
    elif op == "trial":
        searches.trial(Evidence.model_validate(arguments.get("evidence")))
    else:
        searches.end(Ending.model_validate(arguments.get("ending")))
    return None


def _answer(
    node: Node, peaks: PeakFile, sync: "Sync | None", connection: socket.socket, private: bool, make_way: MakeWay
) -> Message:
    def ask(**question: Iterable[str]) -> Message:
        wire.send(connection, "question", **question)
        return wire.receive(connection, PATIENCE_S)

    pid, uid, _ = struct.unpack("iII", connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
    caller, request = Caller(uid, pid), wire.receive(connection, PATIENCE_S)
    op = field(request, "op")
    if private and not caller.is_admin:
        raise WireError("this ledger is another user's")
    if op in ("start", "prolog"):
        make_way(op == "prolog" and caller.is_admin)
    if op == "start":
        return node.start(caller, request, ask)
    if op == "exit":
        return _exit(node, peaks, caller, request)
    if op in ("prolog", "epilog"):
        return _hook(node, caller, request)
    arguments = dict(json.loads(field(request, "json") or "{}"))
    if op in _REVIEWS:
        from gitmd.job import review  # not at the top: `gitm run` would wait for it

        asked = review.Review(node, peaks, sync, caller, review.Request.model_validate(arguments))
        return {"json": [to_json(asked.answer(op)).decode()], "say": [f"warning: {each}" for each in asked.warnings]}
    return {"json": [to_json(_call(node, peaks, caller, op, arguments)).decode()]}


class Server:
    def __init__(
        self, path: str, node: Node, peaks: PeakFile, make_way: MakeWay = lambda _: None, sync: "Sync | None" = None
    ) -> None:
        """A path that starts with @ is abstract, and serves only this process's user."""
        self.node, self._private, self._stopping = node, path.startswith("@"), False
        self._peaks, self._make_way, self._sync = peaks, make_way, sync
        self._listener = socket.socket(socket.AF_UNIX)
        self._listener.bind(wire.address(path))
        self._listener.listen(BACKLOG)
        self._lock, self._idle, self._workers = threading.Lock(), 0, list[threading.Thread]()
        for _ in range(2):
            self._hire()

    def _hire(self) -> None:
        with contextlib.suppress(RuntimeError):  # out of threads
            worker = threading.Thread(target=self._work, daemon=True)
            worker.start()
            self._workers.append(worker)
            self._idle += 1

    def _work(self) -> None:
        """Each worker accepts for itself: handing a connection to another thread would cost each launch 1 ms."""
        while not self._stopping:
            try:
                connection = self._listener.accept()[0]
            except OSError as error:  # stopping, or out of descriptors
                if not self._stopping:
                    log.error("cannot take a request: %s", error)
                    time.sleep(0.1)
                continue
            with self._lock:
                self._idle -= 1
                if not self._idle and len(self._workers) < MAX_WORKERS:
                    self._hire()
            self._serve(connection)
            with self._lock:
                self._idle += 1

    def _serve(self, connection: socket.socket) -> None:
        op, reply = "error", Message()
        try:
            op, reply = "answer", _answer(self.node, self._peaks, self._sync, connection, self._private, self._make_way)
        except (ValidationError, TypeError):
            reply["why"] = ["the request is malformed"]
        except (WireError, ValueError, TimeoutError, ConnectionError) as error:
            reply["why"] = [str(error)[:500]]
        except Exception as error:
            cause = getattr(error, "orig", error)  # SQLAlchemy's own text quotes the statement's values
            log.error("a request failed: %r", cause, exc_info=log.isEnabledFor(logging.DEBUG))
            reply["why"] = [f"it failed ({cause})"[:500]]
        with contextlib.suppress(OSError), connection:  # the caller may not have waited
            connection.settimeout(PATIENCE_S)
            wire.send(connection, op, **reply)

    def stop(self) -> None:
        """Answers the requests under way, then closes the ledger."""
        self._stopping = True
        self._listener.shutdown(socket.SHUT_RDWR)
        for worker in self._workers:
            worker.join()
        self._listener.close()
        if self._sync:
            self._sync.stop()
        self.node.stop()
