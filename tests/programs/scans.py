"""Uses cummax and cummin in ways meant to fool a replacement, and prints a digest of all that it can observe."""

import hashlib
import importlib.util
import multiprocessing
import random
import signal
import sys
import threading

assert importlib.util.find_spec("torch")
import torch  # noqa: E402

DEVICE = sys.argv[1]
LENGTH = 70_001


def see(name, *tensors):
    digest = hashlib.sha256()
    for tensor in tensors:
        digest.update(repr((tensor.dtype, tensor.shape, tensor.stride(), tensor.untyped_storage().nbytes())).encode())
        digest.update(tensor.detach().cpu().reshape(-1).view(torch.uint8).numpy().tobytes())
    print(name, digest.hexdigest()[:16], flush=True)


def scan(x):
    return torch.cummax(x, 0)[0] + x.cummin(-1)[1]


def child():
    see("child", scan(torch.arange(LENGTH, device=DEVICE) % 1000))


class Logged(torch.Tensor):
    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        print(func is torch.cummax)
        return super().__torch_function__(func, types, args, kwargs)


def main():
    random.seed(0)
    torch.manual_seed(0)
    kept = []
    for dtype in (torch.float32, torch.float16, torch.bfloat16, torch.float64, torch.int64, torch.uint8, torch.bool):
        for step in range(3):
            x = (torch.randn(2 * LENGTH, device=DEVICE).cumsum(0) / 9).round().to(dtype)[:: 1 + step % 2]
            if step == 2 and dtype.is_floating_point:
                x[[40_000, 40_001, 99_000]] = float("nan")
            kept += [*x.cummax(0), *torch.cummin(x, dim=-1)]
            x.zero_()
    see("kept across calls", *kept)

    x = torch.randn(LENGTH, device=DEVICE, requires_grad=True)
    (scan(x) + scan(x * 2)).sum().backward()
    see("gradient", x.grad)
    x = x.detach()
    see("script", torch.jit._script.script(scan)(x))
    see("vmap", torch.vmap(scan)(x.expand(2, -1)))
    see("other shapes", scan(x[:-1].view(7, -1)), scan(x[0]), scan(x[:0]))
    torch.cummax(x.as_subclass(Logged), 0)
    with torch.inference_mode(), torch.autocast(DEVICE):
        see("inference", scan(x), scan(x))
    thread = threading.Thread(target=lambda: see("thread", scan(x)))
    thread.start()
    thread.join()
    try:
        x.cummax(1)
    except IndexError as error:
        print(str(error).splitlines()[0])
    if DEVICE == "cuda":
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            captured = scan(x)
        x += 1
        graph.replay()
        see("graph", captured)

    signal.signal(signal.SIGALRM, lambda *_: 1 / 0)
    for _ in range(20):
        try:
            signal.setitimer(signal.ITIMER_REAL, 0.003)
            while True:
                scan(x)
        except ZeroDivisionError:
            continue
    process = multiprocessing.get_context("spawn").Process(target=child)
    process.start()
    process.join()
    see("random streams", torch.rand(3, device=DEVICE), torch.tensor(random.random()))


if __name__ == "__main__":
    main()
