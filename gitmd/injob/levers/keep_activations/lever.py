"""Stands in front of `torch.utils.checkpoint.checkpoint`, and decides which calls keep their activations."""

from __future__ import annotations

import contextlib
import functools
import inspect
import time
import types
from collections.abc import Callable
from typing import Any

import torch
import torch.utils.checkpoint as stock

from ...gate.lever import LeverProtocol
from ...gate.live_gate import LiveGate
from ...gate.patch import Patch
from ...purity.call_tracer import Reads
from ...torchutil import hidden_writes, process_state, releases
from ...torchutil.process_state import PASS, State, Unfit
from ...torchutil.random_state import RandomState
from . import non_reentrant, reentrant, watch
from .call import Call
from .proof import Path, Proof
from .room import Room
from .store import Outcomes, Store

IDLE_S = 10.0  # after which snapshots are let go, with what they keep alive
IDLE_STEPS = 64
MAX_PROOFS = 4096
_OPTIONS = {*inspect.unwrap(stock.checkpoint).__kwdefaults__, "preserve_rng_state"}  # the rest go to the function
_KNOWN = {"use_reentrant", "context_fn", "determinism_check", "debug", "early_stop", "preserve_rng_state"}
_INNER = "__dynamo_disable"


class _CheckpointPatch(Patch):
    """Programs hold `checkpoint` by name. At each call it looks up the function that does its work, which it makes at
    the first, with an import that takes seconds."""

    def __init__(self, gate: LiveGate, lever: Callable[..., Any]) -> None:
        owner = stock.checkpoint
        while not hasattr(owner, _INNER) and hasattr(owner, "__wrapped__"):
            owner = owner.__wrapped__
        if not hasattr(owner, _INNER):
            twin = types.FunctionType(owner.__code__, owner.__globals__, None, owner.__defaults__, owner.__closure__)
            twin.__kwdefaults__ = owner.__kwdefaults__
            setattr(owner, _INNER, torch._disable_dynamo(twin))  # which makes it in PyTorch's own way, when called
        super().__init__(owner, _INNER, [gate], lever)


class _Function:
    """What PyTorch is given to checkpoint. Its first call runs `forward`, its second `recompute` if there is one, and
    any other the program's function."""

    def __init__(self, function: Any, forward: Callable[[], Any], recompute: Callable[..., Any] | None) -> None:
        self._function = function
        self._forward: Callable[[], Any] | None = forward
        self.recompute = recompute

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if self._forward:
            forward, self._forward = self._forward, None
            return forward()
        function, self.recompute = self.recompute or self._function, None
        return function(*args, **kwargs)


