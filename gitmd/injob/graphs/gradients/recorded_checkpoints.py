"""The checkpoints of a recorded call. They are real, in case the call stands, but the values are kept as well."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Iterator, Mapping

from ...purity.call_tracer import Reads
from ...torchutil import hidden_writes, process_state, random_state, releases, torch_settings
from ...torchutil.process_state import Unfit
from ...torchutil.releases import Hooks
from ...torchutil.tensor_compare import Tensor
from ..tape.op_tape import Step
from ..tape.recorder import Recorder
from ..tape.value_numbers import Numbering, Span, position
from . import checkpoint_hooks
from .checkpoint_hooks import Checkpoint, TensorInfo
from .recomputation import CheckpointFacts
from .saver import Saved, Saver


class RecordedCheckpoints:
    def __init__(self, recorder: Recorder, saver: Saver) -> None:
        self._recorder, self._saver = recorder, saver
        self._found: list[Checkpoint] = []
        self._spans: list[Span] = []
        self._dropped: list[list[TensorInfo]] = []
        self._steps: tuple[list[Step], list[Step]] = [], []  # before a plan takes any off the tape
        self.redraws = False  # a recomputation would draw other random numbers

    def recording(self) -> contextlib.AbstractContextManager[None]:
        return checkpoint_hooks.in_front(self._saver.pack, self._inside, self._recorder.refuse)

    @contextlib.contextmanager
    def _inside(self, checkpoint: Checkpoint) -> Iterator[Hooks]:
        saver, number, dropped, device = self._saver, len(self._found), list[TensorInfo](), self._recorder.device

        theirs = [checkpoint.pack, checkpoint.unpack]  # emptied at the end, or a plan's nodes would keep them alive

        def pack(tensor: Tensor) -> Saved:
            saved = saver.pack(tensor)
            dropped.append(TensorInfo(None if tensor.is_nested else tensor.shape, tensor.dtype, tensor.device))
            holder = theirs[0](tensor if tensor.is_nested else dropped[-1])
            saved.dropped, saved.recompute = (number, len(dropped) - 1), functools.partial(theirs[1], holder)
            saved.reseeds = device in reseeded
            return saved

        reseeded = random_state.reseeded_by_checkpoint(checkpoint.args, checkpoint.preserves_draws)
        self.redraws |= not (device in reseeded or (checkpoint.preserves_draws and device.type == "cpu"))
        self._found.append(checkpoint)
        self._dropped.append(dropped)
        start = position(self._recorder.tape)
        try:
            yield pack, saver.unpack
        finally:
            theirs.clear()
            self._spans.append((start, position(self._recorder.tape)))

    def save_inputs(self, seen: Reads) -> None:
        """After a call that may become a plan. A replay must keep what a recomputation would begin from."""
        if not self._found:
            return
        recorder, saver = self._recorder, self._saver
        self._steps = list(recorder.tape.host_steps), list(recorder.tape.steps)
        checked = [[id(each) for each in checkpoint.args] for checkpoint in self._found]
        for tensor in checkpoint_hooks.tensors_of(self._found, seen):
            numbers = [number for number, ids in enumerate(checked) if id(tensor) in ids]
            saved = saver.pack(tensor) if numbers or recorder.known_slot(tensor) is not None else None
            saver.checkpoint_inputs.append(saved)
            if saved:
                saved.checked_by = numbers
        saver.checkpoints = CheckpointFacts(
            seen, self._dropped, list(recorder.values_read), torch_settings.of_kernels()
        )
        self._found.clear()

    def check_recomputation(self, reachable: Mapping[int, Tensor]) -> None:
        """Has PyTorch recompute the call, which has no effects. By then a closure's variable or an attribute may have
        another value than in the checkpoint, so it must be seen to run the same operators on the same tensors."""
        if not (dropped := [each for each in self._saver.alive() if each.dropped]):
            return
        if hidden_writes.start_for_checkpoints("graphs"):
            hidden_writes.find_older_aliases()  # which the first replay would otherwise wait for
        numbering = Numbering(self._recorder, self._steps, self._spans)
        for number, group in itertools.groupby(dropped, lambda saved: saved.dropped and saved.dropped[0]):
            saved, again = list(group), Recorder(self._recorder.device, [], reachable)
            try:
                with releases.one_recomputation(), random_state.without_reseeding(), again.recording():
                    tensors = [each.recompute() for each in saved if each.recompute]
            except Exception as error:
                if process_state.is_from_a_handler(error):
                    raise
                raise Unfit("has a checkpoint whose recomputation raises") from None
            finally:
                again.undo_writes()
            if again.written or numbering.of_rerun(again, number, tensors) != numbering.of(
                each.tensor for each in saved
            ):
                raise Unfit("has a checkpoint whose recomputation computes something else")
            self._check_inputs(again)

    def _check_inputs(self, again: Recorder) -> None:
        recorder = self._recorder
        kept = {recorder.known_slot(each.tensor) for each in self._saver.checkpoint_inputs if each}
        for slot in {recorder.known_slot(each) for each in again.outside.values()} - kept:
            if slot is not None and recorder.placements[slot].root not in recorder.outside:
                raise Unfit("has a checkpoint that reads a tensor from a place that cannot be watched")
