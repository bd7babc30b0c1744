"""Sorts, copies and optimizes in ways meant to fool a replacement, and prints what it can observe."""

import ctypes
import hashlib
import os
import pathlib
import pickle
import re
import sys
import time

import torch

DEVICE = sys.argv[1]


def see(*tensors):
    for tensor in tensors:
        facts = tensor.dtype, tensor.shape, tensor.stride(), tensor.device, tensor.requires_grad, tensor.is_inference()
        values = tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().tobytes()
        print(hashlib.sha256(repr(facts).encode() + values).hexdigest()[:12])


def reuse():
    x = torch.randn(1 << 18, device=DEVICE)
    changes = (lambda: x.data.neg_(), lambda: torch.from_dlpack(x)[:9].zero_(), lambda: x[:9].fill_(-0.0), lambda: None)
    for change in changes:
        for _ in range(3):
            see(*(result := x.sort(stable=True)), torch.sort(x, stable=True).values)
            result.values.zero_()
        change()
    for descending in (False, False, False, True):
        see(torch.argsort(x, descending=descending), x.view(2, -1).argsort(1), x.view(2, -1).argsort(0))
    for _ in range(3):
        see(x.median())
        torch.sort(x, out=(out := (x.new_empty(0), x.new_empty(0, dtype=torch.long))))
        see(*out, *x.clone().requires_grad_().sort())


def reuse_memory():
    """Prints what is held beyond the program's own tensors, in units of 32 MiB."""
    libc = ctypes.CDLL(None)

    def held():
        if DEVICE == "cuda":
            return torch.cuda.memory_allocated()
        libc.malloc_trim(0)
        return int(re.search(r"RssAnon:\s*(\d+)", pathlib.Path("/proc/self/status").read_text())[1]) << 10

    def show(label):
        print(label, round((held() - before) / (32 << 20)))

    def repeat(x):
        see(*(x.median() for _ in range(4)))

    torch.ones(1 << 18, device=DEVICE).median()
    x = torch.arange(1 << 23, dtype=torch.int32, device=DEVICE)
    before = held()
    for _ in range(3):
        x.copy_(x.roll(1)).median()
    show("never repeated")
    repeat(x + 1)
    show("input gone")
    repeat(x)
    torch.cuda.empty_cache()
    show("cache emptied")
    if DEVICE == "cuda":
        torch.cuda.set_per_process_memory_fraction((4 << 30) / torch.cuda.mem_get_info()[1])
        reserved = torch.cuda.memory_reserved()
        repeat(x)
        ballast = torch.empty((4 << 30) - reserved - (4 << 20), dtype=torch.uint8, device=DEVICE)
        del ballast
    repeat(x)


def staging():
    x, busy, kept = torch.randn(1 << 19), torch.randn(4096, 4096, device=DEVICE), []
    for step in range(12):
        late = (busy @ busy)[0].to("cpu", non_blocking=True) if step % 2 else x[:1]
        kept += [x.cuda(), x.to(DEVICE), x.view(64, -1).to(device=0)]
        kept.append(late.clone())  # right only because the copies above have waited for the stream
        x += 1
        with torch.cuda.stream(side := torch.cuda.Stream()):
            kept.append(kept[-2] * 2)
        side.synchronize()
    see(*kept, x.to(DEVICE, torch.half), x.view(64, -1).T.cuda(), x.cuda(non_blocking=True), x.to(busy), x.to("cpu"))
    with torch.inference_mode():
        see(torch.ones(1 << 21).cuda(), torch.ones(1 << 21).cuda())
    see(torch.ones(1 << 21).cuda(), x.requires_grad_().cuda())


class Pool(torch.nn.Module):
    reduce = torch.median

    def __init__(self):
        super().__init__()
        self.pick = torch.median

    def forward(self, x):
        return self.pick(x) + torch.sort(x)[0]


def identity():
    """Operators are values too."""
    x = torch.arange(5.0, device=DEVICE)
    table = {torch.argsort: "argsort", torch.Tensor.to: "to", torch._C.TensorBase.cummax: "cummax"}

    class Marked(torch.Tensor):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            return table.get(func) or func is torch.cummin

    print(pickle.dumps([Pool(), torch.Tensor.to]), Pool().reduce(x), torch.jit._script.script(Pool())(x))
    marked = x.as_subclass(Marked)
    print(torch.argsort(marked), marked.to("cpu"), marked.cummax(0), torch.cummin(marked, 0))
    compiled = torch.compile(lambda x: torch.sort(x)[0].to(torch.half) * 2, backend="aot_eager", fullgraph=True)
    print(compiled(x))
    for order in pathlib.Path(os.environ.get("GITM_SPOOL", ".")).glob("try.*"):
        order.unlink()
    time.sleep(0.6)
    print(compiled(x[1:]), compiled(x))


def optimizer():
    model = torch.nn.Sequential(torch.nn.Linear(16, 16), torch.nn.Linear(16, 1)).to(DEVICE)
    for cls in (torch.optim.AdamW, torch.optim.Adam):
        adam = cls(model.parameters(), weight_decay=0.1, foreach=True, amsgrad=cls is torch.optim.Adam)
        schedule = torch.optim.lr_scheduler.StepLR(adam, 3)
        for _ in range(10):
            adam.zero_grad()
            model(torch.randn(4, 16, device=DEVICE)).square().sum().backward()
            adam.step()
            schedule.step()
        print(adam.state_dict()["param_groups"], [state["step"] for state in adam.state.values()])
    print(*model[0].weight.flatten().tolist())


if __name__ == "__main__":
    torch.manual_seed(0)
    globals()[sys.argv[2]]()
