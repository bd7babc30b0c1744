"""Pairs the files of two runs, whose names may hold the time, or come from `mktemp`."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable

from gitmd.gate.outputs.stamps import IN_NAMES, Stamps

# events.out.tfevents.TIME.HOST.PID.COUNTER, and perhaps a suffix
_HOST_AND_PID = re.compile(r"(?<=\btfevents\.\d{10})\.[^/]*?\.\d+(?=\.\d+(?:\.?[^/.\d][^/]*)?$)")
_TEMPORARY = re.compile(r"(?<![^/])tmp(?:[a-z\d_]{8}|\.[A-Za-z\d]{10})(?![^/.])")  # Python's tempfile, and mktemp


def lasting(name: str) -> str:
    return _TEMPORARY.sub("tmp", name)


def launch_records(names: Collection[str]) -> set[str]:
    """Hydra's records of the command line, which hold the knob that a trial varies."""
    records = {name for name in names if "/.hydra/" in f"/{name}"}
    sweeps = (name for name in names if f"/{name}".endswith("/multirun.yaml"))
    return records | {n for n in sweeps if any(each.startswith(n.removesuffix("multirun.yaml")) for each in records)}


def _groups(names: Iterable[str]) -> dict[str, list[tuple[str, str]]]:
    groups = defaultdict(list)
    plain_names = ((lasting(_HOST_AND_PID.sub(".host.pid", name)), name) for name in names)
    for plain, name in sorted(plain_names, key=lambda each: (each[0], "" if _TEMPORARY.search(each[1]) else each[1])):
        groups[IN_NAMES.sub("\0", plain)].append((plain, name))
    return groups


def pair(ours: Collection[str], theirs: Collection[str], stamps: Stamps) -> dict[str, str]:
    """Their name for each of ours that has a partner. Names that differ only in time stamps are paired in order,
    and temporary ones in the order given."""
    their_groups, pairs = _groups(theirs), {}
    for key, group in _groups(ours).items():
        for (our_plain, mine), (their_plain, other) in zip(group, their_groups.get(key, ()), strict=False):
            if stamps.align(our_plain, their_plain, IN_NAMES) == our_plain:
                pairs[mine] = other
    return pairs