class Lever(LeverProtocol):
    def __init__(self, gate: LiveGate) -> None:
        self._gate, self._outcomes = gate, Outcomes(gate)
        self._proofs: dict[Any, Proof] = {}
        self._step, self._is_on, self._has_stepped = 0, False, True
        self._stepped_at, self._idle_s = time.monotonic(), IDLE_S
        hidden_writes.watch_exports()
        self.patches = [
            _CheckpointPatch(gate, self._checkpoint),
            Patch(torch.autograd, "_engine_run_backward", [gate], self._backward),
        ]

    @functools.cached_property
    def _room(self) -> Room:
        return Room()

    def poll(self) -> None:
        if self._proofs and time.monotonic() - self._stepped_at > self._idle_s:
            self._proofs, self._idle_s = {}, 2 * self._idle_s  # the steps may be that long

    def close(self) -> None:
        self._proofs = {}
        hidden_writes.stop(self._gate.lever)

    def _backward(self, original: Any, /, *args: Any, **kwargs: Any) -> Any:
        self._has_stepped = True
        result = process_state.as_program(original, *args, **kwargs)
        hidden_writes.after_backward()
        return result

    def _begin_step(self) -> None:
        """The gate's iteration is a step, from the first checkpointed call after a backward pass."""
        self._has_stepped, self._stepped_at = False, time.monotonic()
        self._outcomes.report()
        self._is_on = self._gate.is_on(1) and hidden_writes.start_for_checkpoints(self._gate.lever)
        if self._is_on:
            self._step += 1
            self._room.begin_step()
            oldest = self._step - IDLE_STEPS
            self._proofs = {
                kind: each for kind, each in self._proofs.items() if each.is_alive and each.used_at > oldest
            }

    def _checkpoint(self, original: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not (args and torch.is_grad_enabled()) or torch._C._current_graph_task_id() >= 0:
            return PASS
        try:
            if self._has_stepped:
                self._begin_step()
            if not (self._is_on and self._gate.is_wanted and self._suits(args[1:], kwargs)):
                return PASS
            call = Call(args[0], args[1:], {name: value for name, value in kwargs.items() if name not in _OPTIONS})
            return self._serve(original, call, kwargs)
        except Unfit as unfit:
            self._excuse(unfit)
            return PASS

    def _excuse(self, unfit: Unfit) -> None:
        self._gate.excuse = f"the checkpointed function {unfit}"

    def _suits(self, args: tuple[Any, ...], options: dict[str, Any]) -> bool:
        """PyTorch saves the random state of those devices only that a positional argument is on."""
        memory = self._room.memory
        return bool(
            _OPTIONS.intersection(options) <= _KNOWN
            and options.get("context_fn", stock.noop_context_fn) is stock.noop_context_fn
            and options.get("determinism_check", "default") == "default"
            and not (options.get("debug") or stock._checkpoint_debug_enabled)
            and releases.saved_tensor_hooks() is None
            and torch._C._autograd._saved_tensors_hooks_is_enabled()
            and process_state.is_plain()
            and any(process_state.is_ordinary(each) and each.device == memory.device for each in args)
            and memory.is_current()
            and State.is_alone()
        )

    def _proof(self, kind: Any, call: Call) -> Proof:
        proof = self._proofs.get(kind)
        if not (proof and proof.is_alive):
            if len(self._proofs) >= MAX_PROOFS:
                raise Unfit("takes other constants or objects at each call")
            proof = self._proofs[kind] = Proof(call)
        proof.used_at = self._step
        return proof

    def _serve(self, original: Any, call: Call, options: dict[str, Any]) -> Any:
        is_reentrant = options.get("use_reentrant") is None or bool(options["use_reentrant"])
        if is_reentrant and not reentrant.suits(call):
            return PASS
        settings = watch.settings()
        proof = self._proof((call.outline, is_reentrant, settings, watch.autocast()), call)
        is_usual = proof.has_been_as_large(call, self._step)
        if proof.is_paused():
            return PASS
        known = proof.find(call)
        keeps = is_usual and not hidden_writes.may_miss(call.tensors)
        keeps = keeps and self._may_keep(proof, known, is_reentrant)
        if not (keeps if known else self._gate.can_afford and Reads.can_follow()):
            return PASS

        store, seen = Store(self._outcomes, keeps), None if known else Reads()
        watches = [watch.Watch(call, each, settings, keeps) for each in ([known] if known else proof.paths)]
        random = RandomState(self._room.memory.device)
        nested = (
            reentrant.Forward(call, store, known.cached_casts[call.layouts] if known else ()) if is_reentrant else None
        )
        preserves_draws = options.get("preserve_rng_state", True)
        run = (nested or non_reentrant.Forward(call, store, preserves_draws)).run
        forward = functools.partial(_follow, run, seen) if seen else functools.partial(self._retry, run, store, random)
        function = _Function(call.function, forward, nested.recompute if nested else None)
        result = process_state.as_program(original, function, *call.args, **options)

        is_kept = False
        try:  # the program has its result, whatever comes now
            taken = self._learn(proof, call, seen, watches, store, is_reentrant) if seen else watches[0]
            draws_again = not preserves_draws and random.has_moved()
            is_kept = bool(taken and not draws_again and store.seal(taken, self._room))
        except Exception:
            self._outcomes.absorb()
        finally:
            if not is_kept:
                store.drop()
                function.recompute = None
        return result

    def _may_keep(self, proof: Proof, known: Path | None, is_reentrant: bool) -> bool:
        """A call of a new size is followed, and kept at once if it turns out to take a known path."""
        paths = [known] if known else [] if is_reentrant else [each for each in proof.paths if each.layouts]
        if hidden_writes.may_miss_any():
            self._excuse(Unfit(hidden_writes.MAY_MISS_ANY))
            return False
        if not paths or any(each.may_have_aliases() for each in paths):
            return False
        if not (has_room := self._room.admits(proof.saved_bytes)):
            self._gate.lacks_memory()
        return has_room

    def _retry(self, run: Callable[[Any], Any], store: Store, random: RandomState) -> Any:
        """The call is pure, so it can start again with nothing kept."""
        try:
            return run(contextlib.nullcontext())
        except torch.OutOfMemoryError:
            store.drop()
            self._room.drop_in_place()
            random.restore()
        return run(contextlib.nullcontext())

    def _learn(
        self, proof: Proof, call: Call, seen: Reads, watches: list[watch.Watch], store: Store, is_reentrant: bool
    ) -> watch.Watch | None:
        """After a call that was followed. Returns the watch on its path, if it has been shown to have no effect."""
        try:
            if seen.obstacle:
                raise Unfit(seen.obstacle)
            if not proof.failures:
                self._gate.keep_warming()
            proof.saved_bytes = max(proof.saved_bytes, store.saved_bytes())
            taken = next((each for each in watches if each.path.seen.covers(seen)), None)
            if taken and not taken.is_unchanged():
                raise Unfit("changes state")
            if not taken or taken.path.needs_rehearsal:
                with self._gate.one_off(), process_state.undisturbed(), process_state.unheard():
                    if not taken:
                        proof.add(Path(call, seen))
                        return None
                    if not self._room.admits(proof.saved_bytes):
                        self._gate.lacks_memory()
                        proof.fail()
                        return None
                    saved_bytes = taken.path.rehearse(call, self._room.memory.device, is_reentrant)
                    proof.saved_bytes = max(proof.saved_bytes, saved_bytes)
            taken.path.accept(call)
            return taken
        except Exception as error:
            if not process_state.is_ours(error):
                raise
            self._excuse(Unfit(process_state.describe(error)))
            proof.fail()
            return None


def _follow(run: Callable[[Any], Any], seen: Reads) -> Any:
    with process_state.undisturbed():
        return run(seen.following())
