"""One call of the program's, followed and recorded, in such a way that it can be undone if it proves to be pure."""

from __future__ import annotations

import _thread
import contextlib
import functools
import traceback
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from ..purity import addresses, call_tracer, program_lines
from ..purity.arguments import Arguments
from ..purity.effects import Before
from ..threads import hold
from ..torchutil import process_state, releases, torch_settings
from ..torchutil.process_state import Unfit
from ..torchutil.random_state import RandomState
from ..torchutil.tensor_compare import Tensor
from . import call_warnings, known_path, variants
from .capture import unseen_casts
from .capture.capture_pool import Card
from .gradients.recorded_checkpoints import RecordedCheckpoints
from .gradients.saver import Saver
from .tape import unseen_reads
from .tape.recorder import Recorder

_OPERATORS, _RULES = vars(torch._ops), vars(torch._library.simple_registry)
OFF_THE_PATH = "runs new lines"
_MODE_STACK = {"_len_torch_dispatch_stack", "_get_dispatch_stack_at", "_pop_torch_dispatch_stack"}


class Reads(call_tracer.Reads):
    max_calls = 30_000
    trusted = frozenset({"torch.utils.checkpoint", "torch._compile", "torch._dynamo.eval_frame"})
    quiet_logging = frozenset({"debug", "info", "warning", "log", "isEnabledFor"})  # below the level, they do nothing

    skipped: Any = None  # a frame that is not followed, nor are those below it

    def __init__(self) -> None:
        super().__init__()
        self.warnings: call_warnings.Raised = []

    @contextlib.contextmanager
    def following(self) -> Iterator[None]:
        self._undo.enter_context(call_warnings.noting(self.warnings, self._on_warning))
        with super().following():
            yield

    def _on_warning(self, obstacle: str) -> None:
        self._give_up(obstacle)

    def _on_call(self, frame: Any, event: str, detail: object) -> Any:
        """What a checkpoint itself calls only prepares its recomputation, and the dispatcher looks up operators and
        their rules."""
        if self.skipped is not None:
            if _is_below(frame, self.skipped):
                return None
            self.skipped = None
        if frame.f_code.co_name == "_showwarnmsg":
            return self._give_up("shows a warning")
        is_preparing = self.entered and frame.f_back.f_code.co_name.startswith(releases.CHECKPOINT_GENERATOR)
        if is_preparing or frame.f_globals is _RULES:
            self.skipped = frame
            return None
        return call_tracer.Reads._on_call(self, frame, event, detail)

    def _give_up(self, obstacle: str) -> None:
        super()._give_up(program_lines.placed(obstacle))

    def _on_impure(self, function: Any) -> None:
        """A recorder replaces `tolist`, so a call of PyTorch's own has then gone past it."""
        is_listing = function.__name__ == "tolist" and not torch._C._len_torch_dispatch_stack()
        if function is _thread.get_ident:
            self.computed.add("get_ident()")
        elif not (is_listing and unseen_reads.is_a_short_list(function.__self__)):
            super()._on_impure(function)

    def _ignores(self, frame: Any) -> bool:
        if frame.f_globals is _OPERATORS and frame.f_code.co_name == "__getattr__":
            self.skipped = frame
            return True
        return super()._ignores(frame)

    def check(self) -> None:
        """After following: notes the obstacles that no single line shows."""
        if unseen := self.unseen_names():
            self.obstacle = (
                self.obstacle or f"uses .{min(unseen)}{program_lines.naming(self, [min(unseen).split()[0]])}"
            )
        if "forward" in self.entered or "create_selective_checkpoint_contexts" in self.entered:
            self.obstacle = self.obstacle or "uses a reentrant or selective checkpoint"

    @property
    def has_checkpoint(self) -> bool:
        return "checkpoint" in self.entered


def _is_below(frame: Any, ancestor: Any) -> bool:
    while frame is not None and frame is not ancestor:
        frame = frame.f_back
    return frame is ancestor


class KnownReads(Reads):
    """Stands for following where the path is known. The first step off it counts as an obstacle."""

    def __init__(self, known: Reads, path: known_path.Path) -> None:
        super().__init__()
        self.codes, self.entered, self.names, self._path = {}, known.entered, known.names, path
        self._tracers = dict.fromkeys(map(id, known.codes), ())
        self._opening = known.opening_lines()  # a known line may meet an object of a new class

    @contextlib.contextmanager
    def _watching(self) -> Iterator[None]:
        with self._undo, self._path.checking(self._leave, self._opening, self._open_variables):
            self._note_computed_names()
            yield

    def _on_warning(self, obstacle: str) -> None:
        self.obstacle = self.obstacle or obstacle
        self.on_obstacle()

    def _leave(self, frame: Any) -> None:
        """The dispatcher's own look-ups do not count as leaving the path."""
        if self.obstacle or self._ignores(frame):
            return
        if not any(each.f_globals is _OPERATORS or each.f_globals is _RULES for each, _ in traceback.walk_stack(frame)):
            self.obstacle = OFF_THE_PATH
            self.on_obstacle()


