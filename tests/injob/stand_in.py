"""Runs a program, and notes how many graphs each of its cases replayed. Without a GPU, it stands in for the card."""

import contextlib
import sys
import threading
import types
from importlib import import_module

import torch
from torch.utils._python_dispatch import TorchDispatchMode

replays, reasons = {}, {}


def case():
    frame = sys._current_frames()[threading.main_thread().ident]
    while frame and (frame.f_code.co_name != "main" or "case" not in frame.f_code.co_varnames):
        frame = frame.f_back
    return frame.f_locals["case"].__name__ if frame else "all"


class Undoing(TorchDispatchMode):
    """A capture runs no kernel."""

    def __init__(self):
        super().__init__()
        self.saved = []

    @classmethod
    def _should_skip_dynamo(cls):
        return False

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.saved += [
            (each.untyped_storage(), each.untyped_storage().clone()) for each in args if torch.is_tensor(each)
        ]
        return func(*args, **(kwargs or {}))


class Graph:
    def __init__(self, run):
        self.run, state = run, torch.get_rng_state()
        with Undoing() as undoing:
            self.results = run()
        for storage, saved in reversed(undoing.saved):
            storage.copy_(saved)
        torch.set_rng_state(state)

    def replay(self):
        for static, fresh in zip(self.results, self.run(), strict=True):
            static.untyped_storage().copy_(fresh.untyped_storage())


class Card:
    device, generator, total_bytes, marker = torch.device("cpu"), torch.default_generator, 1 << 34, 0

    def is_current(self):
        return True

    has_room = is_current

    def reclaim(self, used_bytes):
        pass

    def holds(self, marker):
        return marker == Card.marker

    @contextlib.contextmanager
    def never_waiting(self, found):
        names = ("__bool__", "__int__", "__float__", "nonzero")
        for name in names:
            setattr(torch.Tensor, name, waiting(getattr(torch._C.TensorBase, name), found))
        try:
            yield
        finally:
            for name in names:
                delattr(torch.Tensor, name)

    def capture(self, runs):
        return Card.marker, 0, [(graph, graph.results) for graph in map(Graph, runs)]


def waiting(method, found):
    def wait(*args):
        found.append("waits for the GPU")
        return method(*args)

    return wait


def counting(replay):
    def counted(self):
        replays[case()] = replays.get(case(), 0) + 1
        replay(self)

    return counted


def install():
    if torch.cuda.is_available():
        torch.cuda.init()
        torch.cuda.CUDAGraph.replay = counting(torch.cuda.CUDAGraph.replay)
    else:
        if torch.backends.cuda.is_built():
            import_module("_gitm.torchutil.process_state").DEVICE = "cpu"
            torch.cuda._queued_calls[-1][0]()
        import_module("_gitm.graphs.capture_pool").Card = Card
        import_module("_gitm.torchutil.tensor_compare").ALIGNMENT = 64  # all that the host's allocator keeps
        Graph.replay = counting(Graph.replay)
        torch.cuda.empty_cache = lambda: setattr(Card, "marker", Card.marker + 1)

    import_module("_gitm.gate.scheduler").Turns.can_afford = lambda *_: True
    import_module("_gitm.graphs.recording").MIN_KERNELS = 8  # the programs' models are tiny
    modules = import_module("_gitm.graphs.lever")
    give_up = modules.Lever._give_up
    modules.Lever._give_up = lambda *args: (reasons.setdefault(case(), []).append(str(args[-1])), give_up(*args))
    return types.SimpleNamespace(replays=replays, reasons=reasons, regions=replays)
