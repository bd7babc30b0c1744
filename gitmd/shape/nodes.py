"""Recognises the job's own nodes in a word, without expanding Slurm's list of them."""

import re

MAX_CHARACTERS = 16384  # of the list
SHORTEST_BARE_NAME = 5  # `n1` is a host only before a port

_ITEM = re.compile(r"([\w.-]{1,64})(?:\[([\d,-]+)\])?(?:,|$)")
_HOST = re.compile(r"(?<![\w-])([A-Za-z][A-Za-z\d-]{0,63})(?![\w-])((?:\.[a-z][\w.-]{0,200})?:\d{4,5}\b)?")


class Nodes:
    def __init__(self, nodelist: str) -> None:
        self._items = _ITEM.findall(nodelist[:MAX_CHARACTERS])
        self._known: dict[str, bool] = {}

    def _has(self, name: str) -> bool:
        for prefix, ranges in self._items:
            if name == prefix and not ranges:
                return True
            if ranges and name.startswith(prefix) and (number := name[len(prefix) :]).isdigit():
                for each in ranges.split(","):
                    low, _, high = each.partition("-")
                    if (len(low), low) <= (len(number), number) <= (len(high or low), high or low):
                        return True
        return False

    def _replace(self, match: re.Match[str]) -> str:
        if (name := match[1]) not in self._known:
            self._known[name] = len(self._known) < 4096 and self._has(name)
        return "<host>" if self._known[name] and (match[2] or len(name) >= SHORTEST_BARE_NAME) else match[0]

    def masked(self, text: str) -> str:
        return _HOST.sub(self._replace, text)