@contextlib.contextmanager
def observing(
    seen: Reads, on_obstacle: Callable[[], object] = int, set_up: Callable[[contextlib.ExitStack], object] = id
) -> Iterator[None]:
    """Follows a call with nothing cutting in. From its first obstacle on, the call runs as if gitm were not there.

    `set_up` enters more contexts. No signal's handler may raise while those begin or end, or they would last for good.
    """
    with contextlib.ExitStack() as quiet:
        quiet.enter_context(process_state.undisturbed())

        def release() -> None:
            on_obstacle()
            quiet.close()
            if not process_state.State.is_inside:
                hold.end()

        with contextlib.ExitStack() as parts:
            set_up(parts)
            seen.on_obstacle = release
            parts.enter_context(seen.following())
            try:
                yield
            finally:
                seen.on_obstacle, seen.skipped = int, None
                if seen.obstacle:
                    quiet.enter_context(process_state.undisturbed())
        seen.check()


class Recording:
    """`result` or `error` is what the program's code gave."""

    def __init__(
        self,
        card: Card,
        arguments: Arguments,
        reachable: Mapping[int, Tensor],
        known: Reads,
        path: known_path.Path | None = None,
    ) -> None:
        """With a `path`, the call is only checked against that."""
        self._card, self._known, self._hooks = card, known, contextlib.ExitStack()
        self.before, self.seen = Before(arguments), KnownReads(known, path) if path else Reads()
        self.saver = Saver(list(reachable.values()))
        self.path = known_path.Path() if path is None and known_path.can_watch() else None  # as it is learnt
        self.recorder = Recorder(card.device, arguments.tensors, reachable)
        self.recorder.is_traced = path is None
        self.result: Any = None
        self.error: Exception | None = None
        self.checkpoints = RecordedCheckpoints(self.recorder, self.saver)
        self._settings = torch_settings.of_calls()
        self._streams = RandomState(card.device)
        self._casts: list[Tensor] = []

    def run(self, call: Callable[[], Any], names: frozenset[str] = frozenset()) -> None:
        """`names` are the variants to record."""
        if addresses.may_be_read_unseen(self.before.arguments, self._known):
            self.recorder.refuse(addresses.OBSTACLE)
        try:
            with observing(self.seen, self._stop, functools.partial(self._set_up, names)):
                self.result = call()
        except Exception as error:
            self.error = error
        if self.takes_a_lock:  # only following shows that, so its path must not count as known
            self.path = None
        if names and not self.error:
            self._prepare_variant()

    def _set_up(self, names: frozenset[str], parts: contextlib.ExitStack) -> None:
        hooks = parts.enter_context(self._hooks)
        hooks.enter_context(addresses.watching(self.before.arguments, self.recorder.refuse))
        if torch.is_grad_enabled():
            hooks.enter_context(torch.autograd.graph.saved_tensors_hooks(self.saver.pack, self.saver.unpack))
        if self._known.has_checkpoint:
            hooks.enter_context(self.checkpoints.recording())
        parts.enter_context(self.recorder.recording())
        self.fusion = parts.enter_context(variants.recording(names, self.recorder))
        if self.path:
            parts.enter_context(self.path.learning())

    def _prepare_variant(self) -> None:
        try:
            self.checkpoints.save_inputs(self._known)
            if self.saver.checkpoints and self.fusion.count:
                raise Unfit("has its attention inside a checkpoint, whose recomputation would save other values")
        except Unfit as unfit:
            self.recorder.refuse(str(unfit))

    def _stop(self) -> None:
        """The recorder stays while a function that may have counted it on the stack of modes is under way."""
        frames = (frame for frame, _ in traceback.walk_stack(None) if not process_state.is_gitm(frame.f_globals))
        if all(_MODE_STACK.isdisjoint(frame.f_code.co_names) for frame in frames):
            self.recorder.stop()
        top = releases.saved_tensor_hooks()
        if top is None or top[0] == self.saver.pack:
            self._hooks.close()

    def can_undo(self) -> bool:
        """If also the snapshot still holds."""
        return (
            not self.seen.obstacle
            and hold.is_intact()
            and self.recorder.can_undo
            and self._known.covers(self.seen)
            and torch_settings.of_calls() == self._settings
            and self.before.can_restore()
        )

    @property
    def takes_a_lock(self) -> bool:
        return call_tracer.TAKES_A_LOCK in self.seen.computed

    def has_drawn(self) -> bool:
        return self._streams.has_moved()

    def prepare(self) -> None:
        """For a plan, which takes the casts off the tape."""
        self._casts = unseen_casts.made_in(self._card, self.recorder)
        self.checkpoints.save_inputs(self._known)

    def undo(self) -> None:
        self.error = None
        unseen_casts.renumber(self._casts, self.saver.first_node)
        self.before.restore()
        self.recorder.undo_writes()
        self._streams.restore()

    def finish(self) -> Any:
        """Lets the call stand as the program's own."""
        self.saver.let_stand()
        if self.error:
            process_state.as_program(self._raise_error)
        return self.result

    def _raise_error(self) -> None:
        """Its traceback leads to this recording, so the two would keep the program's frames alive."""
        try:
            raise self.error  # type: ignore[misc]
        finally:
            self.error = None
