"""The long-lived state under which a region is called, and the plans that are good while it holds."""

from __future__ import annotations

import _thread
import functools
import weakref
from collections.abc import Hashable, Sequence
from typing import Any

import torch

from ..purity import global_streams
from ..purity.arguments import ATOMS, Arguments
from ..purity.snapshot import Snapshot
from ..purity.variables import Change, Variables
from ..torchutil import process_state
from ..torchutil.process_state import Unfit
from . import call_warnings
from .capture.autocast_casts import Mirrors
from .graphed_call import Plan
from .known_path import Path
from .recording import Reads

MAX_STATES = 4  # of one set of models
MAX_MODEL_SETS = 64
IDLE_SWEEPS = 20  # after which a state may no longer keep a model alive
MAX_MOVING_BYTES = 256 << 20  # of weights that keep getting other memory, and are then copied for each replay
SETTLED_REPLAYS = 8  # after which a move is an event, such as an epoch's end, and not part of each step


class _Snapshot(Snapshot):
    is_for_a_tape = True

    def __init__(self, root: Any, seen: Reads, others: Sequence[Any], variables: Variables) -> None:
        super().__init__(root, seen, others, variables)
        if "get_ident" in seen.names or seen.has_called(["get_ident"]):
            self._thread = process_state.thread_token()

    def _visit(self, kind: str, value: Any) -> None:
        if not (global_streams.is_draw(value) or value is call_warnings.STOCK or value is _thread.get_ident):
            super()._visit(kind, value)

    def _logger(self, logger: Any) -> None:
        """It remembers which levels are off, and forgets that whenever a level is set on any logger."""
        super()._logger(logger)
        self._pending += [type(logger), *(value for name, value in vars(logger).items() if name in self._names)]


class State:
    def __init__(self, arguments: Arguments, seen: Reads, variables: Variables, on_death: Any) -> None:
        """The first model among the arguments is not kept alive: `on_death` is called when it goes."""
        root = next((each for each in arguments.pinned if isinstance(each, torch.nn.Module)), None)
        others = [*(each for each in arguments.pinned if each is not root), *arguments.classes]
        take = functools.partial(_Snapshot, root, seen, others, variables)
        was_open = seen.reads_any_name
        try:
            self.snapshot = take()
        except Unfit:
            if seen.reads_any_name == was_open:
                raise
            self.snapshot = take()
        self.seen, self._others, self._root = seen, others, root is not None and weakref.ref(root, on_death)
        self.reachable = {each._cdata: each for each in (*self.snapshot.tensors, *self.snapshot.sparse)}
        self.plans: dict[Hashable, Plan | None] = {}  # None for a kind of call that is unfit
        self.mirrors: dict[object, Mirrors] = {}
        self.signatures: set[int] = set()  # of the tapes that have been checked
        self.path: Path | None = None  # the lines that their calls ran; None if the last call ran others
        self.whole_path = Path()
        self.off_the_path: set[Hashable] = set()  # outlines whose calls left it, and are next followed in full
        self.is_confirmed = False  # a followed call has been seen not to change it
        self.idle_sweeps = 0
        self.holds_models = (
            self.snapshot.is_cyclic or root is None or any(isinstance(m, torch.nn.Module) for m in others)
        )

    def changes(self) -> list[Change]:
        is_settled = sum(plan.hits for plan in self.plans.values() if plan) >= SETTLED_REPLAYS
        return self.snapshot.changes() + ([] if is_settled else self.snapshot.moves(MAX_MOVING_BYTES))

    def inherit(self, earlier: State) -> None:
        """Takes over the plans of a state that still holds, but watches fewer names."""
        self.plans, self.mirrors, self.signatures = earlier.plans, earlier.mirrors, earlier.signatures
        self.whole_path = earlier.whole_path


class States:
    """The states of one region, by the long-lived objects among its arguments."""

    def __init__(self) -> None:
        self.variables = Variables()
        self._all: dict[Hashable, list[State]] = {}
        self._changed: set[tuple[int, Any]] = set()

    def __iter__(self) -> Any:
        return iter([state for states in list(self._all.values()) for state in states])

    def clear(self) -> None:
        self._all.clear()

    def _key(self, arguments: Arguments) -> Hashable:
        return tuple(map(id, arguments.pinned)), frozenset(arguments.classes)

    def have_served(self, arguments: Arguments) -> bool:
        """Whether there are plans for these models, in any state."""
        return any(any(state.plans.values()) for state in self._all.get(self._key(arguments), ()))

    def latest(self, arguments: Arguments) -> State | None:
        """The one that held last, if a graph can safely read its tensors. It has yet to be confirmed."""
        states = self._all.get(self._key(arguments))
        return states[0] if states and states[0].snapshot.are_tensors_in_place() else None

    def find(self, arguments: Arguments) -> State | None:
        states = self._all.get(self._key(arguments), ())
        for index, state in enumerate(states):
            if state.snapshot.holds():
                if index:
                    states.insert(0, states.pop(index))  # type: ignore[union-attr]
                return state
        return None

    def add(self, arguments: Arguments, seen: Reads, earlier: State | None = None) -> State:
        key = self._key(arguments)
        # The callback is in C: a signal handler's exception would be lost in one written in Python.
        state = State(arguments, seen, self.variables, functools.partial(self._all.pop, key))
        if earlier:
            state.inherit(earlier)
        others = [each for each in self._all.pop(key, []) if each is not earlier]
        self._all[key] = [state, *others[: MAX_STATES - 1]]
        if len(self._all) > MAX_MODEL_SETS:
            del self._all[next(iter(self._all))]
        return state

    def drop(self, state: State) -> None:
        for key, states in list(self._all.items()):
            if state in states:
                states.remove(state)
                if not states:
                    self._all.pop(key, None)

    def learn_from_call(self, state: State) -> None:
        """The call has changed what its snapshot watches. A new entry may be a cache that fills once."""
        self._make_variable([each for each in state.snapshot.changes() if not each.is_new or self._is_again(each)])
        self.drop(state)

    def learn_from_program(self, arguments: Arguments, counters: set[str]) -> bool:
        """No state holds. A place that keeps getting other tensors becomes a variable, but a flag makes a new state.
        Returns whether the variables have changed."""
        states = self._all.get(self._key(arguments))
        found = []
        for change in states[0].changes() if states else ():
            value = change.container if change.key is None else change.container.get(change.key)
            is_flag = type(value) in ATOMS or type(value) is float
            if (type(change.key) is str and change.key in counters) or (not is_flag and self._is_again(change)):
                found.append(change)
        self._make_variable(found)
        return bool(found)

    def _is_again(self, change: Change) -> bool:
        place = id(change.container), change.key if type(change.key) in ATOMS else None
        is_again = place in self._changed
        self._changed.add(place)
        return is_again

    def _make_variable(self, changes: list[Change]) -> None:
        entries = self.variables.entries
        for each in changes:
            if type(each.container) is list:
                self.variables.lists[id(each.container)] = each.container
            elif each.key not in (keys := self.variables.keys(each.container)):
                entries[id(each.container)] = each.container, (*keys, each.key)
        if changes:
            self.clear()

    def sweep(self, is_urgent: bool) -> None:
        """Drops the states whose snapshots keep alive what the program has since let go."""
        for state in self:
            state.idle_sweeps += 1
            is_abandoned = state.holds_models and (is_urgent or state.idle_sweeps > IDLE_SWEEPS)
            if is_abandoned or ((is_urgent or state.idle_sweeps > 1) and state.snapshot.keeps_the_dead()):
                self.drop(state)
        if not self._all and is_urgent:
            self.variables = Variables()
