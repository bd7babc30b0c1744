"""Whether two runs wrote the same thing."""

import fnmatch
import hashlib
import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from gitmd.gate import numbers
from gitmd.gate.evidence import Refused, RefusedVerdict
from gitmd.gate.sandbox import STDOUT as STDOUT
from gitmd.gate.sandbox import on_any_node
from gitmd.policy.model import Output, Policy

Check = Callable[[str, Path, Path], str | None]
"""Runs the user's command on a baseline's file and a candidate's; returns how it failed, if it did."""


@dataclass(frozen=True)
class Written:
    path: Path
    digest: bytes
    rule: Output


def _matches(name: str, pattern: str, cwd: str) -> bool:
    full, wanted = (os.path.normpath(os.path.join(cwd, os.path.expanduser(each))) for each in (name, pattern))
    relative = os.path.normpath(pattern)
    return (
        full == wanted
        or full.startswith(wanted + "/")
        or fnmatch.fnmatchcase(name, relative)
        or fnmatch.fnmatchcase(full, wanted)
    )


def select(files: Mapping[str, Path], policy: Policy, cwd: str) -> dict[str, Written]:
    """The files that count, each under the first rule that names it. Raises Refused if a rule names none."""
    default = Output(path="*", compare="numeric" if policy.numerics == "tolerant" else "bytes")
    chosen = {}
    for rule in policy.outputs or (default,):
        names = [n for n in files if (rule.path == STDOUT if n == STDOUT else _matches(on_any_node(n), rule.path, cwd))]
        if not names and policy.outputs:
            others = sorted(set(files) - {STDOUT})
            wrote = ", ".join(others[:5]) + (f" and {len(others) - 5} more" if others[5:] else "")
            raise Refused("rolled-back", f"did not write {rule.path}", f"wrote {wrote or 'no file'}")
        for name in names:
            if name not in chosen:
                with files[name].open("rb") as file:
                    chosen[name] = Written(files[name], hashlib.file_digest(file, "sha256").digest(), rule)
    return chosen


def is_finite(output: Written) -> bool:
    parsed = numbers.read(output.path)
    return parsed is None or parsed.finite()


def difference(baseline: Written, other: Written, check: Check) -> str | None:
    """How two files with different bytes fail their rule, if they do."""
    rule = baseline.rule
    if rule.command:
        return check(rule.command, baseline.path, other.path)
    if rule.compare == "bytes":
        return "has other bytes"
    ours, theirs = numbers.read(baseline.path), numbers.read(other.path)
    if ours is None or theirs is None:
        return "has other bytes, and is not JSON, CSV, NumPy or text of a size that can be compared as numbers"
    return ours.difference(theirs, *rule.tolerance)


class Reference:
    """The first baseline run's outputs, against which every later run is held."""

    def __init__(self, outputs: dict[str, Written], tolerant: bool, check: Check, argv: Sequence[str]) -> None:
        self._words = {word for word in re.split(r"[\s=/'\"]", " ".join(argv[1:])) if len(word) > 2}
        self._outputs, self._tolerant, self._check = outputs, tolerant, check
        self._unsteady: set[str] = set()
        self._accepted: set[tuple[str, bytes]] = set()
        self._finite = {name for name, output in outputs.items() if is_finite(output)}
        if not any(output.path.stat().st_size for output in outputs.values()):
            raise Refused("skipped", f"wrote nothing to compare, so nothing can be verified; {STDOUT} can be an output")
        for name, output in outputs.items():
            if output.rule.command and (failure := check(output.rule.command, output.path, output.path)):
                raise self._refusal("skipped", name, f"{failure}, against itself")
            if name not in self._finite and not output.rule.command:
                raise self._refusal("invalid", name, "holds NaN or infinity")

    def _refusal(self, verdict: RefusedVerdict, name: str, fault: str) -> Refused:
        """A name made from an argument is for the user's eyes, not the ledger's."""
        named_by_policy = name in self._outputs and self._outputs[name].rule.path == name
        if named_by_policy or not any(word in name for word in self._words):
            return Refused(verdict, f"{name} {fault}")
        return Refused(verdict, f"an output named by an argument {fault}", f"{name} {fault}")

    def hold(self, outputs: dict[str, Written], is_baseline: bool) -> bool:
        """Returns whether all bytes are the same; raises Refused unless the outputs are equivalent."""
        if odd := sorted(outputs.keys() ^ self._outputs.keys()):
            raise self._refusal("rolled-back", odd[0], "is written by one run and not by another")
        changed = [name for name, output in outputs.items() if output.digest != self._outputs[name].digest]
        for name in changed:
            if is_baseline:
                self._unsteady.add(name)
            if (name, outputs[name].digest) in self._accepted:
                continue
            if name in self._finite and not is_finite(outputs[name]):
                raise self._refusal("invalid", name, "holds NaN or infinity")
            if not self._tolerant and name not in self._unsteady:
                raise self._refusal("rolled-back", name, "has other bytes, and the policy's numerics are exact")
            if failure := difference(self._outputs[name], outputs[name], self._check):
                raise self._refusal("rolled-back", name, f"{failure}")
            self._accepted.add((name, outputs[name].digest))
        return not changed
