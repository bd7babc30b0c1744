"""A signal's handler raises just as gitm sets a recording up, or takes it down. All must be as before afterwards."""

import signal

import torch


def work(x):
    return x.sin().cos().tanh().exp().sqrt()


def interrupting(name):
    def once(*args):
        setattr(torch._C, name, original)
        result = original(*args)
        signal.raise_signal(signal.SIGUSR1)
        return result

    original = getattr(torch._C, name)
    setattr(torch._C, name, once)


signal.signal(signal.SIGUSR1, lambda *_: 1 / 0)
for rows, name in enumerate(["_push_on_torch_dispatch_stack", "_pop_torch_dispatch_stack"], 2):
    interruptions = 0
    interrupting(name)
    for _ in range(8):
        try:
            work(torch.ones(rows, 8, device="cuda" if torch.cuda.is_available() else "cpu"))
        except ZeroDivisionError:
            interruptions += 1
    print(interruptions, torch._C._len_torch_dispatch_stack(), "__bool__" in vars(torch.Tensor))
