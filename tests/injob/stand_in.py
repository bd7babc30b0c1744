"""Prepares the in-job levers for short test programs, counts replays, and stands in for the card if there is none."""

import contextlib
import gc
import itertools
import math
import os
import sys
import threading
import traceback
import types
from importlib import import_module

import torch
from torch.utils._python_dispatch import TorchDispatchMode

counts = types.ModuleType("gitm_counts")
counts.replays, counts.reasons = {}, {}  # by the test program's case
counts.regions, counts.backward_graphs, counts.waits = {}, 0, 0


def case():
    frame = sys._current_frames()[threading.main_thread().ident]
    while frame and (frame.f_code.co_name != "main" or "case" not in frame.f_code.co_varnames):
        frame = frame.f_back
    return frame.f_locals["case"].__name__ if frame else "all"


class Mode(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls):
        return False


class Undoing(Mode):
    """A capture runs no kernel."""

    def __init__(self):
        super().__init__()
        self.saved = {}

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func._schema.is_mutable or "norm" in func.__name__:
            for each in torch.utils._pytree.tree_leaves((args, kwargs)):
                if torch.is_tensor(each) and (storage := each.untyped_storage())._cdata not in self.saved:
                    self.saved[storage._cdata] = storage, storage.clone()
        return func(*args, **(kwargs or {}))


