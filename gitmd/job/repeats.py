"""The tasks of a step ask the same at the same time, so what one was asked and told serves the others."""

import hashlib
import time
from collections.abc import Callable, Iterable

from gitmd.job.facts import Ask
from gitmd.job.wire import Message

KEPT_S = 1.0
MAX_STEPS = 2048  # of conversations


class Repeats:
    def __init__(self) -> None:
        self._next: dict[bytes, tuple[bool, Message]] = {}  # by all that was said: whether it is the end, and what
        self._since = 0.0

    def answer(self, state: object, request: Message, ask: Ask, work_out: Callable[[Ask], Message]) -> Message:
        """`state`: all else that the answer depends on. A task whose facts differ from another's gets its own."""
        if (now := time.monotonic()) > self._since + KEPT_S or len(self._next) > MAX_STEPS:
            self._next, self._since = {}, now
        said, heard = hashlib.sha256(ascii((state, request)).encode()), list[tuple[Message, Message]]()

        def put(question: Message) -> Message:
            facts = ask(**question)
            said.update(ascii(facts).encode())
            return facts

        def remembering(**asked: Iterable[str]) -> Message:
            question = {kind: list(names) for kind, names in asked.items()}
            if heard and heard[0][0] == question:
                return heard.pop(0)[1]
            heard.clear()
            self._next[said.digest()] = False, question
            return put(question)

        while known := self._next.get(said.digest()):
            if known[0]:
                return known[1]
            heard.append((known[1], put(known[1])))
        answer = work_out(remembering)
        self._next[said.digest()] = True, answer
        return answer