class Catching(Mode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if "prelu" in func.__name__:
            self.caught = args[0]
            raise LookupError
        return func(*args, **(kwargs or {}))


class Graph:
    def __init__(self, pool, run, is_first):
        self.pool, self.run, self.is_first, self.results = pool, run, is_first, run()
        own = {each.untyped_storage()._cdata: each.untyped_storage().clone() for each in self.results}
        self.storages = [own[each.untyped_storage()._cdata] for each in self.results]  # shared, as in a real graph
        self.results = [place(storage, each) for storage, each in zip(self.storages, self.results)]  # noqa: B905

    def replay(self):
        assert not self.pool.is_lost
        if self.is_first:
            self.pool.spoil()
        self.pool.used += self.storages
        with torch.inference_mode(torch.is_inference_mode_enabled()), torch._C._AutoDispatchBelowADInplaceOrView():
            results = self.run()
            assert len(results) == len(self.storages)
            for storage, fresh in zip(self.storages, results):  # noqa: B905 (Python 3.9)
                storage.copy_(fresh.untyped_storage())


def place(storage, like):
    return torch.empty(0, dtype=like.dtype).set_(storage, like.storage_offset(), like.shape, like.stride())


class Pool:
    """Whatever a real pool may overwrite or lose, this one fills with rubbish."""

    def __init__(self):
        self.is_lost, self.used = False, []

    def spoil(self):
        for storage in self.used:
            storage.fill_(0x7F)
        self.used = []


class Card:
    device, generator, total_bytes = torch.device("cpu"), torch.default_generator, 1 << 34
    pools, shared_bytes = [], 0

    def is_current(self):
        return True

    has_room = release_shared = is_current

    def drop_shared(self):
        lose_pools()

    def mark(self):
        return types.SimpleNamespace(synchronize=lambda: setattr(counts, "waits", counts.waits + 1))

    def random_position(self):
        return torch.get_rng_state()

    def rewind(self, position):
        torch.set_rng_state(position)

    def cached_cast(self, weight):
        with contextlib.suppress(LookupError), Catching() as catching:
            torch.prelu(weight, torch.ones((), dtype=torch.bfloat16))
        return catching.caught

    def capture(self, allocate, runs, is_private):
        if not Card.pools:
            Card.pools.append(Pool())
        pool, statics, state = Pool() if is_private else Card.pools[0], allocate(), torch.get_rng_state()
        Card.pools += [pool] * is_private
        try:
            with Undoing() as undoing:
                graphs = [Graph(pool, run, not index) for index, run in enumerate(runs)]
        finally:  # a real capture runs nothing, even one that fails
            for storage, saved in undoing.saved.values():
                storage.copy_(saved)
            torch.set_rng_state(state)
        return types.SimpleNamespace(pool=pool, graphs=graphs, statics=statics, results=[g.results for g in graphs])


def empty_cache():
    if not part("torchutil.process_state").State.is_threaded:  # or else no pool has been released
        lose_pools()


def lose_pools():
    for pool in Card.pools:
        pool.is_lost = True
        pool.spoil()
    Card.pools.clear()


def part(name):
    return import_module(f"_gitm.{name}")


def activity(counter=itertools.count(step=1000)):  # noqa: B008
    """The main thread has a survey from the start, so only work on another one calls for a new survey."""
    return 0 if part("threads.stacks").at_work() in (None, threading.main_thread().ident) else next(counter)


def stand_in_for_the_card():
    part("torchutil.process_state").DEVICE = "cpu"
    part("torchutil.tensor_compare").ALIGNMENT = 64  # all that the host's allocator keeps
    capture_pool = part("graphs.capture.capture_pool")
    capture_pool.Card, capture_pool.activity = Card, activity
    torch._C._cuda_emptyCache = counts.lose_memory = empty_cache
    torch.cuda.empty_cache = lambda: torch._C._cuda_emptyCache()
    for lever in levers():
        place = torch._C, "_cuda_emptyCache", lever._context.gates
        part("gate.patch").Patch(*place, lever._empty_cache, on_any_thread=True).apply()


def levers():
    return [each for each in gc.get_referrers(part("graphs.lever").Lever) if type(each) is part("graphs.lever").Lever]


def count_replays():
    region = part("graphs.region").Region
    replay, refuse, run = region._replay, region.refuse, part("graphs.gradients.backward_graphs").BackwardGraph.run

    def counted(self, *args):
        before, result = self.replays, replay(self, *args)
        if self.replays > before:
            counts.replays[case()] = counts.replays.get(case(), 0) + 1
            counts.regions[self.name] = counts.regions.get(self.name, 0) + 1
        return result

    def noted(self, reason, *args, **options):
        counts.reasons.setdefault(case(), []).append(f"{self.name} {reason}")
        refuse(self, reason, *args, **options)

    def counted_backward(self, *args):
        counts.backward_graphs += 1
        return run(self, *args)

    region._replay, region.refuse = counted, noted
    part("graphs.gradients.backward_graphs").BackwardGraph.run = counted_backward


def show_errors():
    describe = part("torchutil.process_state").describe

    def shown(error):
        if type(error).__name__ not in ("Unfit", "LastingUnfit"):
            traceback.print_exception(error)
        return describe(error)

    part("torchutil.process_state").describe = shown


def forget(lever):
    """What one program has shown of itself does not count against the next in the same process."""
    lever._context.differentiates_twice = lever._context.has_hooks_on_nodes = False
    part("torchutil.hidden_writes").Addresses.have_been_written_to = False
    lever._failures.clear()
    lever._survey.start()


def install():
    """The programs are short and their models tiny, so nothing waits, and the survey never ends."""
    has_gpu = torch.cuda.is_available()
    if has_gpu:
        torch.cuda.init()
    elif torch.backends.cuda.is_built():
        part("torchutil.process_state").DEVICE = "cpu"
        torch.cuda._queued_calls[-1][0]()
    if not has_gpu:
        stand_in_for_the_card()
    part("gate.scheduler").Turns.can_afford = lambda *_: True
    part("graphs.graphed_call").MIN_OPERATORS = 3
    part("graphs.graphed_call").MAX_PACKED_BYTES = 4096  # so that both ways of saving are used
    part("graphs.graphed_call").SLOW_SNAPSHOT = 150  # so that some graphs run ahead of their guards
    part("graphs.region").BACKWARD_PASSES_IF_PROVED = 0
    part("graphs.lever").MAX_SITES = math.inf
    part("threads.hold").SETTLE_S, part("graphs.context").HOLD_PAUSE_S = 5, 0  # the machine may be loaded
    part("threads.hold").MAX_STOP_S = 5
    survey = part("graphs.survey")
    survey.MIN_CALL_S = 0
    survey.MIN_EVENTS = survey.EVENT_LIMIT = survey.MAX_S = math.inf
    note = survey.Survey._note
    survey.Survey._note = lambda self: (note(self), self.report())
    count_replays()
    if os.environ.get("UNDER_VERBOSE") == "2":
        show_errors()
    sys.modules[counts.__name__] = counts
    found = counts.levers = levers()
    for lever in found:
        lever._survey.start()
    counts.next_program = lambda: [forget(lever) for lever in found]
    gc.freeze()  # or each search and collection walks all of PyTorch
    return counts
